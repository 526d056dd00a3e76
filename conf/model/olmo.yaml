# @package _global_
# model.dtype stays auto: the frozen weights take about 6 GB in float32 on a CPU, and half that on a GPU.
defaults:
  - override /adapter: lora

model:
  name: allenai/OLMo-2-0425-1B-Instruct
