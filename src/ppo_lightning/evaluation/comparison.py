"""Sampling a run's model and its starting model on the same prompts with the same noise."""

import gc
from collections.abc import Sequence
from dataclasses import dataclass
from math import isnan, nan
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from ppo_lightning.config.commands import EvaluateConfig
from ppo_lightning.config.rewards import NoReward
from ppo_lightning.data.examples import Prompt
from ppo_lightning.data.formatter import Formatter
from ppo_lightning.envs.environment import environment_for
from ppo_lightning.evaluation.statistics import Estimate, compare, diversity, estimate, wins
from ppo_lightning.generation.sampler import builtin_sampler
from ppo_lightning.models.loading import Placement
from ppo_lightning.models.policy import Policy, load_policy
from ppo_lightning.pretrained import Source
from ppo_lightning.rewards.terms import RewardTerms
from ppo_lightning.rl.advantages import completion_sums
from ppo_lightning.rollout.credit import score_episodes
from ppo_lightning.rollout.episode import Episode
from ppo_lightning.rollout.player import Player, Start, starts_of
from ppo_lightning.rollout.preparing import prepare_episodes
from ppo_lightning.rollout.samples import as_sample, interaction_measures
from ppo_lightning.seeding import derive_seed


@dataclass
class Side:
    """One model's episodes, and what was measured of each, by name. A term that passed on a row has NaN."""

    episodes: list[Episode]
    measures: dict[str, list[float]]


@dataclass
class Comparison:
    prompts: list[Prompt]
    """One for each completion: a prompt's samples are next to each other."""
    samples: int
    start: Side
    run: Side
    kl: list[float]

    def metrics(self) -> dict[str, dict[str, Estimate]]:
        start, run = (
            {name: self._by_prompt(x) for name, x in side.measures.items()} for side in (self.start, self.run)
        )
        metrics = {}
        if "reward" in run:
            metrics["reward/mean"] = compare(np.mean, start["reward"], run["reward"])
            metrics["reward/median"] = compare(np.median, start["reward"], run["reward"])
            metrics["win_rate"] = {"run": estimate(np.mean, wins(start["reward"], run["reward"]))}
        metrics["kl"] = {"run": estimate(np.mean, self._by_prompt(self.kl))}
        judged = (name for name in run if not (np.isnan(start.get(name, nan)).all() or np.isnan(run[name]).all()))
        return metrics | {name: compare(np.nanmean, start[name], run[name]) for name in judged if name != "reward"}

    def side_by_side(self) -> list[dict[str, Any]]:
        def entry(side: Side, row: int) -> dict[str, Any]:
            rewards = {name: values[row] for name, values in side.measures.items() if name.startswith("reward")}
            sample = as_sample(self.prompts[row].record, side.episodes[row])
            return {k: x for k, x in sample.items() if k != "finish"} | {
                k: x for k, x in rewards.items() if not isnan(x)
            }

        rows = []
        for row, kl in enumerate(self.kl):
            start, run = entry(self.start, row), entry(self.run, row)
            del start["prompt"]
            rows.append({"prompt": run.pop("prompt"), "start": start, "run": run, "kl": kl})
        return rows

    def _by_prompt(self, values: list[float]) -> np.ndarray:
        return np.reshape(values, (-1, self.samples))


@torch.no_grad()
def compare_models(
    start: Source,
    run: Source,
    prompts: Sequence[Prompt],
    formatter: Formatter,
    config: EvaluateConfig,
    placement: Placement,
    progress: tuple[int, int],
) -> Comparison:
    """Only one of the two models is in memory at a time. The reward judges both at `progress`: a step of so many."""
    environment = environment_for(config.env, config.reward_errors)
    has_reward = config.reward is not None or (environment and environment.factory)
    reward = RewardTerms.build(config.reward or NoReward(), placement) if has_reward else None
    if reward:
        reward.on_error, (reward.run.step, reward.run.steps) = config.reward_errors, progress
        prepare_episodes(reward, environment, [[prompt.record for prompt in prompts]], formatter)
    if environment:
        environment.load_models(config.model, placement)
    rows = [prompt for prompt in prompts for _ in range(config.samples)]
    starts = starts_of(rows, [derive_seed(config.seed, "evaluate", row) for row in range(len(rows))], config.samples)
    temperature = config.sampling.temperature or 1.0

    def side_of(policy: Policy) -> Side:
        sampler = builtin_sampler(policy, formatter, config.sampling)
        return _side(Player(sampler, environment, policy.context), starts, sampler.engine.requests_at_once, reward)

    policy = load_policy(run, placement)
    run_side = side_of(policy)
    run_logprobs = _logprobs(policy, run_side.episodes, temperature)
    del policy
    gc.collect()  # Patched layers refer to themselves.
    policy = load_policy(start, placement)
    start_side = side_of(policy)
    if reward:
        reward.require_a_score()
    kl = run_logprobs - _logprobs(policy, run_side.episodes, temperature)
    return Comparison(rows, config.samples, start_side, run_side, kl.tolist())


def _side(player: Player, starts: list[Start], size: int, reward: RewardTerms | None) -> Side:
    side = Side([], {})
    for first in tqdm(range(0, len(starts), size), "Sampling", unit=" batches", delay=2, leave=False):
        side.episodes += (episodes := player.play(batch := starts[first : first + size]))
        if reward:
            scores = score_episodes(reward, player, batch, episodes)
            for name, values in {"reward": scores.total, **scores.terms}.items():
                # A term that a dict has only for some rows is NaN for the others.
                side.measures.setdefault(name, [nan] * len(starts))[first : first + size] = values.tolist()
    side.measures["length"] = [done.sequence.targets for done in side.episodes]
    side.measures["cut_share"] = [float(done.finish == "length") for done in side.episodes]
    side.measures["diversity"] = diversity([done.sequence.target_ids for done in side.episodes])
    side.measures |= interaction_measures(side.episodes)
    return side


def _logprobs(policy: Policy, episodes: list[Episode], temperature: float) -> torch.Tensor:
    """Return the whole log-probability of each episode's turns."""
    sequences = [episode.sequence for episode in episodes]
    return completion_sums(policy.logprobs(sequences, temperature).cpu(), torch.tensor([x.targets for x in sequences]))
