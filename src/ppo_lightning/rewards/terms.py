"""The run's whole reward: building its terms, checking their answers, and adding them up."""

import logging
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ppo_lightning.config.rewards import (
    CombinedReward,
    FunctionReward,
    ModelTerm,
    NoReward,
    RewardErrorSettings,
    RewardSettings,
    TermSettings,
)
from ppo_lightning.data.formatter import Formatter
from ppo_lightning.data.record import Record
from ppo_lightning.errors import UserError
from ppo_lightning.models.loading import Placement
from ppo_lightning.ranks import Ranks
from ppo_lightning.rewards.answers import Outcome, Span
from ppo_lightning.rewards.classifier import Classifier
from ppo_lightning.rewards.failures import FailureLog, score_or_fail
from ppo_lightning.rewards.fluency import Fluency
from ppo_lightning.rewards.function import Function
from ppo_lightning.rewards.http import Http
from ppo_lightning.rewards.judge import Judge
from ppo_lightning.rewards.maths import Math
from ppo_lightning.rewards.numbers import Number
from ppo_lightning.rewards.overlap import Rouge, SimHash
from ppo_lightning.rewards.protocol import Reward
from ppo_lightning.rewards.rules import Digits, Exact, Length, Regex
from ppo_lightning.rewards.term import RewardTerm, RunContext
from ppo_lightning.rewards.zero_shot import ZeroShot
from ppo_lightning.user_code.calling import UserFunction
from ppo_lightning.user_code.loading import instantiated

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
    "math": Math,
    "length": Length,
    "regex": Regex,
    "digits": Digits,
    "judge": Judge,
    "http": Http,
}


class Scores(NamedTuple):
    """All tensors are [completions]."""

    total: Tensor
    """The terms as they were given, weighted and combined."""
    standardised: Tensor
    """The same, after each reward model's recorded mean and deviation. This is what PPO learns from."""
    terms: dict[str, Tensor]
    """By logged name: those of a combination, and the numbers in a dict. NaN is unjudged."""
    failed: int
    """How many scores are `reward_errors.score`."""
    unjudged: int
    """How many completions got None from every term, and so count as 0."""
    is_judged: Tensor
    """False for those completions."""
    spans: list[list[Span]]
    """The parts of each standardised score that belong to some of its completion's characters."""

    def replaced(self, rows: Sequence[int], others: "Scores") -> "Scores":
        """Return these scores with `others` in the place of `rows`. Failures and unjudged rows count for both."""

        def merged(own: Tensor | None, new: Tensor | None) -> Tensor:
            result = torch.full_like(self.total, math.nan) if own is None else own.clone()
            result[list(rows)] = math.nan if new is None else new
            return result

        spans = dict(enumerate(self.spans)) | dict(zip(rows, others.spans, strict=True))
        return Scores(
            merged(self.total, others.total),
            merged(self.standardised, others.standardised),
            {name: merged(self.terms.get(name), others.terms.get(name)) for name in self.terms | others.terms},
            self.failed + others.failed,
            self.unjudged + others.unjudged,
            merged(self.is_judged, others.is_judged),
            [*spans.values()],
        )

    def as_written(self, row: int) -> tuple[float | None, dict[str, float]]:
        """Return a completion's total, or None if it is unjudged, and its terms by their own names, for a file.

        Each has the fewest digits that tell its float32, so that a reward of 0.1 is written as 0.1.
        """
        terms = {name.removeprefix("reward/").removeprefix("terms/"): x[row] for name, x in self.terms.items()}
        total = _shortest(self.total[row]) if self.is_judged[row] else None
        return total, {name: _shortest(x) for name, x in terms.items() if not x.isnan()}


def _shortest(score: Tensor) -> float:
    return float(str(score.numpy()))


@dataclass
class WeightedTerm:
    name: str
    reward: RewardTerm[Any]
    weight: float = 1.0
    has_summed: bool = False

    @classmethod
    def build(
        cls, settings: TermSettings, placement: Placement, name: str | None, loads_models: bool
    ) -> "WeightedTerm":
        try:
            if isinstance(settings, FunctionReward):
                function = Function.load(settings)
                return cls(name or function.name, function, settings.weight)
            kind = TERMS[settings.kind] if loads_models or not isinstance(settings, ModelTerm) else RewardTerm
            return cls(name or settings.kind, kind(settings, placement), settings.weight)
        except UserError as error:
            if name is None:
                raise
            raise UserError(_with_own_keys(str(error), name)) from error


