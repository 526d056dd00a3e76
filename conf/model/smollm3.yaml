# @package _global_
# The frozen weights take about 6 GB in bfloat16. In float32 they would fill most of a laptop's memory.
# Its chat template lets it reason before it answers, so give sampling.max_new_tokens room for that.
defaults:
  - override /adapter: lora

model:
  name: HuggingFaceTB/SmolLM3-3B
  dtype: bfloat16
