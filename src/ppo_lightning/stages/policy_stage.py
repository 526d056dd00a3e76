"""What the stages that train a language model share: `Trainer.predict` generates with it."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch

from ppo_lightning.config.engines import BuiltinSettings
from ppo_lightning.config.groups import SamplingSettings
from ppo_lightning.config.stages import Config
from ppo_lightning.data.reader import DataReader
from ppo_lightning.data.rows import Row
from ppo_lightning.data.sources.readers import rows_of
from ppo_lightning.data.split import read_items
from ppo_lightning.engines.sampler import open_sampler
from ppo_lightning.envs.agents.agent import Agent
from ppo_lightning.envs.environment import Environment
from ppo_lightning.errors import UserError
from ppo_lightning.models.policy import Policy
from ppo_lightning.rollout.player import Player, starts_of
from ppo_lightning.rollout.samples import as_sample
from ppo_lightning.seeding import derive_seed
from ppo_lightning.stages.storing import StoringStage

log = logging.getLogger(__name__)


class PolicyStage(StoringStage[Config]):
    policy: Policy
    _predictor: tuple[DataReader, Player] | None = None

    @property
    def learner(self) -> Policy:
        return self.policy

    @cached_property
    def environment(self) -> Environment | Agent | None:
        return None

    def adapt_reader(self, reader: DataReader) -> DataReader:
        """Return the reader that suits the objects which were passed in Python, and which the config cannot know of."""
        return reader

    def predict_step(self, batch: Sequence[Any], batch_idx: int, dataloader_idx: int = 0) -> list[dict[str, Any]]:
        """Return a sample for each prompt. A batch has strings, dicts or lists of messages, as a DataModule takes."""
        if isinstance(batch, Mapping):
            raise UserError("The DataLoader has turned its rows into columns. Give it collate_fn=list.")
        rows = list(batch) if all(isinstance(row, Row) for row in batch) else rows_of(batch, "data.train")
        if self._predictor is None:
            self._predictor = self._open_predictor(rows)
        reader, player = self._predictor
        if rows:
            reader.given["data.train"] = rows
        prompts = read_items(reader, "data.train")
        counts = reader.row_counts[-1]
        if rows and counts.dropped.total():
            raise UserError(f"{counts}\nEvery row needs a prompt, or the samples would not line up with the rows.")
        if len(prompts) != counts.read:
            log.warning("%s", counts)
        seeds = [
            derive_seed(self.config.seed, "predict", self.global_rank, batch_idx, row) for row in range(len(prompts))
        ]
        starts = starts_of(prompts, seeds, group_size=1)
        size = player.sampler.engine.requests_at_once
        episodes = [
            episode for first in range(0, len(starts), size) for episode in player.play(starts[first : first + size])
        ]
        return [as_sample(prompt.record, episode) for prompt, episode in zip(prompts, episodes, strict=True)]

    def on_predict_start(self) -> None:
        self._predictor = None

    def on_predict_end(self) -> None:
        if self._predictor:
            self._predictor[1].sampler.engine.close()

    def _open_predictor(self, rows: list[Row]) -> tuple[DataReader, Player]:
        """The first rows decide the format of the prompts, unless the model was trained with its chat template."""
        config = self.config
        sampling = getattr(config, "sampling", SamplingSettings())
        data = config.data
        if data.sources and not rows:
            raise UserError("predict reads one set of prompts. Pass them in a DataLoader, in place of data.sources.")
        if data.chat_template == "auto" and self.text_format and self.text_format.chat:
            data = replace(data, chat_template=True)
        source = self.spec.reader(config, self.source).model  # With room for any soft prompt.
        reader = DataReader.for_prompts(data, source, sampling.max_new_tokens, getattr(config, "env", None))
        reader = replace(self.adapt_reader(reader), given={"data.train": rows} if rows else {})
        with torch.inference_mode(False):
            if self.environment:
                self.environment.load_models(config.model, self.placement)
            sampler = open_sampler(
                self.policy, reader.formatter, sampling, getattr(config, "engine", BuiltinSettings())
            )
        return reader, Player(sampler, self.environment, self.policy.context)
