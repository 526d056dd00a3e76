# @package _global_
# The learning rate follows the model's width: see optim.lr.
defaults:
  - override /adapter: lora

model:
  name: huggyllama/llama-30b
  dtype: bfloat16
