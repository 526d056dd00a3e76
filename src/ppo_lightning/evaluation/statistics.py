"""Estimates with bootstrap intervals."""

import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

RESAMPLES = 2000


class Estimate(NamedTuple):
    """A value and its 95% interval."""

    value: float
    low: float
    high: float


def estimate(statistic: Callable[..., Any], *arrays: np.ndarray) -> Estimate:
    """Return `statistic(*arrays)` with a percentile interval. Each array is [prompts, samples].

    Whole prompts are resampled, the same ones in every array, since the completions of one prompt are alike.
    """
    generator, prompts = np.random.default_rng(0), len(arrays[0])
    draws = (generator.integers(prompts, size=prompts) for _ in range(RESAMPLES))
    with warnings.catch_warnings(action="ignore"):  # A draw may hold only rows that were not judged.
        low, high = np.nanpercentile([statistic(*(array[rows] for array in arrays)) for rows in draws], [2.5, 97.5])
    return Estimate(float(statistic(*arrays)), float(low), float(high))


def compare(statistic: Callable[..., Any], start: np.ndarray | None, run: np.ndarray) -> dict[str, Estimate]:
    if start is None:
        return {"run": estimate(statistic, run)}
    change = estimate(lambda start, run: statistic(run) - statistic(start), start, run)
    return {"start": estimate(statistic, start), "run": estimate(statistic, run), "change": change}


def wins(start: np.ndarray, run: np.ndarray) -> np.ndarray:
    """Return 1 where `run` is higher, 0 where it is lower, and a half for a tie."""
    return (np.sign(run - start) + 1) / 2


def diversity(completions: Sequence[Sequence[int]]) -> list[float]:
    """Return for each completion the mean of 1 / (how often each of its token pairs occurs in all of them).

    It is 1 if nothing is ever repeated, and near 0 if every completion is the same. A lone token is its own pair.
    """
    pairs: list[list[tuple[int, ...]]] = [list(pairwise(tokens)) or [tuple(tokens)] for tokens in completions]
    counts = Counter(pair for own in pairs for pair in own)
    return [sum(1 / counts[pair] for pair in own) / len(own) for own in pairs]
