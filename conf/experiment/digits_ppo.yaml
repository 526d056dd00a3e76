# @package _global_
# Raise the digit rule's score. Set model.name to a digits_sft run.
defaults:
  - override /stage: ppo
  - override /adapter: lora
  - override /model: tinyllama
  - override /data: even_numbers
  - override /reward: digits

max_steps: 100
sampling:
  max_new_tokens: 24
ppo:
  kl:
    coef: 0.01
