"""The run folder: what is where, and which folders may be written to."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import gettempdir
from typing import Any

import yaml
from filelock import FileLock, Timeout

from ppo_lightning.errors import UserError
from ppo_lightning.files import remove, replacing
from ppo_lightning.seeding import derive_seed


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

    @classmethod
    def around(cls, checkpoint: Path) -> "RunFolder":
        return cls(checkpoint.parent.parent)

    @property
    def entries(self) -> list[Path]:
        """Those of a run's files and folders that exist."""
        paths = (self.config, self.metrics, self.samples, self.summary, self.tensorboard, self.checkpoints, self.model)
        return [path for path in paths if path.exists()]

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Keep other runs on this machine out. If a new run fails before its first step, remove what it wrote."""
        name = f"ppo_lightning-{derive_seed(str(self.path.resolve())):x}.lock"
        try:
            lock = FileLock(Path(gettempdir(), name)).acquire(blocking=False)
        except Timeout:
            raise UserError(f"Another run is using {self.path}. Wait for it, or set another output_dir.") from None
        with lock:
            was_new = not self.entries
            try:
                yield
            except BaseException:
                if was_new and not (self.metrics.exists() and self.metrics.stat().st_size) and not self.last.exists():
                    for path in self.entries:
                        remove(path)
                raise

    def checkpoint_to_resume(self, resume: str | None) -> Path | None:
        """Return the checkpoint that `resume` stands for. Refuse if going on here would overwrite anything else."""
        own = next((path for path in (self.last, self.best) if path.exists()), None)
        # A run that was killed before its first save has only its settings and logs.
        has_only_logs = self.samples.exists() and not self.model.exists() and not any(self.checkpoints.glob("*.*pt"))
        if resume == "auto":
            checkpoint, may_write = own, own is not None or has_only_logs
        else:
            checkpoint = find_checkpoint(resume, "resume") if resume else None
            may_write = checkpoint is not None and own is not None and checkpoint.samefile(own)
        if self.entries and not may_write:
            resumable = ", or resume=auto to continue that run" if own or has_only_logs else ""
            raise UserError(
                f"{self.path} already holds a run (it has {self.entries[0].name}). Set another output_dir{resumable}."
            )
        return checkpoint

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
        for log in (self.metrics, self.samples):
            source = earlier.path / log.name if earlier else None
            lines = source.read_bytes().splitlines(keepends=True) if source and source.exists() else []
            with replacing(log) as draft:
                draft.write_bytes(b"".join(x for x in lines if x.endswith(b"\n") and json.loads(x)["step"] <= step))
        if earlier and earlier.tensorboard.is_dir() and not self.tensorboard.exists():
            shutil.copytree(earlier.tensorboard, self.tensorboard)

    def read_config(self) -> dict[str, Any]:
        with suppress(OSError, yaml.YAMLError):
            if isinstance(config := yaml.safe_load(self.config.read_bytes()), dict) and {"stage", "optim"} < {*config}:
                return config
        raise UserError(f"{self.path} is not a run folder: it has no config.yaml of a run. Give a run's output_dir.")

    def _read_summary(self) -> dict[str, Any] | None:
        return json.loads(self.summary.read_bytes()) if self.summary.exists() else None


def find_checkpoint(name: str, key: str) -> Path:
    """Return the checkpoint file `name`, or the last one of the run folder `name`."""
    path = Path(name).expanduser()
    if not (checkpoint := RunFolder(path).last if path.is_dir() else path).is_file():
        raise UserError(
            f"{key}={name} has no checkpoint. Give a run folder with checkpoints/last.ckpt, or such a file."
        )
    return checkpoint
