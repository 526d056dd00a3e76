"""The run folder: what is where, and which folders may be written to."""

import json
import shutil
from pathlib import Path
from typing import Any

import yaml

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

    @classmethod
    def around(cls, checkpoint: Path) -> "RunFolder":
        return cls(checkpoint.parent.parent)

    @property
    def entries(self) -> list[Path]:
        """Those of a run's files and folders that exist."""
        paths = (self.config, self.metrics, self.samples, self.summary, self.tensorboard, self.checkpoints, self.model)
        return [path for path in paths if path.exists()]

    def checkpoint_to_resume(self, resume: str | None) -> Path | None:
        """Return the checkpoint that `resume` stands for. Refuse if going on here would overwrite anything else."""
        if resume == "auto":
            checkpoint = self.last if self.last.exists() else None
            may_write = checkpoint is not None or (self.metrics.exists() and not self.model.exists())
        else:
            checkpoint = find_checkpoint(resume, "resume") if resume else None
            may_write = checkpoint is not None and self.last.exists() and checkpoint.samefile(self.last)
        if self.entries and not may_write:
            raise UserError(
                f"{self.path} already holds a run (it has {self.entries[0].name}). "
                "Set another output_dir, or resume=auto to continue that run."
            )
        return checkpoint

    def checkpoint_of_model(self) -> Path:
        """Return the checkpoint that `model/` was exported from or, if the run is unfinished, the last."""
        summary = json.loads(self.summary.read_bytes()) if self.summary.exists() else None
        return self.best if summary and summary["model_step"] != summary["steps"] else self.last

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
        if not self.config.is_file():
            raise UserError(f"{self.path} is not a run folder: it has no config.yaml. Give a run's output_dir.")
        return yaml.safe_load(self.config.read_bytes())

    def discard(self) -> None:
        """Remove what a run wrote that failed before its first step, so that the mended command can use the folder."""
        for path in self.entries:
            remove(path)


def find_checkpoint(name: str, key: str) -> Path:
    """Return the checkpoint file `name`, or the last one of the run folder `name`."""
    path = Path(name).expanduser()
    if not (checkpoint := RunFolder(path).last if path.is_dir() else path).is_file():
        raise UserError(
            f"{key}={name} has no checkpoint. Give a run folder with checkpoints/last.ckpt, or such a file."
        )
    return checkpoint
