# @package _global_
# Find a number from 1 to 7 in three guesses, from "higher" and "lower". Set model.name to a guess_sft run.
defaults:
  - override /stage: ppo
  - override /model: smollm2
  - override /data: episodes
  - override /reward: none
  - override /env: python

max_steps: 28
env:
  factory: ppo_lightning.recipes.guess:Guess
  max_turns: 3
sampling:
  max_new_tokens: 2
ppo:
  rollout_size: 64
  kl:
    coef: 0.01
data:
  val_size: 0
