"""An evaluation as a table, and as files."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from rich.table import Table

from ppo_lightning.evaluation.comparison import Comparison
from ppo_lightning.evaluation.statistics import Estimate
from ppo_lightning.files import json_line, replacing, write_json
from ppo_lightning.terminal import printable

Metrics = dict[str, dict[str, Estimate]]


def table(metrics: Metrics) -> Table:
    def cell(estimate: Estimate | None) -> str:
        digits = 3 if estimate and max(map(abs, estimate)) < 10 else 1
        return "{:.{d}f}\n[{:.{d}f}, {:.{d}f}]".format(*estimate, d=digits) if estimate else ""

    result = Table("", "start", "run", "change", caption="In brackets: 95% bootstrap intervals over prompts")
    for name, estimates in metrics.items():
        result.add_row(printable(name), *(cell(estimates.get(column)) for column in ("start", "run", "change")))
    return result


def write(folder: Path, comparison: Comparison, metrics: Metrics, about: dict[str, Any]) -> None:
    plain = {name: {side: x._asdict() for side, x in estimates.items()} for name, estimates in metrics.items()}
    with replacing(folder) as draft:
        write_json(draft / "evaluation.json", {**about, "metrics": plain})
        (draft / "samples.jsonl").write_text("".join(map(json_line, comparison.side_by_side())), encoding="utf-8")
        _plot(comparison).savefig(draft / "plot.png", dpi=120)


def _plot(comparison: Comparison) -> Figure:
    name = "reward" if "reward" in comparison.run.measures else "length"
    start, run = np.array(comparison.start.measures[name]), np.array(comparison.run.measures[name])
    figure = Figure(figsize=(10, 4), layout="constrained")
    spread, price = figure.subplots(1, 2)
    spread.hist([start, run], bins=20, label=["start", "run"], color=["tab:gray", "tab:blue"])
    spread.set(xlabel=name, ylabel="completions")
    spread.legend()
    price.scatter(comparison.kl, run - start, s=12, alpha=0.5)
    price.axhline(0, color="tab:gray", linewidth=1)
    price.set(xlabel="KL from the starting model (nats)", ylabel=f"change in {name}")
    return figure
