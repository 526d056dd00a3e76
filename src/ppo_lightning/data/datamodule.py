"""The one DataModule, for all three stages."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from lightning import LightningDataModule

from ppo_lightning.config.stages import PPOConfig, StageConfig
from ppo_lightning.data.buffer import ExperienceBuffer
from ppo_lightning.data.order import Order
from ppo_lightning.data.source import DataReader
from ppo_lightning.data.split import read_split
from ppo_lightning.errors import UserError

log = logging.getLogger(__name__)

VALIDATION_BATCH = 64


class DataModule(LightningDataModule):
    """Reads, formats and splits the data of the stage that `config` describes, and holds PPO's experience."""

    def __init__(self, config: StageConfig) -> None:
        super().__init__()
        self.config = config
        self._is_read = False
        if isinstance(config, PPOConfig):
            self.buffer = ExperienceBuffer(config.minibatch_size)

    def setup(self, stage: str) -> None:
        if self._is_read:
            return
        config, reader = self.config, DataReader.for_stage(self.config)
        self.split = read_split(reader, config.seed, config.most_held_out)
        self.formatter = reader.formatter
        self.order = Order(len(self.split.train), config.rows_a_step, config.seed, isinstance(config, PPOConfig))
        self._is_read = True
        for line in (*reader.accounts, self.split):
            log.info("%s", line)

    def train_dataloader(self) -> "Loader":
        def batch(_: int) -> list[Any]:
            assert self.trainer is not None
            return [self.split.train[row] for row in self.order.batch(self.trainer.global_step)]

        return Loader(self.order.steps(epochs=1), batch)

    def val_dataloader(self) -> "Loader":
        starts = range(0, len(self.split.val), VALIDATION_BATCH)
        return Loader(len(starts), lambda index: self.split.val[starts[index] : starts[index] + VALIDATION_BATCH])

    def transfer_batch_to_device(self, batch: Any, device: Any, dataloader_idx: int) -> Any:
        """Leave a batch as it is. It holds no tensor: the scoring pass makes them, one micro-batch at a time."""
        return batch

    def state_dict(self) -> dict[str, Any]:
        return {"fingerprint": self.split.fingerprint, "examples": len(self.split.train)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict != self.state_dict() and not self.config.allow_changes:
            raise UserError(
                f"data.train={self.config.data.train} has other rows than the checkpoint was trained on. "
                "Restore them, or set allow_changes=true."
            )


@dataclass
class Loader:
    """Makes each batch only when it is asked for. Lightning does not read ahead in a loader that has a length."""

    length: int
    batch: Callable[[int], list[Any]]

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[list[Any]]:
        return map(self.batch, range(self.length))

    # Having these two tells Lightning that the loader can resume, which it does from the step alone.
    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        pass
