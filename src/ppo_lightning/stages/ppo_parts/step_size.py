"""Steps sized in KL: measuring how far a step has moved the policy, and scaling the step back if that is too far."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from statistics import fmean
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ppo_lightning.rl.kl import k3
from ppo_lightning.rollout.experience import Experience
from ppo_lightning.text.sequences import Tokens

TOLERANCE = 2.0
"""A step stands if its KL is at most this many times the intended KL."""
MOST_GROWTH = 2.0
LEAST_SCALE = 0.1
"""The KL grows with the square of a small step, but far faster with a large one, so a step is scaled back in stages."""
MOST_CORRECTIONS = 8
NUDGE = 3 / 4
MOST_ROUNDING = 0.01
"""No more than this many nats per token are put down to rounding."""
MEASURED_SHARE = 0.1
FEWEST_MEASURED_TOKENS = 384


class MeasuredRows:
    """The episodes of a rollout on which a step's KL is measured. A large rollout needs only some, evenly spaced."""

    def __init__(self, experience: Experience, score: Callable[[list[list[Tokens]]], Tensor], is_float32: bool) -> None:
        lengths = experience.lengths
        size = len(lengths)
        count = max(int(MEASURED_SHARE * size), math.ceil(FEWEST_MEASURED_TOKENS / (fmean(lengths) or 1)))
        count = size if 2 * count > size else count
        self.rows = [number * size // count for number in range(count)]
        self.logprobs = partial(score, [experience.episodes[row] for row in self.rows])
        """Scores the rows with the weights as they are when it is called."""
        tokens = fmean(lengths[row] for row in self.rows)
        self.most_rounding = 0 if is_float32 else MOST_ROUNDING * tokens
        self.rounds_differently = count < size and not is_float32
        """Whether these rows alone round differently than they do in the whole rollout."""

    def kl(self, new: Tensor, old: Tensor) -> float:
        return k3(new - old).nan_to_num(math.inf, math.inf).sum().item() / len(self.rows)


class Start(NamedTuple):
    """The policy before a step."""

    weights: list[Tensor]
    logprobs: Tensor | None
    """Those of the measured rows, unless the experience's own will do."""


@dataclass
class StepSize:
    """Steers the policy's learning rate so that a step's KL, in nats per completion, is at most about `intended`."""

    intended: float | None
    share: float = 1.0
    """The share of the scheduled learning rate that the next step takes. It never exceeds 1."""

    def begin(self, group: dict[str, Any], measured: MeasuredRows) -> Start | None:
        """Set the rate of the optimizer's `group`, and note where the step starts if it will be limited."""
        if self.intended is None:
            return None
        group["lr"] *= self.share
        weights = [weight.detach().clone() for weight in group["params"]]
        return Start(weights, measured.logprobs() if measured.rounds_differently else None)

    def limit(
        self, group: dict[str, Any], start: Start | None, measured: MeasuredRows, experience: Experience
    ) -> dict[str, float]:
        """Scale back the updates that `group` has taken since `start`, if need be. Return the step's metrics."""
        intended = self.intended
        if intended is None or start is None:
            return {}
        before = experience.select(measured.rows)["logprobs"] if start.logprobs is None else start.logprobs

        def settle() -> float:
            """Return the step's KL. In 16 bits, measuring it may shorten the step."""
            now = measured.logprobs()
            kl = measured.kl(now, before)
            if not intended < kl <= intended + measured.most_rounding:
                return kl
            # In 16 bits, rounding alone looks like a step, and would drive the rate to 0. So keep three quarters of the
            # step, and compare them with the last quarter. A true KL is 9 times the quarter's, but rounding at most 3.
            self._scale(group, start.weights, NUDGE)
            nudged = measured.logprobs()
            return max(measured.kl(nudged, before) - 3 * measured.kl(nudged, now), 0) * 9 / (9 - 3)

        kl = settle()
        for _ in range(MOST_CORRECTIONS):
            if kl <= TOLERANCE * intended:
                break
            self._scale(group, start.weights, max(LEAST_SCALE, math.sqrt(intended / kl)))
            kl = settle()
        growth = min(max(math.sqrt(intended / kl), LEAST_SCALE), MOST_GROWTH) if kl else MOST_GROWTH
        self.share = min(self.share * growth, 1.0)
        return {"policy/kl_per_step": kl}

    @torch.no_grad()
    def _scale(self, group: dict[str, Any], start: list[Tensor], scale: float) -> None:
        """Make the step from `start` shorter, as if its learning rate had been lower."""
        for weight, before in zip(group["params"], start, strict=True):
            weight.lerp_(before, 1 - scale)
        group["lr"] *= scale
        self.share *= scale
