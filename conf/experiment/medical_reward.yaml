# @package _global_
# Learn to prefer a real answer to the model's own.
defaults:
  - override /stage: reward
  - override /adapter: lora
  - override /model: gpt2
  - override /data: medical_pairs

data:
  max_length: 512
