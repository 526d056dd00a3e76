# @package _global_
# Set model.name to an assistant_sft run, and reward.name to an assistant_reward run.
defaults:
  - override /stage: ppo
  - override /adapter: lora
  - override /critic: separate
  - override /model: llama7b
  - override /data: assistant
  - override /reward: model

output_dir: outputs/assistant_ppo
resume: auto
checkpoint:
  every: 10
critic:
  warmup_steps: 5
sampling:
  max_new_tokens: 256
  temperature: 0.9
ppo:
  minibatch_size: 16
  epochs: 2
  entropy_coef: 0.001
  kl:
    coef: 0.05
