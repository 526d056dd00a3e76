# @package _global_
# calculator_ppo without a critic, on as many episodes.
defaults:
  - calculator_ppo

ppo:
  advantage: grpo
  lam: 0.95  # The default, since GRPO has no use for it.
