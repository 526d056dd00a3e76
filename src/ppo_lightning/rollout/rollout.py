"""A rollout: the episodes of one step, their rewards, and what is known of each of their tokens."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate, chain
from typing import Any

import torch
from torch import Tensor

from ppo_lightning.data.examples import Prompt
from ppo_lightning.rewards.scores import Scores
from ppo_lightning.rl.advantages import completion_sums
from ppo_lightning.rollout.episode import Episode
from ppo_lightning.rollout.samples import as_sample
from ppo_lightning.text.sequences import Tokens

Columns = Mapping[str, Tensor]
"""Named float32 tensors of shape [tokens], with a value for each target of each sequence, end to end."""


@dataclass(frozen=True)
class Rollout:
    """Every rank has the whole rollout, on the host, so whatever is computed from it is the same on all ranks."""

    prompts: Sequence[Prompt]
    episodes: list[Episode]
    scores: Scores
    first_rewards: Tensor
    """The rewards before any group was resampled, [episodes]."""
    columns: Columns = field(default_factory=dict)
    """What the token scorers have added, such as `logprobs`, `reference_logprobs` and `values`."""
    transcripts: Sequence[Sequence[Mapping[str, Tokens]]] = ()
    """Each episode's sequences as a teacher or a critic reads them, once the tokens are scored."""

    @cached_property
    def sequences(self) -> list[list[Tokens]]:
        """The sequences of each episode."""
        sequences = [episode.sequences for episode in self.episodes]
        for own, transcripts in zip(sequences, self.transcripts, strict=False):
            own[:] = (sequence._replace(transcripts=read) for sequence, read in zip(own, transcripts, strict=True))
        return sequences

    @cached_property
    def lengths(self) -> Tensor:
        """How many tokens the policy wrote, [episodes]."""
        return torch.tensor([len(episode.rewards) for episode in self.episodes])

    def by_turn(self, column: Tensor) -> Tensor:
        """Return a column in the order in which its tokens were written. An agent's sequences may take turns."""
        return torch.empty_like(column).index_copy(0, self._places, column)

    def by_sequence(self, values: Tensor) -> Tensor:
        """The inverse of `by_turn`."""
        return values[self._places]

    @cached_property
    def _places(self) -> Tensor:
        places = []
        for start, episode in zip(accumulate(self.lengths.tolist(), initial=0), self.episodes, strict=False):
            places += [start + place for place in episode.places_of([*chain(*episode.turns_by_sequence)])]
        return torch.tensor(places, dtype=torch.long)

    @property
    def turn_lengths(self) -> Tensor:
        """[turns]"""
        return torch.tensor([length for episode in self.episodes for length in episode.turn_lengths]).long()

    @property
    def is_truncated(self) -> Tensor:
        """[episodes]"""
        return torch.tensor([episode.finish == "length" for episode in self.episodes])

    @property
    def is_token_judged(self) -> Tensor:
        """Whether each token's episode has a score, [tokens]."""
        return self.scores.is_judged.repeat_interleave(self.lengths)

    @cached_property
    def kl(self) -> Tensor:
        """The KL from the reference, in nats, [episodes]."""
        return completion_sums(self.columns["logprobs"] - self.columns["reference_logprobs"], self.lengths)

    def joined(self, per_token: Callable[[Episode], Iterable[float]]) -> Tensor:
        """Concatenate the per-token lists of all episodes into a column."""
        return self.by_sequence(torch.tensor([value for episode in self.episodes for value in per_token(episode)]))

    def replaced(self, rows: Sequence[int], others: "Rollout") -> "Rollout":
        """Return a copy with the episodes at `rows` replaced by `others`, which take over their group numbers."""
        prompts = list(self.prompts)
        episodes = list(self.episodes)
        for row, prompt, episode in zip(rows, others.prompts, others.episodes, strict=True):
            prompts[row] = prompt
            episodes[row] = replace(episode, group=episodes[row].group)
        return Rollout(prompts, episodes, self.scores.replaced(rows, others.scores), self.first_rewards)

    def samples(self, **figures: Tensor) -> list[dict[str, Any]]:
        """Return each episode as the logs have it, with any further `figures` of shape [episodes]."""
        figures = {"reward": self.scores.total, "kl": self.kl, "length": self.lengths, **figures}
        values = self.by_turn(self.columns["values"]).split(self.lengths.tolist()) if "values" in self.columns else None
        samples = []
        for row, (prompt, episode) in enumerate(zip(self.prompts, self.episodes, strict=True)):
            sample = as_sample(prompt.record, episode, values[row].tolist() if values else None)
            for name, figure in figures.items():
                number = figure[row].item()
                sample[name] = None if math.isnan(number) else number
            _, terms = self.scores.as_written(row)
            origin = {"row": episode.row, "group": episode.group, "policy_version": episode.policy_version}
            samples.append(sample | {"terms": terms} | origin)
        return samples
