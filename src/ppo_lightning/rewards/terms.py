"""Calling rewards: giving each the arguments it asks for, checking its answer, and adding the terms up."""

import inspect
import math
from collections.abc import Iterable, Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ppo_lightning.config.rewards import FunctionReward, RewardSettings, SumReward, TermSettings
from ppo_lightning.data.conversations import message
from ppo_lightning.data.layouts import Record
from ppo_lightning.data.rows import MISSING, lookup
from ppo_lightning.errors import UserError
from ppo_lightning.models.loading import Placement
from ppo_lightning.rewards.classifier import ClassifierReward
from ppo_lightning.rewards.function import describe, load_function
from ppo_lightning.rewards.protocol import Reward


class Scores(NamedTuple):
    """All tensors are [completions]."""

    total: Tensor
    """The weighted sum of the terms as they were given."""
    standardised: Tensor
    """The same, after each reward model's recorded mean and deviation. This is what PPO learns from."""
    terms: dict[str, Tensor]

    def named_terms(self) -> dict[str, Tensor]:
        """Return the terms under the names by which they are logged. A lone term would only repeat the total."""
        return {f"reward/terms/{name}": scores for name, scores in self.terms.items() if len(self.terms) > 1}


@dataclass
class Term:
    name: str
    reward: Reward
    weight: float = 1.0
    mean: float = 0.0
    std: float = 1.0

    @classmethod
    def build(cls, name: str, settings: TermSettings, placement: Placement) -> "Term":
        if isinstance(settings, FunctionReward):
            return cls(name, load_function(str(settings.function)), settings.weight)
        reward = ClassifierReward(settings, placement)
        return cls(name, reward, settings.weight, reward.mean, reward.std)

    def score(self, batch: dict[str, list[Any]], records: Sequence[Record]) -> Tensor:
        arguments = deepcopy(self._arguments(batch))
        try:
            answer = self.reward(**arguments)
        except UserError:
            raise
        except Exception as error:
            raise UserError(f"The reward {self.name} raised {describe(error)} Mend it, and run again.") from error
        is_scalar = isinstance(answer, str | dict) or getattr(answer, "ndim", None) == 0
        is_list = isinstance(answer, Iterable) and not is_scalar
        values = list(answer) if is_list else []
        if len(values) != len(records):
            gave = f"{len(values)} scores" if is_list else f"a {type(answer).__name__}"
            raise UserError(
                f"The reward {self.name} returned {gave} for {len(records)} completions. Return a list with one each."
            )
        return torch.tensor([self._number(value, record) for value, record in zip(values, records, strict=True)])

    def _arguments(self, batch: dict[str, list[Any]]) -> dict[str, list[Any]]:
        parameters = inspect.signature(self.reward).parameters.values()
        arguments = dict(batch) if any(p.kind is p.VAR_KEYWORD for p in parameters) else {}
        for parameter in parameters:
            if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                continue
            if (column := lookup(batch, parameter.name)) is not MISSING:
                arguments[parameter.name] = column
            elif parameter.default is parameter.empty:
                raise UserError(
                    f"The reward {self.name} takes `{parameter.name}`, which is not among {', '.join(batch)}. "
                    "Rename the argument, or add that column to the data."
                )
        return arguments

    def _number(self, value: Any, record: Record) -> float:
        try:
            number = math.nan if isinstance(value, str) else float(value)
        except (TypeError, ValueError, RuntimeError, OverflowError):
            number = math.nan
        if not abs(number) <= torch.finfo(torch.float32).max:
            raise record.row.error(f"the reward {self.name} returned {value!r}. Return a finite number for every row.")
        return number


class RewardTerms:
    """The run's whole reward."""

    def __init__(self, terms: list[Term]) -> None:
        self.terms = terms

    @classmethod
    def build(cls, settings: RewardSettings, placement: Placement) -> "RewardTerms":
        if isinstance(settings, SumReward):
            return cls([Term.build(name, term, placement) for name, term in settings.terms.items()])
        name = str(settings.function).rpartition(":")[2] if isinstance(settings, FunctionReward) else settings.kind
        return cls([Term.build(name, settings, placement)])

    def score(self, records: Sequence[Record], completions: Sequence[str]) -> Scores:
        batch = _batch(records, completions)
        scores = {term.name: term.score(batch, records) for term in self.terms}
        total = torch.stack([term.weight * scores[term.name] for term in self.terms]).sum(0)
        standardised = torch.stack([term.weight * (scores[term.name] - term.mean) / term.std for term in self.terms])
        return Scores(total, standardised.sum(0), scores)


def _batch(records: Sequence[Record], completions: Sequence[str]) -> dict[str, list[Any]]:
    names = dict.fromkeys(name for record in records for name in record.row.fields)
    batch: dict[str, list[Any]] = {
        "prompts": [record.prompt for record in records],
        "completions": [
            text if isinstance(record.prompt, str) else [message("assistant", text)]
            for record, text in zip(records, completions, strict=True)
        ],
    }
    # A column that is called like one of our own arguments gets a prefix.
    columns = {name: f"data_{name}" if name in batch else name for name in names}
    return batch | {key: [record.row.fields.get(name) for record in records] for name, key in columns.items()}
