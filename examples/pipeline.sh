#!/usr/bin/env bash
# From a base model to an aligned one, on a task whose true reward is known: continuing a number with increasing
# even numbers. PPO sees only the learned reward, and the evaluation uses the rule itself.
#
#     examples/pipeline.sh [SEED] [FOLDER]
set -euo pipefail
seed=${1:-0}
runs=${2:-outputs/pipeline/$(date +%Y-%m-%d_%H-%M-%S)}

ppo-train experiment=digits_sft model=distilgpt2 seed="$seed" output_dir="$runs/sft"
ppo-train experiment=digits_reward model.name="$runs/sft" seed="$seed" output_dir="$runs/reward"
ppo-train experiment=digits_ppo model.name="$runs/sft" reward=model reward.name="$runs/reward" max_steps=30 \
    ppo.kl.coef=0.1 seed="$seed" output_dir="$runs/ppo"
ppo-evaluate run="$runs/ppo" reward=digits samples=6
