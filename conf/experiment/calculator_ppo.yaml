# @package _global_
# Learn when and how to use a calculator. Set model.name to a calculator_sft run.
defaults:
  - override /stage: ppo
  - override /model: smollm2
  - override /data: calculator_problems
  - override /reward: number
  - override /env: python

max_steps: 18
env:
  tools: [ppo_lightning.recipes.calculator:calculator]
  max_turns: 2
reward:
  column: answer
sampling:
  max_new_tokens: 40
ppo:
  rollout_size: 16
  lam: 1.0
  kl:
    coef: 0.02
hardware:
  compile: false
optim:
  lr: 2e-4
