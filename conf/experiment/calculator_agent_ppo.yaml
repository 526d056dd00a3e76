# @package _global_
# calculator_ppo, played by an ordinary agent. Set model.name to a calculator_sft run.
defaults:
  - override /stage: ppo
  - override /model: smollm2
  - override /data: calculator_problems
  - override /reward: number
  - override /env: agent

max_steps: 18
env:
  agent: ppo_lightning.recipes.calculator_agent:solve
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
