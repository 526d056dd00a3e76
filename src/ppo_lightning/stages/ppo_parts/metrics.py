"""What PPO measures. docs/metrics.md explains each name."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

import torch
from torch import Tensor
from torchmetrics.functional import explained_variance

from ppo_lightning.config.stage_ppo import PPOConfig
from ppo_lightning.rl.advantages import centred, completion_sums, is_all_alike
from ppo_lightning.rl.importance import effective_share
from ppo_lightning.rollout.advantages import Rewards
from ppo_lightning.rollout.experience import Experience
from ppo_lightning.rollout.rollout import Rollout
from ppo_lightning.rollout.samples import interaction_measures
from ppo_lightning.stages.ppo_parts.loss import measured_logprobs
from ppo_lightning.stages.ppo_parts.source_metrics import source_figures, source_shares

Metrics = dict[str, Any]


class UpdateLog:
    """Averages what a step's updates measure. Each minibatch counts the same."""

    def __init__(self) -> None:
        self.updates = 0
        self._first_log_ratio: float | None = None
        self._teacher_kl: list[Tensor] = []
        self._values: defaultdict[str, list[float]] = defaultdict(list)

    def add_pass(self, measures: Mapping[str, Tensor], minibatch: Experience) -> None:
        """Record the quantities that `ppo_loss` has measured on a minibatch."""
        lengths = minibatch.lengths
        if not any(lengths):
            return
        if self._first_log_ratio is None:
            self._first_log_ratio = (measured_logprobs(measures) - minibatch["sampler_logprobs"]).abs().max().item()
        logged = (name for name in measures if name not in ("loss", "logprobs", "places"))
        self._add({name: measures[name].sum().item() / sum(lengths) for name in logged})
        if "loss/teacher" in measures:
            self._add({"teacher/kl": measures["loss/teacher"].sum().item() / len(lengths)})
            self._teacher_kl.append(measures["loss/teacher"][measures["places"].argsort()])

    def with_teacher_kl(self, experience: Experience) -> Experience:
        """Add each token's KL to any teacher, from the first epoch. It is NaN where `ppo.kl.stop` came first."""
        if not self._teacher_kl:
            return experience
        tokens = sum(experience.lengths)
        column = torch.cat([*self._teacher_kl, torch.full([tokens], math.nan)])[:tokens]
        return replace(experience, columns={**experience.columns, "teacher_kl": column})

    def add_update(self, metrics: Mapping[str, float]) -> None:
        self.updates += 1
        self._add(metrics)

    def metrics(self) -> Metrics:
        means = {name: fmean(values) for name, values in self._values.items()}
        return means | {"optim/updates": self.updates, "policy/first_log_ratio": self._first_log_ratio or 0.0}

    def _add(self, metrics: Mapping[str, float]) -> None:
        for name, value in metrics.items():
            if math.isfinite(value):
                self._values[name].append(value)


def step_metrics(
    rollout: Rollout, rewards: Rewards, experience: Experience, step_s: float, config: PPOConfig, has_reward: bool
) -> Metrics:
    """Return the metrics of a training step's rollout."""
    tokens = int(rollout.lengths.sum())
    figures = _completion_figures(rollout)
    figures |= source_figures(rollout, figures)
    metrics: Metrics = {name: values.float().nanmean() for name, values in figures.items()}
    metrics |= source_shares(rollout, config.group_size)
    if has_reward:
        metrics |= _reward_metrics(rollout, config)
        metrics["reward/shaped"] = rewards.totals.nanmean()
    if config.teacher.is_set:
        metrics["teacher/unread_share"] = 1 - experience["is_taught"].mean()
    metrics["tokens/prompt"] = sum(sequence.spans[0][0] for sequence in experience.sequences if sequence.spans)
    metrics["tokens/completion"] = tokens
    metrics["tokens/per_s"] = tokens / step_s
    if config.has_env:
        metrics["time/env_s"] = fmean(
            episode.interaction.seconds for episode in rollout.episodes if episode.interaction
        )
    if config.has_critic and has_reward:
        metrics |= _critic_metrics(experience)
    return metrics


