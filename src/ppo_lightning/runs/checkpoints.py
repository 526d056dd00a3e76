"""Saving and reading checkpoints."""

import logging
import math
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile

import torch
from lightning import Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.plugins import CheckpointIO

from ppo_lightning.config.run import CheckpointSettings
from ppo_lightning.config.stages import FORMAT_VERSION
from ppo_lightning.errors import UserError, first_line, leaves_weights_whole
from ppo_lightning.files import flush, remove, replacing
from ppo_lightning.runs.run_folder import RunFolder
from ppo_lightning.runs.validation import Validation

log = logging.getLogger(__name__)


def read_checkpoint(path: Path) -> dict[str, Any]:
    """Return a checkpoint whose tensors stay on disk until they are used. Nothing in the file is ever executed."""
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        version = checkpoint["format_version"]
    except Exception as error:
        raise UserError(f"{path} is damaged, or not a run's checkpoint ({first_line(error)}). Give another.") from error
    if version > FORMAT_VERSION:
        raise UserError(f"{path} has format {version}, and this release reads up to {FORMAT_VERSION}. Upgrade it.")
    return checkpoint


def newest_whole(candidates: Sequence[Path]) -> Path:
    """Return the first checkpoint whose checksums hold."""
    for path in candidates:
        with suppress(BadZipFile, OSError, EOFError), ZipFile(path) as archive:
            if archive.testzip() is None:
                if path != candidates[0]:
                    log.warning("%s is damaged, so the run goes back to %s.", candidates[0], path.name)
                return path
    raise UserError(f"{candidates[0]} is damaged, and there is no whole checkpoint before it. Give another to resume.")


class AtomicIO(CheckpointIO):
    """Writes beside the target and renames. Lightning's own writes in another folder, and hides some failures."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        """`storage_options` may be a path under which to keep the file that this one replaces."""
        try:
            with replacing(Path(path)) as draft:
                with draft.open("wb") as file:
                    torch.save(checkpoint, file)
                flush(draft)
                if storage_options:
                    Path(path).replace(storage_options)
        except (OSError, RuntimeError) as error:
            reason = first_line(error.__context__ or error)
            raise UserError(
                f"Cannot write {path} ({reason}). The checkpoints before it are whole. Free some space, and resume."
            ) from error

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: bool | None = None) -> dict[str, Any]:
        return read_checkpoint(path)

    def remove_checkpoint(self, path: Any) -> None:
        remove(Path(path))


class Checkpoints(Checkpoint):
    """Saves `last.ckpt` when it is due, at the end and on an error, and `best.ckpt` at each new best."""

    def __init__(
        self, folder: RunFolder, settings: CheckpointSettings, validation: Validation, resumed: Path | None
    ) -> None:
        self.folder, self.settings, self.validation = folder, settings, validation
        self._continues_last = resumed is not None and resumed.resolve() == folder.last.resolve()
        self._saved_step: int | None = None
        """That of `last.ckpt`, or 0 if there is none to keep. None until training starts."""

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        self._saved_step, self._saved_at = trainer.global_step * self._continues_last, time.monotonic()

    def on_train_batch_end(self, trainer: Trainer, module: Any, *_: Any) -> None:
        # A step that is validated is saved afterwards, with the result.
        if not trainer.enable_validation and self._is_due(trainer, module):
            self._save_last(trainer)

    def on_validation_end(self, trainer: Trainer, module: Any) -> None:
        if trainer.sanity_checking:
            return
        if self.validation.best_step == trainer.global_step:
            trainer.save_checkpoint(self.folder.best, weights_only=False)
        if self._is_due(trainer, module):
            self._save_last(trainer)

    def on_train_end(self, trainer: Trainer, module: Any) -> None:
        self._save_last(trainer)
        for optimizer in trainer.optimizers:
            optimizer.state.clear()  # Lightning is about to copy it to the host, from every rank.

    def on_exception(self, trainer: Trainer, module: Any, exception: BaseException) -> None:
        # A resume would not repeat a validation that is cut short, so its step must be taken again.
        lacks_validation = trainer.enable_validation and self.validation.latest_step < trainer.global_step
        if self._saved_step is None or lacks_validation or not leaves_weights_whole(exception):
            return
        if trainer.world_size == 1 or exception in module.ranks.shared_errors:  # Saving takes every rank.
            with suppress(UserError, OSError):  # The first error is the one to report.
                self._save_last(trainer)

    def _is_due(self, trainer: Trainer, module: Any) -> bool:
        is_late = time.monotonic() - self._saved_at >= 60 * (self.settings.minutes or math.inf)
        return trainer.global_step % self.settings.every == 0 or any(module.ranks.gather(is_late))

    def _save_last(self, trainer: Trainer) -> None:
        if trainer.global_step == self._saved_step:
            return
        keeps = self._saved_step and self.settings.keep > 1 and self.folder.last.exists()
        earlier = self.folder.checkpoint_at(self._saved_step or 0) if keeps else None
        trainer.save_checkpoint(self.folder.last, weights_only=False, storage_options=earlier)
        self._saved_step, self._saved_at = trainer.global_step, time.monotonic()
        if trainer.is_global_zero:
            for path in self.folder.earlier_checkpoints()[self.settings.keep - 1 :]:
                remove(path)
