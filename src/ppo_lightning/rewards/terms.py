"""The run's whole reward: building its terms, checking their answers, and adding them up."""

import logging
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ppo_lightning.config.rewards import (
    CombinedReward,
    FunctionReward,
    RewardErrorSettings,
    RewardSettings,
    TermSettings,
)
from ppo_lightning.data.layouts import Record
from ppo_lightning.errors import UserError
from ppo_lightning.models.loading import Placement
from ppo_lightning.ranks import Ranks
from ppo_lightning.rewards.classifier import Classifier
from ppo_lightning.rewards.failures import FailureLog, score_or_fail
from ppo_lightning.rewards.fluency import Fluency
from ppo_lightning.rewards.function import Function, load_function
from ppo_lightning.rewards.judge import Judge
from ppo_lightning.rewards.numbers import Number
from ppo_lightning.rewards.overlap import Rouge, SimHash
from ppo_lightning.rewards.protocol import Reward
from ppo_lightning.rewards.rules import Digits, Exact, Length, Regex
from ppo_lightning.rewards.term import RewardTerm
from ppo_lightning.rewards.zero_shot import ZeroShot

log = logging.getLogger(__name__)

TERMS: dict[str, type[RewardTerm[Any]]] = {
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
    """Under the names by which they are logged. A reward that is not a combination has none. NaN is unjudged."""
    failed: int
    """How many scores are `reward_errors.score`."""
    unjudged: int
    """How many completions got None from every term, and so count as 0."""


@dataclass
class WeightedTerm:
    name: str
    reward: RewardTerm[Any]
    weight: float = 1.0

    @classmethod
    def build(cls, settings: TermSettings, placement: Placement, name: str | None = None) -> "WeightedTerm":
        try:
            if isinstance(settings, FunctionReward):
                function = Function(load_function(str(settings.function)))
                return cls(name or function.name, function, settings.weight)
            return cls(name or settings.kind, TERMS[settings.kind](settings, placement), settings.weight)
        except UserError as error:
            if name is None:
                raise
            own_keys = re.sub(r"(?<!\S)reward\.(?!py)(?=[a-z])", lambda _: f"reward.terms.{name}.", str(error))
            raise UserError(own_keys) from error


@dataclass
class RewardTerms:
    terms: list[WeightedTerm]
    combination: CombinedReward | None = None
    ranks: Ranks = field(default_factory=Ranks)
    on_error: RewardErrorSettings = field(default_factory=RewardErrorSettings)
    failures: FailureLog = field(default_factory=FailureLog)
    _has_warned: bool = False

    @classmethod
    def build(cls, settings: RewardSettings, placement: Placement) -> "RewardTerms":
        if isinstance(settings, CombinedReward):
            return cls([WeightedTerm.build(term, placement, name) for name, term in settings.terms.items()], settings)
        return cls([WeightedTerm.build(settings, placement)])

    @classmethod
    def of(cls, reward: Reward) -> "RewardTerms":
        if not callable(reward):
            raise UserError(f"reward= got a {type(reward).__name__}. Pass one function, which may add up several.")
        function = Function(reward)
        return cls([WeightedTerm(function.name, function)])

    def tell_progress(self, step: int, steps: int) -> None:
        for term in self.terms:
            if isinstance(term.reward, Function):
                term.reward.state = SimpleNamespace(global_step=step, max_steps=steps)

    def check(self, prompts: Iterable[Record]) -> None:
        for record in prompts:
            for term in self.terms:
                term.reward.check(record)

    def score(self, prompts: Sequence[Record], completions: Sequence[str]) -> Scores:
        records = [record._replace(completion=text) for record, text in zip(prompts, completions, strict=True)]
        outcomes = [
            self.ranks.map(partial(score_or_fail, term.reward, term.name, self.on_error), records)
            for term in self.terms
        ]
        scores = [torch.tensor([outcome.score for outcome in own]) for own in outcomes]
        scored = list(zip(self.terms, scores, strict=True))
        unjudged = torch.stack(scores).isnan().all(0)
        if unjudged.any() and not self._has_warned:
            where = records[int(unjudged.int().argmax())].row.where
            log.warning("%s: every reward gave None. Such rows get 0, and count as reward/unjudged.", where)
            self._has_warned = True
        is_empty = torch.tensor([not text.strip() for text in completions])
        return Scores(
            self._combine(scores, is_empty),
            self._combine([(scores - term.reward.mean) / term.reward.std for term, scores in scored], is_empty),
            {f"reward/terms/{term.name}": scores for term, scores in scored if self.combination},
            self.failures.count(outcomes),
            int(unjudged.sum()),
        )

    def _combine(self, scores: list[Tensor], is_empty: Tensor) -> Tensor:
        weights = torch.tensor([term.weight for term in self.terms])
        total, how = (weights[:, None] * torch.stack(scores)).nansum(0), self.combination
        if how is None:
            return total
        if how.kind == "mean" and weights.any():
            total /= weights.abs().sum()
        total -= how.baseline
        return total if how.empty_score is None else total.masked_fill(is_empty, how.empty_score)
