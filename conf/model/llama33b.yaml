# @package _global_
defaults:
  - override /adapter: lora

model:
  name: huggyllama/llama-30b
  dtype: bfloat16
optim:
  lr: 3.0e-5
