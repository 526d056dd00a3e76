"""What SFT, reward training and DPO share: a step that is one optimizer step over a batch of rows."""

from collections.abc import Sequence
from typing import Any, Self, TypeVar

from torch import Tensor

from ppo_lightning.config.stages import SupervisedConfig
from ppo_lightning.errors import changing_weights
from ppo_lightning.stages.base import Stage
from ppo_lightning.stages.updater import Loss
from ppo_lightning.stopwatch import Stopwatch

Config = TypeVar("Config", bound=SupervisedConfig)


class SupervisedStage(Stage[Config]):
    def rows_of(self, batch: Sequence[Any]) -> Sequence[Any]:
        """Return the examples of a step with whatever else their losses need, as the methods below take them."""
        return batch

    def micro_batches(self, batch: Sequence[Any]) -> list[list[int]]:
        """Return the rows that share a forward pass."""
        raise NotImplementedError

    def losses(self, rows: Sequence[Any]) -> Tensor:
        """Return the loss of each token or row that counts."""
        raise NotImplementedError

    def count_losses(self, batch: Sequence[Any]) -> int:
        raise NotImplementedError

    def lengths(self, batch: Sequence[Any]) -> list[int]:
        """Return the tokens in each row."""
        raise NotImplementedError

    def training_step(self, examples: Sequence[Any]) -> dict[str, Any]:
        def measure(rows: list[int]) -> dict[str, Tensor]:
            return {"loss": self.losses([batch[row] for row in rows]).sum() / count}

        stopwatch = Stopwatch(self.placement.device)
        with stopwatch("step"):
            batch = self.rows_of(examples)
            count, lengths = self.count_losses(batch), self.lengths(batch)
            (measures,) = self.updater.backward(Loss(batch, lengths, self.micro_batches, measure))
            with changing_weights():
                update = self.updater.apply()
        speed = {"tokens/total": sum(lengths), "tokens/per_s": sum(lengths) / stopwatch.seconds["step"]}
        return self.finish_step({"train/loss": measures["loss"].sum(), **update, **speed, **stopwatch.metrics()})

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        super().on_train_batch_start(batch, batch_idx)
        self.train()

    def train(self, mode: bool = True) -> Self:
        return super().train(mode and self.config.dropout)
