# @package _global_
# guess_ppo without a critic, on as many episodes.
defaults:
  - guess_ppo

ppo:
  advantage: grpo
