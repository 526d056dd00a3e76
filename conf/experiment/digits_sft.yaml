# @package _global_
# Learn to continue a number with increasing even numbers, from examples that often slip.
defaults:
  - override /stage: sft
  - override /adapter: lora
  - override /model: tinyllama
  - override /data: digits

max_steps: 150
batch_size: 24
validation:
  every: 150
sampling:
  max_new_tokens: 24
