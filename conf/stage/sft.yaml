# @package _global_
defaults:
  - override /data: instructions
