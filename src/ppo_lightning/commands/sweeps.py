"""Sweeps: what each trial returns, and the ranked table at the end."""

import gc
import json
import math
import os
import re
import signal
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.experimental.callback import Callback
from omegaconf import DictConfig
from rich.table import Column, Table

from ppo_lightning.commands.mistakes import explain, is_expected
from ppo_lightning.config.run import SweepSettings
from ppo_lightning.errors import Unfinished, UserError, first_line
from ppo_lightning.files import remove, write_json
from ppo_lightning.terminal import printable, stderr, stdout

RESULTS = ".trials"
"""The folder through which trials, wherever they run, report to the process that started them."""


def run_trial(train: Callable[[bool], dict[str, Any] | None], settings: SweepSettings, stage: str) -> float:
    """Return the trial's metric. A failed trial is reported and returns NaN, so that the others go on.

    `train` is told whether this is a trial that has begun before, and that its launcher has requeued.
    """
    from ppo_lightning.stages.spec import spec_of  # Only now, since torch takes seconds to import.

    hydra, metric = HydraConfig.get(), settings.metric or spec_of(stage).goal.metric
    best = settings.best or ("lowest" if re.search("loss|perplexity|mae|kl", metric) else "highest")
    result: dict[str, Any] = {"folder": hydra.runtime.output_dir, "overrides": [*hydra.overrides.task]}
    result |= {"metric": metric, "best": best}
    report = Path(hydra.sweep.dir, RESULTS, f"{hydra.job.num}.json")
    is_requeued = report.exists()
    if os.environ.get("SLURM_PROCID", "0") == "0":
        write_json(report, result | {"error": "it did not finish"})  # This stands if the trial is killed.
    try:
        if (summary := train(is_requeued)) is None:
            return math.nan  # Another rank has it.
        result |= {"value": summary["after"].get(metric), "kl": summary["after"].get("val/kl")}
    except Unfinished as stop:
        _tell_launcher(stop)
        raise
    except Exception as error:
        message = explain(error, "train") if is_expected(error) else traceback.format_exc()
        stderr.print(printable(f"Error in trial {hydra.job.num}: {message}"))
        result["error"] = first_line(UserError(message) if is_expected(error) else error)
    _free_memory()
    write_json(report, result)
    return math.nan if result.get("value") is None else result["value"]


def _tell_launcher(stop: Unfinished) -> None:
    """Now that the trial has saved, give its signal to the launcher's own handler, by which submitit requeues it."""
    if callable(handler := signal.getsignal(stop.signal)) and handler is not signal.default_int_handler:
        handler(stop.signal, None)


class Ranking(Callback):
    def on_multirun_start(self, config: DictConfig, **_: Any) -> None:
        remove(Path(config.hydra.sweep.dir, RESULTS))

    def on_multirun_end(self, config: DictConfig, **_: Any) -> None:
        folder = Path(config.hydra.sweep.dir, RESULTS)
        if not (trials := [json.loads(path.read_bytes()) for path in sorted(folder.glob("*.json"))]):
            return
        remove(folder)
        stdout.print(_table(trials))
        stdout.print(printable(f"Compare them with: tensorboard --logdir {folder.parent}"))
        if any("error" in trial for trial in trials):
            sys.exit(1)


def _table(trials: list[dict[str, Any]]) -> Table:
    sign = -1 if trials[0]["best"] == "highest" else 1
    shared = set.intersection(*({*trial["overrides"]} for trial in trials))
    figures = {"value": trials[0]["metric"]} | ({"kl": "val/kl"} if trials[0]["metric"] == "val/reward" else {})
    table = Table("trial", "settings", *(Column(name, justify="right") for name in figures.values()))
    for trial in sorted(trials, key=lambda trial: math.inf if trial.get("value") is None else sign * trial["value"]):
        cells = ["" if trial.get(key) is None else f"{trial[key]:.4g}" for key in figures]
        own = " ".join(override for override in trial["overrides"] if override not in shared)
        failure = f"\nfailed: {trial['error']}" if "error" in trial else ""
        table.add_row(Path(trial["folder"]).name, printable(own + failure), *cells)
    return table


def _free_memory() -> None:
    gc.collect()
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        torch.cuda.empty_cache()
