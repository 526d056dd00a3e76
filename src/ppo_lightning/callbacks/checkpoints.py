"""Saving and reading checkpoints."""

from pathlib import Path
from typing import Any

import torch
from lightning import Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.plugins import CheckpointIO

from ppo_lightning.callbacks.run_folder import RunFolder
from ppo_lightning.callbacks.validation import Validation
from ppo_lightning.config.stages import FORMAT_VERSION
from ppo_lightning.errors import UserError, first_line
from ppo_lightning.files import remove, replacing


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


class AtomicIO(CheckpointIO):
    """Writes beside the target and renames. Lightning's own writes in another folder, and hides some failures."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        with replacing(Path(path)) as draft, draft.open("wb") as file:
            torch.save(checkpoint, file)

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: bool | None = None) -> dict[str, Any]:
        # Not mapped: the optimizer would keep using the file, which the next save replaces.
        return torch.load(path, map_location="cpu", weights_only=True)

    def remove_checkpoint(self, path: Any) -> None:
        remove(Path(path))


class Checkpoints(Checkpoint):
    """Saves `last.ckpt` every so many steps, at the end and on an error, and `best.ckpt` at each new best."""

    def __init__(self, folder: RunFolder, every: int, validation: Validation) -> None:
        self.folder, self.every, self.validation = folder, every, validation
        self._saved_step: int | None = None

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        self._saved_step = trainer.global_step if self.folder.last.exists() else 0

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        # A step that is validated is saved afterwards, with the result.
        if trainer.global_step % self.every == 0 and not trainer.enable_validation:
            self._save_last(trainer)

    def on_validation_end(self, trainer: Trainer, module: Any) -> None:
        if trainer.sanity_checking:
            return
        if self.validation.best_step == trainer.global_step:
            trainer.save_checkpoint(self.folder.best, weights_only=False)
        if trainer.global_step % self.every == 0:
            self._save_last(trainer)

    def on_train_end(self, trainer: Trainer, module: Any) -> None:
        self._save_last(trainer)

    def on_exception(self, trainer: Trainer, module: Any, exception: BaseException) -> None:
        if self._saved_step is not None and not module.is_mid_update:
            self._save_last(trainer)

    def _save_last(self, trainer: Trainer) -> None:
        if trainer.global_step != self._saved_step:
            trainer.save_checkpoint(self.folder.last, weights_only=False)
            self._saved_step = trainer.global_step
