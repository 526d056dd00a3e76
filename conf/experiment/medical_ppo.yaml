# @package _global_
# Answer health questions better. Set reward.name to a medical_reward run.
defaults:
  - override /stage: ppo
  - override /adapter: lora
  - override /model: gpt2_instruct
  - override /data: medical
  - override /reward: model

sampling:
  max_new_tokens: 400
ppo:
  rollout_size: 32
  minibatch_size: 16
  epochs: 4
  kl:
    coef: 0.2
    target: 6.0
optim:
  lr: 1.41e-5
