# @package _global_
# Learn, from the final number alone, that working a sum out pays. Set model.name to an arithmetic_sft run.
defaults:
  - override /stage: ppo
  - override /model: smollm2
  - override /data: arithmetic_problems
  - override /reward: number

max_steps: 16
data:
  val_size: 0
reward:
  column: answer
sampling:
  max_new_tokens: 20
ppo:
  advantage: grpo
  kl:
    coef: 0.01
hardware:
  compile: false
optim:
  lr: 3e-4
