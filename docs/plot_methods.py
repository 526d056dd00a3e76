"""Draw reward against KL and against time, by advantage: python docs/plot_methods.py docs/methods.png RUN..."""

import sys
from pathlib import Path

import numpy as np
import yaml
from matplotlib.figure import Figure
from plot_run import read_metrics, smoothed

METHODS = {"gae": ("PPO", "C0"), "grpo": ("GRPO", "C1"), "rloo": ("RLOO", "C2")}


def main(picture: str, *runs: str) -> None:
    figure, legend = Figure(figsize=(9, 3.4), layout="constrained"), {}
    by_kl, by_time = figure.subplots(1, 2, sharey=True)
    for run in runs:
        name, colour = METHODS[yaml.safe_load(Path(run, "config.yaml").read_text())["ppo"]["advantage"]]
        metrics = read_metrics(run)
        reward = smoothed(metrics["reward/mean"])
        by_kl.plot(smoothed(metrics["policy/kl"]), reward, color=colour)
        (legend[name],) = by_time.plot(np.cumsum(metrics["time/step_s"])[-len(reward) :], reward, color=colour)
    by_kl.set(xlabel="KL, nats a completion", ylabel="Reward on the training prompts")
    by_time.set(xlabel="Seconds of training")
    by_time.legend(legend.values(), legend)
    figure.savefig(picture, dpi=90)


if __name__ == "__main__":
    main(*sys.argv[1:])
