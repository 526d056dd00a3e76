# @package _global_
defaults:
  - override /adapter: lora

model:
  name: huggyllama/llama-7b
  dtype: bfloat16
optim:
  lr: 5.0e-5
