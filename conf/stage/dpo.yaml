# @package _global_
defaults:
  - override /adapter: lora
  - override /data: preferences
