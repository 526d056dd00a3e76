"""Experience, which is a rollout's tokens with their advantages, and the minibatches in which PPO learns from it."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain

import torch
from torch import Tensor

from ppo_lightning.hardware.transfers import upload
from ppo_lightning.rl.importance import importance_weights
from ppo_lightning.rollout.rollout import Columns
from ppo_lightning.text.sequences import Tokens

WEIGHT_COLUMNS = ("weights", "value_weights")


def trainer_columns(logprobs: Tensor, sampler_logprobs: Tensor, importance_cap: float | None) -> Columns:
    """Return the policy's old `logprobs`, and the `importance` weights that correct for its gap to the sampler."""
    if importance_cap is None:
        return {"logprobs": logprobs, "importance": torch.ones_like(logprobs)}
    return {"logprobs": logprobs, "importance": importance_weights(logprobs, sampler_logprobs, importance_cap)}


@dataclass(frozen=True)
class Experience:
    """Episodes, and what was known of their tokens before any update. Only a micro-batch ever goes to the device."""

    episodes: list[list[Tokens]]
    """The sequences of each episode."""
    columns: Columns
    """The columns from the token scorers and from `estimate_advantages`."""

    def __getitem__(self, name: str) -> Tensor:
        return self.columns[name]

    @cached_property
    def sequences(self) -> list[Tokens]:
        return [*chain(*self.episodes)]

    @property
    def lengths(self) -> list[int]:
        """How many tokens the policy wrote in each episode."""
        return [sum(sequence.targets for sequence in episode) for episode in self.episodes]

    @property
    def is_empty(self) -> bool:
        """Whether none of its tokens counts in the loss."""
        return not any(self[name].any() for name in WEIGHT_COLUMNS if name in self.columns)

    def with_missing_logprobs(self, logprobs: Tensor, importance_cap: float | None) -> "Experience":
        """Return the experience with these old log-probabilities, if it has none yet."""
        added = trainer_columns(logprobs, self["sampler_logprobs"], importance_cap)
        return replace(self, columns={**added, **self.columns})

    def select(self, rows: Sequence[int]) -> "Experience":
        """Return the episodes at `rows`."""
        lengths = self.lengths
        places = torch.arange(sum(lengths)).split(lengths)
        tokens = torch.cat([places[row] for row in rows])
        columns = {name: column[tokens] for name, column in self.columns.items()}
        return Experience([self.episodes[row] for row in rows], columns)

    def by_sequence(self) -> "Experience":
        """Return the experience with a row for each sequence, since an episode need not fit into one micro-batch."""
        return Experience([[sequence] for sequence in self.sequences], self.columns)

    def to(self, device: torch.device) -> "Experience":
        stacked = upload(torch.stack([*self.columns.values()]), device)
        return replace(self, columns=dict(zip(self.columns, stacked, strict=True)))

    def normalised(self) -> "Experience":
        """Return the experience with loss weights that add up to 1, unless they are all 0."""
        weights = {name: self[name] / (self[name].sum().item() or 1) for name in WEIGHT_COLUMNS if name in self.columns}
        return replace(self, columns={**self.columns, **weights})

    def numbered(self) -> "Experience":
        """Return the experience with the column `places`, which says where each token of a selection came from."""
        return replace(self, columns={**self.columns, "places": torch.arange(sum(self.lengths)).float()})

    def minibatches(self, size: int, epochs: int, seed: int) -> Iterator["Experience"]:
        """Yield every episode once an epoch.

        The first epoch keeps the rollout's order, which is random already. Its minibatches are therefore the ones in
        which the old log-probabilities were computed, and the first ratio is 1 at any precision.
        """
        rows = list(range(len(self.episodes)))
        shuffler = random.Random(seed)
        for _ in range(epochs):
            for start in range(0, len(rows), size):
                yield self.select(rows[start : start + size])
            shuffler.shuffle(rows)
