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
from ppo_lightning.data.examples import Prompt
from ppo_lightning.data.formatter import Formatter
from ppo_lightning.evaluation.statistics import Estimate, compare, diversity, estimate, wins
from ppo_lightning.generation.builtin import BuiltinEngine
from ppo_lightning.generation.sampler import Completion, Sampler, builtin_sampler
from ppo_lightning.models.loading import Placement
from ppo_lightning.models.policy import Policy, load_policy
from ppo_lightning.pretrained import Source
from ppo_lightning.rewards.terms import RewardTerms
from ppo_lightning.rl.advantages import completion_sums
from ppo_lightning.seeding import derive_seed
from ppo_lightning.sequences import Tokens


@dataclass
class Side:
    """One model's completions, and what was measured of each, by name. A term that passed on a row has NaN."""

    completions: list[Completion]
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
            return {"completion": side.completions[row].text} | {k: x for k, x in rewards.items() if not isnan(x)}

        return [
            {"prompt": prompt.record.prompt, "start": entry(self.start, row), "run": entry(self.run, row), "kl": kl}
            for row, (prompt, kl) in enumerate(zip(self.prompts, self.kl, strict=True))
        ]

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
    reward = RewardTerms.build(config.reward, placement) if config.reward else None
    if reward:
        reward.on_error, (reward.run.step, reward.run.steps) = config.reward_errors, progress
        reward.prepare([[prompt.record for prompt in prompts]], formatter)
    rows = [prompt for prompt in prompts for _ in range(config.samples)]
    temperature = config.sampling.temperature or 1.0

    policy = load_policy(run, placement)
    run_side = _side(builtin_sampler(policy, formatter, config.sampling), rows, reward, config.seed)
    run_logprobs = _logprobs(policy, run_side.completions, temperature)
    del policy
    gc.collect()  # Patched layers refer to themselves.
    policy = load_policy(start, placement)
    start_side = _side(builtin_sampler(policy, formatter, config.sampling), rows, reward, config.seed)
    if reward:
        reward.failures.require_a_score()
    kl = run_logprobs - _logprobs(policy, run_side.completions, temperature)
    return Comparison(rows, config.samples, start_side, run_side, kl.tolist())


def _side(sampler: Sampler[BuiltinEngine], prompts: list[Prompt], reward: RewardTerms | None, seed: int) -> Side:
    side, size = Side([], {}), sampler.engine.requests_at_once
    for first in tqdm(range(0, len(prompts), size), "Sampling", unit=" batches", delay=2, leave=False):
        batch = prompts[first : first + size]
        seeds = [derive_seed(seed, "evaluate", first + row) for row in range(len(batch))]
        completions = sampler.sample([p.ids for p in batch], seeds, [p.is_unfinished for p in batch])
        side.completions += completions
        if reward:
            records = [p.record._replace(ids=done.tokens) for p, done in zip(batch, completions, strict=True)]
            scores = reward.score(records, [done.text for done in completions])
            for name, values in {"reward": scores.total, **scores.terms}.items():
                # A term that a dict has only for some rows is NaN for the others.
                side.measures.setdefault(name, [nan] * len(prompts))[first : first + size] = values.tolist()
    side.measures["length"] = [len(done.tokens) for done in side.completions]
    side.measures["cut_share"] = [float(done.finish == "length") for done in side.completions]
    side.measures["diversity"] = diversity([done.tokens for done in side.completions])
    return side


def _logprobs(policy: Policy, completions: list[Completion], temperature: float) -> torch.Tensor:
    """Return each completion's whole log-probability."""
    logprobs = policy.logprobs([Tokens.join(done.prompt, done.tokens, done.kept) for done in completions], temperature)
    return completion_sums(logprobs.cpu(), torch.tensor([len(done.tokens) for done in completions]))
