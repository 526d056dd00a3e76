# @package _global_
# Learn the scores. An encoder serves too, and `adapter=none reward_model.head=mlp` freezes it.
defaults:
  - override /stage: reward
  - override /model: gpt2
  - override /data: assistant

data:
  max_length: 512
