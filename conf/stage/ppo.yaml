# @package _global_
# The default job: continue film reviews positively.
defaults:
  - override /adapter: lora
  - override /critic: shared
  - override /data: reviews
  - override /reward: sentiment
  - override /env: none
  - override /engine: builtin

sampling:
  max_new_tokens: 16
