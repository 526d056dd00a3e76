# @package _global_
# Learn the digit rule from scored sequences. model.name can be a digits_sft run.
defaults:
  - override /stage: reward
  - override /adapter: lora
  - override /model: tinyllama
  - override /data: digits

max_steps: 200
batch_size: 24
