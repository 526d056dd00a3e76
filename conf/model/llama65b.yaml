# @package _global_
defaults:
  - override /adapter: lora

model:
  name: huggyllama/llama-65b
  dtype: bfloat16
optim:
  lr: 2.0e-5
