"""An optimizer step under manual optimization: its learning rate, its gradient over ranks, and its clipping."""

import logging
import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, TypeVar

import torch
from lightning import LightningModule
from torch import Tensor, nn

from ppo_lightning.config.groups import OptimSettings
from ppo_lightning.errors import UserError
from ppo_lightning.models.weights import whole
from ppo_lightning.ranks import Ranks
from ppo_lightning.rl.schedule import lr_share

log = logging.getLogger(__name__)

Row = TypeVar("Row")


class Updater:
    """Takes a module's updates so that its `global_step` rises once a step, however many updates that has."""

    def __init__(self, module: LightningModule, optim: OptimSettings, ranks: Ranks) -> None:
        self.module, self.optim, self.ranks = module, optim, ranks
        self.skipped_in_a_row = 0

    def begin_step(self, full_rates: Sequence[float]) -> None:
        optim, self._step = self.optim, self.module.global_step + 1
        share = lr_share(self.module.global_step, optim.warmup_steps, optim.decay_steps, optim.final_lr_share)
        for group, rate in zip(self.module.trainer.optimizers[0].param_groups, full_rates, strict=True):
            group["lr"] = rate * share

    def accumulate(
        self,
        batch: Sequence[Row],
        plan: Callable[[list[Row]], list[list[int]]],
        measure: Callable[[list[int]], dict[str, Tensor]],
    ) -> dict[str, Tensor]:
        """Add up the gradient of a batch, of which each rank takes its share in the micro-batches that `plan` gives.

        `measure` turns rows into scalars, of which `loss` is their part of the loss. Return each of those for every
        micro-batch of every rank, [micro-batches].
        """
        shares = self.ranks.shares(len(batch))
        plans = [[[share[row] for row in rows] for rows in plan([batch[row] for row in share])] for share in shares]
        own, passes, table = plans[self.ranks.index], max(map(len, plans)), []
        unsynchronised = getattr(self.module.trainer.strategy, "block_backward_sync", nullcontext)
        for number in range(passes):
            # A rank that has run out of rows still joins the collectives, with a pass that counts for nothing.
            rows, counts = (own[number], 1) if number < len(own) else ([0], 0)
            with unsynchronised() if number < passes - 1 else nullcontext():
                measures = measure(rows)
                self.module.manual_backward(measures["loss"] * counts * self.ranks.count)  # Ranks are averaged.
            table.append(torch.stack([*measures.values()]).detach() * counts)
        return dict(zip(measures, torch.cat(self.ranks.gather(torch.stack(table).cpu())).T, strict=True))

    def apply(self) -> dict[str, float]:
        """Clip the gradients and take an optimizer step, unless they are not finite. Return the metrics of that."""
        optimizer: Any = self.module.optimizers()
        if scaler := getattr(self.module.trainer.precision_plugin, "scaler", None):
            scaler.unscale_(optimizer.optimizer)
        limit = self.optim.max_grad_norm or float("inf")
        norms = [whole(nn.utils.clip_grad_norm_(group["params"], limit)).item() for group in optimizer.param_groups]
        is_finite = all(map(math.isfinite, norms))
        self.skipped_in_a_row = 0 if is_finite else self.skipped_in_a_row + 1
        if not is_finite:
            self._skip(optimizer, is_scaled=bool(scaler))
        if self.module.global_step < self._step:
            optimizer.step()  # Lightning counts this call, so only a step's first update makes it.
        else:
            self.module.trainer.strategy.optimizer_step(optimizer.optimizer, lambda: None)
        optimizer.zero_grad()
        return {"optim/skipped": float(not is_finite)} | ({"optim/grad_norm": norms[0]} if is_finite else {})

    def _skip(self, optimizer: Any, is_scaled: bool) -> None:
        """Make the next optimizer step an empty one. fp16's scaler does so itself, while it looks for its scale."""
        if self.skipped_in_a_row >= self.optim.max_skipped + 20 * is_scaled:
            raise UserError(
                f"At step {self._step}, {self.skipped_in_a_row} gradients in a row were not finite. The last "
                "checkpoint is from before. Lower optim.lr, avoid model.dtype=fp16, or bring rewards and scores nearer "
                "to size 1."
            )
        if not is_scaled:
            log.warning("A gradient at step %d is not finite, so its update is skipped.", self._step)
            optimizer.zero_grad()
