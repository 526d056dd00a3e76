"""Checking a reward's answers, and what happens to the rows on which it fails."""

import logging
import math
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ppo_lightning.config.rewards import RewardErrorSettings
from ppo_lightning.data.layouts import Record
from ppo_lightning.errors import UserError
from ppo_lightning.rewards.function import Misfit, Raised
from ppo_lightning.rewards.term import RewardTerm

log = logging.getLogger(__name__)

LONGEST_PAUSE = 30
MOST_FAILED_BATCHES = 5
OTHER_CURES = "To go on past such rows, set reward_errors.retries or reward_errors.score."


class Outcome(NamedTuple):
    score: float
    """NaN for a row that the reward chose not to judge."""
    failure: str = ""


def score_or_fail(
    term: RewardTerm[Any], name: str, settings: RewardErrorSettings, records: Sequence[Record]
) -> list[Outcome]:
    results = _attempt(term, name, records)
    for attempt in range(settings.retries):
        if failed := [row for row, result in enumerate(results) if isinstance(result, UserError)]:
            time.sleep(min(2**attempt / 4, LONGEST_PAUSE))
            for row, result in zip(failed, _attempt(term, name, [records[row] for row in failed]), strict=True):
                results[row] = result
    batch_error = next((result for result in results if isinstance(result, Raised)), None)
    outcomes = []
    for record, result in zip(records, results, strict=True):
        if isinstance(result, Raised) or (isinstance(result, UserError) and settings.score is not None):
            # A whole batch may have failed for one row, so find out whether it was this one.
            (result,) = _attempt(term, name, [record]) if results.count(result) > 1 else [result]
        if not isinstance(result, UserError):
            outcomes.append(Outcome(result))
            continue
        problem = str(record.row.error(str(result)) if isinstance(result, Raised) else result)
        if settings.score is None:
            raise UserError(f"{problem}\n{OTHER_CURES}") from result
        outcomes.append(Outcome(settings.score, problem))
    if batch_error and settings == RewardErrorSettings():
        raise UserError(f"In the batch from {records[0].row.where}, but on no row alone: {batch_error}\n{OTHER_CURES}")
    return outcomes


def _attempt(term: RewardTerm[Any], name: str, records: Sequence[Record]) -> list[float | UserError]:
    try:
        return [_number(value, name, record) for value, record in zip(term(records), records, strict=True)]
    except Misfit:
        raise
    except UserError as error:
        return [error] * len(records)


def _number(value: Any, name: str, record: Record) -> float | UserError:
    if value is None:
        return math.nan
    try:
        number = math.nan if isinstance(value, str) else float(value)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        number = math.nan
    if abs(number) <= torch.finfo(torch.float32).max:
        return number
    return record.row.error(f"the reward {name} returned {value!r}. Return a finite number, or None to pass on a row.")


class FailureLog:
    """Shows the first failure that `reward_errors.score` covers, and does not let it cover a reward that is broken."""

    def __init__(self) -> None:
        self._has_shown, self._wholly_failed = False, 0

    def count(self, terms: list[list[Outcome]]) -> int:
        failures = [outcome.failure for outcomes in terms for outcome in outcomes if outcome.failure]
        if failures and not self._has_shown:
            log.warning("Warning: %s\nSuch rows get reward_errors.score, and count as reward/failed.", failures[0])
            self._has_shown = True
        is_whole = any(all(outcome.failure for outcome in outcomes) for outcomes in terms)
        self._wholly_failed = self._wholly_failed + 1 if is_whole else 0
        if self._wholly_failed >= MOST_FAILED_BATCHES:
            raise UserError(f"A reward has failed on every row of {self._wholly_failed} batches. {failures[-1]}")
        return len(failures)
