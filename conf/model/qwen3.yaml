# @package _global_
# model.dtype stays auto: the frozen weights take about 2.4 GB in float32 on a CPU, and half that on a GPU.
# Its chat template lets it reason before it answers, so give sampling.max_new_tokens room for that.
defaults:
  - override /adapter: lora

model:
  name: Qwen/Qwen3-0.6B
