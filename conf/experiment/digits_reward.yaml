# @package _global_
# Learn the digit rule from scored sequences. model.name can be a digits_sft run.
defaults:
  - override /stage: reward
  - override /adapter: lora
  - override /model: tinyllama
  - override /data: digits

max_steps: 300
batch_size: 24
optim:
  lr: 1.0e-3
  warmup_steps: 20
  decay_steps: 280
validation:
  every: 100
