"""The run's whole reward: building its terms, checking their answers, and adding them up."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ppo_lightning.config.rewards import CombinedReward, FunctionReward, RewardSettings, TermSettings
from ppo_lightning.data.layouts import Record
from ppo_lightning.errors import UserError
from ppo_lightning.models.loading import Placement
from ppo_lightning.rewards.classifier import Classifier
from ppo_lightning.rewards.fluency import Fluency
from ppo_lightning.rewards.function import Function, load_function
from ppo_lightning.rewards.judge import Judge
from ppo_lightning.rewards.numbers import Number
from ppo_lightning.rewards.overlap import Rouge, SimHash
from ppo_lightning.rewards.part import Part
from ppo_lightning.rewards.protocol import Reward
from ppo_lightning.rewards.rules import Digits, Exact, Length, Regex
from ppo_lightning.rewards.zero_shot import ZeroShot

PARTS: dict[str, type[Part[Any]]] = {
    "sentiment": Classifier,
    "model": Classifier,
    "zero_shot": ZeroShot,
    "fluency": Fluency,
    "rouge": Rouge,
    "simhash": SimHash,
    "exact": Exact,
    "number": Number,
    "length": Length,
    "regex": Regex,
    "digits": Digits,
    "judge": Judge,
}


class Scores(NamedTuple):
    """All tensors are [completions]."""

    total: Tensor
    """The terms as they were given, weighted and combined."""
    standardised: Tensor
    """The same, after each reward model's recorded mean and deviation. This is what PPO learns from."""
    terms: dict[str, Tensor]
    """Under the names by which they are logged. A reward that is not a combination has none."""


@dataclass
class Term:
    name: str
    part: Part[Any]
    weight: float = 1.0

    @classmethod
    def build(cls, settings: TermSettings, placement: Placement, name: str | None = None) -> "Term":
        try:
            if isinstance(settings, FunctionReward):
                function = Function(load_function(str(settings.function)))
                return cls(name or function.name, function, settings.weight)
            return cls(name or settings.kind, PARTS[settings.kind](settings, placement), settings.weight)
        except UserError as error:
            if name is None:
                raise
            raise UserError(
                re.sub(r"(?<!\S)reward\.(?!py)(?=[a-z])", lambda _: f"reward.terms.{name}.", str(error))
            ) from error

    def score(self, records: Sequence[Record]) -> Tensor:
        return torch.tensor([self._number(*pair) for pair in zip(self.part(records), records, strict=True)])

    def _number(self, value: Any, record: Record) -> float:
        try:
            number = math.nan if isinstance(value, str) else float(value)
        except (TypeError, ValueError, RuntimeError, OverflowError):
            number = math.nan
        if not abs(number) <= torch.finfo(torch.float32).max:
            raise record.row.error(f"the reward {self.name} returned {value!r}. Return a finite number for every row.")
        return number


@dataclass
class RewardTerms:
    terms: list[Term]
    combination: CombinedReward | None = None

    @classmethod
    def build(cls, settings: RewardSettings, placement: Placement) -> "RewardTerms":
        if isinstance(settings, CombinedReward):
            return cls([Term.build(term, placement, name) for name, term in settings.terms.items()], settings)
        return cls([Term.build(settings, placement)])

    @classmethod
    def of(cls, reward: Reward) -> "RewardTerms":
        function = Function(reward)
        return cls([Term(function.name, function)])

    def check(self, prompts: Iterable[Record]) -> None:
        for record in prompts:
            for term in self.terms:
                term.part.check(record)

    def score(self, prompts: Sequence[Record], completions: Sequence[str]) -> Scores:
        records = [record._replace(completion=text) for record, text in zip(prompts, completions, strict=True)]
        scored = [(term, term.score(records)) for term in self.terms]
        is_empty = torch.tensor([not text.strip() for text in completions])
        return Scores(
            self._combine([scores for _, scores in scored], is_empty),
            self._combine([(scores - term.part.mean) / term.part.std for term, scores in scored], is_empty),
            {f"reward/terms/{term.name}": scores for term, scores in scored if self.combination},
        )

    def _combine(self, scores: list[Tensor], is_empty: Tensor) -> Tensor:
        weights = torch.tensor([term.weight for term in self.terms])
        total, how = (weights[:, None] * torch.stack(scores)).sum(0), self.combination
        if how is None:
            return total
        if how.kind == "mean" and weights.any():
            total /= weights.abs().sum()
        total -= how.baseline
        return total if how.empty_score is None else total.masked_fill(is_empty, how.empty_score)
