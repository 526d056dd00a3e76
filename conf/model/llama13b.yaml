# @package _global_
defaults:
  - override /adapter: lora

model:
  name: huggyllama/llama-13b
  dtype: bfloat16
optim:
  lr: 4.0e-5
