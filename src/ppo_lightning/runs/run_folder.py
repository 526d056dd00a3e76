"""The run folder: what is where, and which folders may be written to."""

import json
import math
import shutil
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import takewhile
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from ppo_lightning.checkpoints import trust
from ppo_lightning.checkpoints.migrations import FORMAT_VERSION, migrate_settings, require_known_format
from ppo_lightning.checkpoints.paths import is_checkpoint, while_replaced
from ppo_lightning.errors import UserError
from ppo_lightning.files import is_free, numbered, remove, replacing


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.config = self.path / "config.yaml"
        self.metrics = self.path / "metrics.jsonl"
        self.samples = self.path / "samples.jsonl"
        self.val_samples = self.path / "val_samples.jsonl"
        self.warnings = self.path / "warnings.jsonl"
        self.summary = self.path / "summary.json"
        self.tensorboard = self.path / "tensorboard"
        self.csv = self.path / "csv" / "version_0" / "metrics.csv"
        self.checkpoints = self.path / "checkpoints"
        self.last = self.checkpoints / "last.ckpt"
        self.best = self.checkpoints / "best.ckpt"
        self.model = self.path / "model"
        self.scratch = self.path / ".scratch"

    @classmethod
    def around(cls, checkpoint: Path) -> "RunFolder":
        return cls(checkpoint.parent.parent)

    @property
    def logs(self) -> list[Path]:
        """The files whose lines each belong to a step. Only the first two exist in every run."""
        return [self.metrics, self.samples, self.val_samples, self.warnings]

    @property
    def entries(self) -> list[Path]:
        """The run's files and folders that exist."""
        logs = *self.logs, self.summary, self.tensorboard, self.csv
        return [path for path in (self.config, *logs, self.checkpoints, self.model) if path.exists()]

    def checkpoint_at(self, step: int) -> Path:
        return self.checkpoints / f"step_{step:07}.ckpt"

    def earlier_checkpoints(self) -> list[Path]:
        """Return the checkpoints that `last.ckpt` has replaced, the newest first."""
        return sorted(self.checkpoints.glob(f"step_{'[0-9]' * 7}.ckpt"), reverse=True)

    def all_checkpoints(self) -> list[Path]:
        """Return the checkpoints in the order in which a resume tries them."""
        paths = self.last, while_replaced(self.last), *self.earlier_checkpoints(), self.best, while_replaced(self.best)
        return [path for path in paths if path.exists()]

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
                    remove(self.path / ".lock")
                    for weights in self.scratch.glob("ppo-lightning-*"):
                        remove(weights)
                    self.scratch.rmdir()

    def checkpoints_to_resume(self, resume: str | None) -> list[Path]:
        """Return the checkpoints that `resume` refers to. Refuse if resuming here would overwrite another run."""
        own = self.all_checkpoints()
        # A run that was killed before its first save has only its settings and logs.
        has_only_logs = bool(self._own_config()) and not self.model.exists() and not any(self.checkpoints.glob("*.*pt"))
        if resume == "auto":
            checkpoints = own
            may_write = bool(own) or has_only_logs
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

    def has_model_of(self, step: int, trained_since: int) -> bool:
        """Tell whether `model/` holds this step already, and the step has not been trained again since."""
        summary = self._read_summary()
        is_current = summary is not None and summary["model_step"] == step <= trained_since
        return is_current and any(self.model.glob("*.safetensors"))

    def set_model_aside(self) -> Path | None:
        """Rename `model/` and return its new path. It may hold the user's files, or be the base of later adapters."""
        if is_free(self.model):
            return None
        summary = self._read_summary()
        step = summary["model_step"] if summary else "unknown"
        return self.model.rename(next(filter(is_free, numbered(self.path / f"model_step_{step}"))))

    def begin(self, config: dict[str, Any], step: int, earlier: "RunFolder | None") -> None:
        """Write the config, and start the logs as copies of the `earlier` folder's logs up to `step`."""
        with replacing(self.config) as draft:
            stored = {"format_version": FORMAT_VERSION, **config}
            draft.write_text(yaml.safe_dump(stored, sort_keys=False, allow_unicode=True), encoding="utf-8")
        for log in self.logs:
            if earlier and (source := earlier.path / log.name).exists():
                with replacing(log) as draft, draft.open("wb") as kept, source.open("rb") as lines:
                    for line in takewhile(lambda line: _step_of(line) <= step, lines):
                        kept.write(line)
            else:
                remove(log)
        self.metrics.touch()
        self.samples.touch()
        if earlier and earlier.tensorboard.is_dir() and not self.tensorboard.exists():
            shutil.copytree(earlier.tensorboard, self.tensorboard)

    def read_config(self) -> dict[str, Any]:
        config = self._own_config()
        if config is None:
            raise UserError(
                f"{self.path} is not a run folder: it has no config.yaml of a run. Give a run's output_dir."
            )
        version = config.pop("format_version", 1)
        require_known_format(version, self.path)
        migrate_settings(config, version)
        return config

    def remember_as_trusted(self) -> None:
        trust.remember_run(self.read_config(), self.model)

    def require_trust(self, settings: Mapping[str, Any], given: Collection[str]) -> None:
        """Refuse the code and servers that `settings` take from this run, unless this user has trained it."""
        trust.require_trust(self.path, self.read_config(), settings, given, self.model)

    def _own_config(self) -> dict[str, Any] | None:
        with suppress(OSError, yaml.YAMLError):
            config = yaml.safe_load(self.config.read_bytes())
            if isinstance(config, dict) and {"stage", "optim", "allow_changes", "output_dir"} <= config.keys():
                return config
        return None

    def _read_summary(self) -> dict[str, Any] | None:
        return json.loads(self.summary.read_bytes()) if self.summary.exists() else None


def find_checkpoints(name: str, key: str) -> list[Path]:
    """Return the checkpoint `name`, or the checkpoints of the run folder `name`, the last one first."""
    path = Path(name).expanduser()
    checkpoints = [path] if is_checkpoint(path) else RunFolder(path).all_checkpoints()
    if not checkpoints:
        raise UserError(
            f"{key}={name} has no checkpoint. Give a run folder with checkpoints/last.ckpt, or such a checkpoint."
        )
    return checkpoints


def _step_of(line: bytes) -> float:
    """Return a log line's step. A line that was only half written counts as later than any checkpoint."""
    try:
        return json.loads(line)["step"] if line.endswith(b"\n") else math.inf
    except ValueError:
        return math.inf