def step_samples(rollout: Rollout, experience: Experience) -> list[dict[str, Any]]:
    figures = {"advantage": completion_sums(experience["advantages"], rollout.lengths) / rollout.lengths}
    if "teacher_kl" in experience.columns:
        figures["teacher_kl"] = torch.stack([kl.sum() for kl in experience["teacher_kl"].split(experience.lengths)])
    return rollout.samples(**figures)


def validation_figures(rollout: Rollout, extra: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the completions' figures under `val/`, where `reward/mean` is `val/reward` and `policy/kl` is `val/kl`."""
    figures = _completion_figures(rollout)
    named = {"reward": figures.pop("reward/mean"), **figures}
    figures = {f"val/{name.split('/', 1)[-1]}": values for name, values in {**named, **extra}.items()}
    return figures | source_figures(rollout, figures)


def means_over(batches: Sequence[Mapping[str, Tensor]]) -> Metrics:
    """Return the mean of each figure over the batches that have it, without its NaNs."""
    names = dict.fromkeys(name for batch in batches for name in batch)
    return {name: torch.cat([batch[name].float() for batch in batches if name in batch]).nanmean() for name in names}


def _completion_figures(rollout: Rollout) -> dict[str, Tensor]:
    """Return what training and validation both average, with a value for each completion or each token."""
    return {
        "reward/mean": rollout.scores.total,
        **rollout.scores.terms,
        "policy/kl": rollout.kl,
        "policy/entropy": rollout.joined(lambda episode: episode.entropies),
        "completion/length": rollout.lengths,
        "completion/cut_share": rollout.is_truncated,
        "completion/empty_share": torch.tensor([not episode.text.strip() for episode in rollout.episodes]),
        "completion/repetition": torch.tensor([_repetition(episode.target_ids) for episode in rollout.episodes]),
        **{f"env/{name}": torch.tensor(values) for name, values in interaction_measures(rollout.episodes).items()},
    }


def _reward_metrics(rollout: Rollout, config: PPOConfig) -> Metrics:
    def alike_share(rewards: Tensor) -> Tensor:
        return is_all_alike(rewards.view(-1, config.group_size)).float().mean()

    scores = rollout.scores
    judged = scores.total[scores.is_judged]
    metrics = {
        "reward/std": centred(judged).square().mean().sqrt() if len(judged) else math.nan,
        "reward/length_correlation": _correlation(judged, rollout.lengths[scores.is_judged]),
        "reward/failed": scores.failed,
        "reward/unjudged": scores.unjudged,
        "reward/cut": scores.cut,
    }
    if config.group_size > 1:
        metrics["reward/alike_share"] = alike_share(scores.total)
    if config.ppo.resample_rounds:
        metrics["reward/first_draw_mean"] = rollout.first_rewards.nanmean()
        metrics["reward/first_draw_alike_share"] = alike_share(rollout.first_rewards)
    return metrics


def importance_metrics(experience: Experience, cap: float | None) -> Metrics:
    if cap is None:
        return {}
    log_ratio = experience["logprobs"] - experience["sampler_logprobs"]
    return {
        "importance/gap": log_ratio.abs().mean(),
        "importance/capped_share": (log_ratio.exp() > cap).float().mean(),
        "importance/effective_share": effective_share(experience["importance"]),
    }


def _critic_metrics(experience: Experience) -> Metrics:
    is_learned = experience["value_weights"] > 0
    values, returns = ((experience[name] + experience["prefix_values"])[is_learned] for name in ("values", "returns"))
    explained = explained_variance(values, returns) if len(values) > 1 else 0
    return {"critic/value": experience["values"].mean(), "critic/explained_variance": explained}


def _correlation(first: Tensor, second: Tensor) -> float:
    """Return Pearson's correlation, or 0 where either side never varies."""
    varies = len(first.unique()) > 1 and len(second.unique()) > 1
    return torch.corrcoef(torch.stack([first.double(), second.double()]))[0, 1].item() if varies else 0.0


def _repetition(tokens: list[int]) -> float:
    """Return the share of token trigrams that repeat an earlier trigram."""
    trigrams = list(zip(tokens, tokens[1:], tokens[2:], strict=False))
    return 1 - len(set(trigrams)) / len(trigrams) if trigrams else 0.0