@dataclass
class RewardTerms:
    terms: list[WeightedTerm]
    combination: CombinedReward | None = None
    ranks: Ranks = field(default_factory=Ranks)
    on_error: RewardErrorSettings = field(default_factory=RewardErrorSettings)
    failures: FailureLog = field(default_factory=FailureLog)
    run: RunContext = field(default_factory=RunContext)
    _has_warned: bool = False

    def __post_init__(self) -> None:
        for term in self.terms:
            term.reward.run = self.run

    @classmethod
    def build(cls, settings: RewardSettings, placement: Placement, loads_models: bool = True) -> "RewardTerms":
        """Without its models, a reward can check prompts, but not score them."""
        if isinstance(settings, NoReward):
            return cls([])
        if not isinstance(settings, CombinedReward):
            return cls([WeightedTerm.build(settings, placement, None, loads_models)])
        return cls(
            [WeightedTerm.build(x, placement, name, loads_models) for name, x in settings.terms.items()], settings
        )

    @classmethod
    def of(cls, reward: Reward) -> "RewardTerms":
        if not callable(reward):
            raise UserError(f"reward= got a {type(reward).__name__}. Pass one function, which may add up several.")
        function = Function(UserFunction(instantiated(reward)))
        return cls([WeightedTerm(function.name, function)])

    def prepare(self, sources: Iterable[Sequence[Record]], formatter: Formatter | None) -> None:
        """Before the model loads, refuse prompts that could not be scored, and say what each term will be given."""
        if formatter:
            self.run.formatted_prompt = lambda row: formatter.with_variables(row.variables).prompt_text(row.prompt)
        notes = []
        for prompts in filter(None, sources):
            for term in self.terms:
                own = [f"The reward {term.name} {note}" for note in term.reward.prepare(prompts)]
                notes += [_with_own_keys(note, term.name) if self.combination else note for note in own]
        for note in dict.fromkeys(notes):
            log.info("%s", note)

    def score(
        self, prompts: Sequence[Record], completions: Sequence[str], of_env: list[Outcome] | None = None
    ) -> Scores:
        """What an environment has given each episode, `of_env`, is added to the terms' result."""
        records = [record._replace(completion=text) for record, text in zip(prompts, completions, strict=True)]
        outcomes = [
            self.ranks.map(partial(score_or_fail, term.reward, term.name, self.on_error), records)
            for term in self.terms
        ]
        scores = [torch.tensor([outcome.score for outcome in own]) for own in outcomes]
        scored = list(zip(self.terms, scores, strict=True))
        env = torch.tensor([outcome.score for outcome in of_env]) if of_env else torch.full((len(records),), math.nan)
        unjudged = torch.stack([*scores, env]).isnan().all(0)
        if unjudged.any() and not self._has_warned:
            where = records[int(unjudged.int().argmax())].row.where
            log.warning("%s: every reward gave None. In training and evaluation such rows get 0.", where)
            self._has_warned = True
        self._note_sums(outcomes)
        is_empty = torch.tensor([not record.written.strip() for record in records])
        standardised = [(scores - term.reward.mean) / term.reward.std for term, scores in scored]
        return Scores(
            self._combine(scores, is_empty) + env.nan_to_num(),
            self._combine(standardised, is_empty) + env.nan_to_num(),
            self._logged_terms(outcomes) | ({"reward/env": env} if self.terms and not env.isnan().all() else {}),
            self.failures.count([*outcomes, *filter(None, [of_env])]),
            int(unjudged.sum()),
            ~unjudged,
            [
                [] if is_empty[row] else self._weighted_spans([own[row] for own in outcomes])
                for row in range(len(records))
            ],
        )

    def require_a_score(self) -> None:
        """Refuse a run in which nothing was scored, and name a term that never had a part in it."""
        self.failures.require_a_score()
        for number, term in enumerate(self.terms):
            if self.failures.scoring_terms and number not in self.failures.scoring_terms:
                log.warning("Warning: the reward %s has not scored a single row, and has had no effect.", term.name)

    def _note_sums(self, outcomes: list[list[Outcome]]) -> None:
        for term, own in zip(self.terms, outcomes, strict=True):
            if not term.has_summed and (summed := next((x.parts for x in own if x.is_sum), None)):
                log.info("The reward %s gives a dict without `score`, so it is %s.", term.name, " + ".join(summed))
                term.has_summed = True

    def _weighted_spans(self, outcomes: list[Outcome]) -> list[Span]:
        is_mean = self.combination and self.combination.kind == "mean"
        divisor = (is_mean and sum(abs(term.weight) for term in self.terms)) or 1
        scored = zip(self.terms, outcomes, strict=True)
        return [span._replace(score=span.score * term.weight / divisor) for term, own in scored for span in own.spans]

    def _logged_terms(self, outcomes: list[list[Outcome]]) -> dict[str, Tensor]:
        logged = {}
        for term, own in zip(self.terms, outcomes, strict=True):
            prefix = f"reward/terms/{term.name}" if self.combination else "reward/terms"
            if self.combination:
                logged[prefix] = torch.tensor([outcome.score for outcome in own])
            for part in dict.fromkeys(part for outcome in own for part in outcome.parts):
                logged[f"{prefix}/{part}"] = torch.tensor([outcome.parts.get(part, math.nan) for outcome in own])
        return logged

    def _combine(self, scores: list[Tensor], is_empty: Tensor) -> Tensor:
        if not scores:
            return torch.zeros(len(is_empty))
        weights = torch.tensor([term.weight for term in self.terms])
        total, how = (weights[:, None] * torch.stack(scores)).nansum(0), self.combination
        if how is None:
            return total
        if how.kind == "mean" and weights.any():
            total /= weights.abs().sum()
        total -= how.baseline
        return total if how.empty_score is None else total.masked_fill(is_empty, how.empty_score)


def _with_own_keys(text: str, name: str) -> str:
    """Return a message with each `reward.KEY` as the term `name` of a combination spells it."""
    return re.sub(r"(?<!\S)reward\.(?!py)(?=[a-z])", lambda _: f"reward.terms.{name}.", text)
