"""What SFT and reward training share: a step that is one optimizer step over a batch of rows."""

from collections.abc import Sequence
from typing import Any, Self, TypeVar

from torch import Tensor

from ppo_lightning.config.stages import SupervisedConfig
from ppo_lightning.stages.base import Stage
from ppo_lightning.stopwatch import Stopwatch

Config = TypeVar("Config", bound=SupervisedConfig)


class SupervisedStage(Stage[Config]):
    def micro_batches(self, batch: Sequence[Any]) -> list[list[int]]:
        """Return the rows that share a forward pass."""
        raise NotImplementedError

    def losses(self, rows: Sequence[Any]) -> Tensor:
        """Return the loss of each token or row that counts."""
        raise NotImplementedError

    def size(self, batch: Sequence[Any]) -> tuple[int, int]:
        """Return how many losses a batch has, and how many tokens."""
        raise NotImplementedError

    def training_step(self, batch: Sequence[Any]) -> dict[str, Any]:
        (count, tokens), stopwatch = self.size(batch), Stopwatch(self.placement.device)

        def measure(rows: list[int]) -> dict[str, Tensor]:
            return {"loss": self.losses([batch[row] for row in rows]).sum() / count}

        with stopwatch("step"):
            loss = self.updater.accumulate(batch, self.micro_batches, measure)["loss"].sum()
            self.is_mid_update = True
            update = self.updater.apply()
        speed = {"tokens/total": tokens, "tokens/per_s": tokens / stopwatch.seconds["step"]}
        return self.finish_step({"train/loss": loss, **update, **speed, **stopwatch.metrics()})

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        super().on_train_batch_start(batch, batch_idx)
        self.train()

    def train(self, mode: bool = True) -> Self:
        return super().train(mode and self.config.dropout)
