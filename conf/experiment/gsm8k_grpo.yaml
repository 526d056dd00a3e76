# @package _global_
# Solve word problems, rewarded by the final number. Set data.train and data.val to GSM8K's files.
defaults:
  - override /stage: ppo
  - override /adapter: lora
  - override /model: smollm2
  - override /data: word_problems
  - override /reward: number

reward:
  column: answer
sampling:
  max_new_tokens: 256
ppo:
  advantage: grpo
  group_size: 8
  rollout_size: 64
  clip_high: 0.28
  minibatch_size: 32
  kl:
    coef: 0.01
