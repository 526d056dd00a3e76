"""What PPO measures. docs/metrics.md explains each name."""

from typing import Any

import torch
from torch import Tensor
from torchmetrics import MeanMetric, Metric
from torchmetrics.functional import explained_variance

from ppo_lightning.data.buffer import Experience
from ppo_lightning.rollout.collector import Rollout


class Means:
    """Named means over everything added since they were last reported."""

    def __init__(self) -> None:
        self.metrics: dict[str, Metric] = {}

    def add(self, values: dict[str, Tensor]) -> None:
        for name, value in values.items():
            if name not in self.metrics:
                self.metrics[name] = MeanMetric(nan_strategy="disable").to(value.device)
            self.metrics[name].update(value.detach().float())


def completion_metrics(rollout: Rollout) -> dict[str, Tensor]:
    """Return what training and validation both average, with one value a completion or a token."""
    return {
        "reward/mean": rollout.rewards.total,
        **rollout.rewards.terms,
        "policy/kl": rollout.kl,
        "policy/entropy": torch.tensor([entropy for done in rollout.completions for entropy in done.entropies]),
        "completion/length": rollout.lengths,
        "completion/cut_share": rollout.is_cut,
    }


def validation_metrics(rollout: Rollout) -> dict[str, Tensor]:
    """Return the same under `val/`, where `reward/mean` is `val/reward` and `policy/kl` is `val/kl`."""
    named = {name.removesuffix("/mean"): value for name, value in completion_metrics(rollout).items()}
    return {f"val/{name.split('/', 1)[-1]}": value for name, value in named.items()}


def rollout_metrics(rollout: Rollout, experience: Experience, seconds: float) -> dict[str, Any]:
    """Return a training step's totals, given how long it took."""
    completion_tokens = len(rollout.logprobs)
    has_spread = completion_tokens > 1
    return {
        "reward/std": rollout.rewards.total.std(correction=0),
        "critic/value": experience.values.mean(),
        "critic/explained_variance": explained_variance(experience.values, experience.returns) if has_spread else 0,
        "tokens/prompt": sum(len(prompt.ids) for prompt in rollout.prompts),
        "tokens/completion": completion_tokens,
        "tokens/per_s": completion_tokens / seconds,
    }
