"""Draw a run's reward and KL, as in the README: python docs/plot_run.py RUN docs/default_job.png"""

import json
import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

WINDOW = 10


def main(run: str, picture: str) -> None:
    lines = [json.loads(line) for line in Path(run, "metrics.jsonl").read_text().splitlines()]
    figure, steps = Figure(figsize=(9, 2.6), layout="constrained"), [line["step"] for line in lines]
    titles = {"reward/mean": "Reward on the training prompts", "policy/kl": "KL, nats a completion"}
    for plot, (name, title) in zip(figure.subplots(1, 2), titles.items(), strict=True):
        values = [line[name] for line in lines]
        plot.plot(steps, values, color="C0", alpha=0.3)
        plot.plot(steps[WINDOW - 1 :], np.convolve(values, np.ones(WINDOW) / WINDOW, "valid"), color="C0")
        plot.set(title=title, xlabel="step")
    figure.savefig(picture, dpi=90)


if __name__ == "__main__":
    main(*sys.argv[1:])
