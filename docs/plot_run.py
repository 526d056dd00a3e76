"""Draw a run's reward and KL, as in the README: python docs/plot_run.py RUN docs/default_job.png"""

import json
import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

WINDOW = 10


def read_metrics(run: str) -> dict[str, list[float]]:
    lines = [json.loads(line) for line in Path(run, "metrics.jsonl").read_text().splitlines()]
    return {name: [line[name] for line in lines] for name in ("step", "time/step_s", "reward/mean", "policy/kl")}


def smoothed(values: list[float]) -> np.ndarray:
    return np.convolve(values, np.ones(WINDOW) / WINDOW, "valid")


def main(run: str, picture: str) -> None:
    figure, metrics = Figure(figsize=(9, 2.6), layout="constrained"), read_metrics(run)
    titles = {"reward/mean": "Reward on the training prompts", "policy/kl": "KL, nats a completion"}
    for plot, (name, title) in zip(figure.subplots(1, 2), titles.items(), strict=True):
        plot.plot(metrics["step"], metrics[name], color="C0", alpha=0.3)
        plot.plot(metrics["step"][WINDOW - 1 :], smoothed(metrics[name]), color="C0")
        plot.set(title=title, xlabel="step")
    figure.savefig(picture, dpi=90)


if __name__ == "__main__":
    main(*sys.argv[1:])
