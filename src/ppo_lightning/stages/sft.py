"""Supervised pretraining of the actor."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torchmetrics import MeanMetric
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ppo_lightning.config.stages import SFTConfig
from ppo_lightning.data.formatter import Formatter
from ppo_lightning.data.source import prompt_room
from ppo_lightning.generation.sampler import Sampler
from ppo_lightning.models.export import export_policy
from ppo_lightning.models.loading import Placement
from ppo_lightning.models.policy import load_policy
from ppo_lightning.seeding import derive_seed
from ppo_lightning.sequences import Tokens
from ppo_lightning.stages.supervised import SupervisedStage

OPENING_TOKENS = 4
"""Of a text without a prompt, how much a sample starts from."""


class SFTModule(SupervisedStage[SFTConfig]):
    """Trains a causal language model to write the data's completions, and to stop after them.

    A loaded `model` and its `tokenizer` take the place of `config.model.name`. A copy of it is trained.
    """

    config_class = SFTConfig

    def __init__(
        self,
        config: SFTConfig,
        *,
        model: PreTrainedModel | None = None,
        tokenizer: PreTrainedTokenizerBase | None = None,
    ) -> None:
        super().__init__(config)
        self.use_loaded(model, tokenizer)

    def build(self, placement: Placement, formatter: Formatter) -> None:
        config = self.config
        self.policy = load_policy(self.source, placement, config.adapter)
        if config.hardware.activation_checkpointing:
            self.policy.checkpoint_activations()
        self.sampler = Sampler(self.policy, formatter, config.sampling, config.hardware.max_rows)
        self.val_loss = MeanMetric(sync_on_compute=False).to(placement.device)

    def parameter_groups(self) -> list[dict[str, Any]]:
        return [self.group(self.policy, self.config.learning_rate(self.policy.width))]

    def micro_batches(self, batch: Sequence[Tokens]) -> list[list[int]]:
        return self.policy.micro_batches(batch)

    def losses(self, rows: Sequence[Tokens]) -> Tensor:
        return -self.policy(rows).logprobs

    def size(self, batch: Sequence[Tokens]) -> tuple[int, int]:
        return sum(row.targets for row in batch), sum(len(row.ids) for row in batch)

    def validation_step(self, batch: Sequence[Tokens], batch_idx: int) -> None:
        self.val_loss.update(
            -self.ranks.map_tensors(lambda own: self.policy(own).logprobs, batch).to(self.placement.device)
        )

    def on_validation_epoch_end(self) -> None:
        self.samples = self._sample(self.data.split.val[: self.config.sft.samples])
        perplexity = torch.exp(self.val_loss.compute())
        self.validation_metrics = self.report({"val/loss": self.val_loss, "val/perplexity": perplexity})

    def write_model(self, folder: Path, merged: bool | None) -> None:
        export_policy(self.policy, self.formatter, folder, merged)

    def _sample(self, rows: Sequence[Tokens]) -> list[dict[str, Any]]:
        starts = (row.spans[-1][0] for row in rows)
        prompts = [
            list(row.ids[: start if start > 1 else min(OPENING_TOKENS, len(row.ids) - 1)])
            for row, start in zip(rows, starts, strict=True)
        ]
        if prompts and (room := prompt_room(self.policy.context, self.config.sampling.max_new_tokens)):
            prompts = [prompt[-room:] for prompt in prompts]
        seeds = [derive_seed(self.config.seed, "validation", row) for row in range(len(prompts))]
        return [
            {
                "prompt": self.formatter.decode(completion.prompt),
                "completion": completion.text,
                "finish": completion.finish,
            }
            for completion in self.sampler.sample_on(self.ranks, prompts, seeds)
        ]
