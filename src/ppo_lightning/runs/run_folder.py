"""The run folder: what is where, and which folders may be written to."""

import json
import math
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import takewhile
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from ppo_lightning.errors import UserError
from ppo_lightning.files import remove, replacing


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.config = self.path / "config.yaml"
        self.metrics = self.path / "metrics.jsonl"
        self.samples = self.path / "samples.jsonl"
        self.summary = self.path / "summary.json"
        self.tensorboard = self.path / "tensorboard"
        self.csv = self.path / "csv"
        self.checkpoints = self.path / "checkpoints"
        self.last = self.checkpoints / "last.ckpt"
        self.best = self.checkpoints / "best.ckpt"
        self.model = self.path / "model"
        self.scratch = self.path / ".scratch"

    @classmethod
    def around(cls, checkpoint: Path) -> "RunFolder":
        return cls(checkpoint.parent.parent)

    @property
    def entries(self) -> list[Path]:
        """Those of a run's files and folders that exist."""
        paths = (self.config, self.metrics, self.samples, self.summary, self.tensorboard, self.checkpoints, self.model)
        return [path for path in paths if path.exists()]

    def checkpoint_at(self, step: int) -> Path:
        return self.checkpoints / f"step_{step:07}.ckpt"

    def earlier_checkpoints(self) -> list[Path]:
        """Return those that `last.ckpt` has replaced, the newest first."""
        return sorted(self.checkpoints.glob("step_*.ckpt"), reverse=True)

    def all_checkpoints(self) -> list[Path]:
        """Return them in the order in which a resume tries them."""
        return [path for path in (self.last, *self.earlier_checkpoints(), self.best) if path.exists()]

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Keep other runs out. If a new run fails before its first step, remove what it wrote."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = FileLock(self.path / ".lock").acquire(blocking=False)
        except Timeout:
            raise UserError(f"Another run is using {self.path}. Wait for it, or set another output_dir.") from None
        except OSError as error:
            raise UserError(f"Cannot write in {self.path} ({error.strerror}). Set another output_dir.") from None
        with lock:
            was_new = not self.entries
            try:
                yield
            except BaseException:
                if was_new and not (self.metrics.exists() and self.metrics.stat().st_size) and not self.last.exists():
                    for path in self.entries:
                        remove(path)
                raise
            finally:
                with suppress(OSError):
                    remove(self.scratch)
                    remove(self.path / ".lock")

    def checkpoints_to_resume(self, resume: str | None) -> list[Path]:
        """Return the checkpoints that `resume` stands for. Refuse if going on here would overwrite anything else."""
        own = self.all_checkpoints()
        # A run that was killed before its first save has only its settings and logs.
        has_only_logs = bool(self._own_config()) and not self.model.exists() and not any(self.checkpoints.glob("*.*pt"))
        if resume == "auto":
            checkpoints, may_write = own, bool(own) or has_only_logs
        else:
            checkpoints = find_checkpoints(resume, "resume") if resume else []
            may_write = bool(checkpoints and own) and checkpoints[0].samefile(own[0])
        if self.entries and not may_write:
            resumable = ", or resume=auto to continue that run" if own or has_only_logs else ""
            raise UserError(
                f"{self.path} already holds a run (it has {self.entries[0].name}). Set another output_dir{resumable}."
            )
        return checkpoints

    def checkpoint_of_model(self) -> Path:
        """Return the checkpoint that `model/` was exported from or, if the run is unfinished, the last."""
        summary = self._read_summary()
        return self.best if summary and summary["model_step"] != summary["steps"] else self.last

    def set_model_aside(self, new_step: int) -> Path | None:
        """Keep a `model/` of another step, since later runs may lie over it. Return where it now is."""
        if not (summary := self._read_summary()) or summary["model_step"] == new_step or not self.model.exists():
            return None
        kept = self.path / f"model_step_{summary['model_step']}"
        return None if kept.exists() else self.model.rename(kept)

    def begin(self, config: dict[str, Any], step: int, earlier: "RunFolder | None") -> None:
        """Record the config, and make the logs those of the `earlier` folder up to `step`."""
        with replacing(self.config) as draft:
            draft.write_text(yaml.safe_dump(config, sort_keys=False, allow_unicode=True), encoding="utf-8")
        for log in (self.samples, self.metrics):
            source = earlier.path / log.name if earlier else None
            lines = source.read_bytes().splitlines(keepends=True) if source and source.exists() else []
            kept = list(takewhile(lambda line: _step_of(line) <= step, lines))
            with replacing(log) as draft:
                draft.write_bytes(b"".join(kept))
        if earlier and earlier.tensorboard.is_dir() and not self.tensorboard.exists():
            shutil.copytree(earlier.tensorboard, self.tensorboard)

    def read_config(self) -> dict[str, Any]:
        if config := self._own_config():
            return config
        raise UserError(f"{self.path} is not a run folder: it has no config.yaml of a run. Give a run's output_dir.")

    def _own_config(self) -> dict[str, Any] | None:
        with suppress(OSError, yaml.YAMLError):
            config = yaml.safe_load(self.config.read_bytes())
            if isinstance(config, dict) and {"stage", "optim", "allow_changes", "output_dir"} <= config.keys():
                return config
        return None

    def _read_summary(self) -> dict[str, Any] | None:
        return json.loads(self.summary.read_bytes()) if self.summary.exists() else None


def find_checkpoints(name: str, key: str) -> list[Path]:
    """Return the checkpoint file `name`, or those of the run folder `name`, the last first."""
    path = Path(name).expanduser()
    if not (checkpoints := [path] if path.is_file() else RunFolder(path).all_checkpoints()):
        raise UserError(
            f"{key}={name} has no checkpoint. Give a run folder with checkpoints/last.ckpt, or such a file."
        )
    return checkpoints


def _step_of(line: bytes) -> float:
    """A line that a kill has cut short counts as later than any checkpoint."""
    try:
        return json.loads(line)["step"] if line.endswith(b"\n") else math.inf
    except ValueError:
        return math.inf
