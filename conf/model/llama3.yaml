# @package _global_
# model.dtype stays auto: the frozen weights take about 5 GB in float32 on a CPU, and half that on a GPU.
# It is gated: accept its licence on the Hub, and set HF_TOKEN.
defaults:
  - override /adapter: lora

model:
  name: meta-llama/Llama-3.2-1B-Instruct
