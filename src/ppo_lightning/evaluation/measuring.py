"""Sampling a model and its baseline on the same prompts with the same random numbers, and scoring what they write."""

import gc
import logging
from contextlib import closing
from math import nan

import numpy as np
import torch
from tqdm import tqdm

from ppo_lightning.config.commands import EvaluateConfig
from ppo_lightning.config.rewards import NoReward
from ppo_lightning.engines.sampler import open_sampler, sampler_without_weights
from ppo_lightning.envs.building import environment_for
from ppo_lightning.evaluation.comparison import Comparison, ModelResults
from ppo_lightning.evaluation.models import EvaluatedModel
from ppo_lightning.evaluation.statistics import diversity
from ppo_lightning.evaluation.teacher import TeacherKL
from ppo_lightning.hardware.placement import Placement
from ppo_lightning.models.policy import Policy, load_policy
from ppo_lightning.rewards.by_source import build_run_reward
from ppo_lightning.rewards.term import RunContext
from ppo_lightning.rewards.true_reward import TrueReward
from ppo_lightning.rl.advantages import completion_sums
from ppo_lightning.rollout.credit import score_episodes, true_rewards
from ppo_lightning.rollout.episode import Episode
from ppo_lightning.rollout.play import EpisodeStart
from ppo_lightning.rollout.player import Player, starts_of
from ppo_lightning.rollout.preparing import has_reward, prepare_episodes
from ppo_lightning.rollout.samples import interaction_measures
from ppo_lightning.seeding import derive_seed

log = logging.getLogger(__name__)


class Evaluator:
    def __init__(self, config: EvaluateConfig, placement: Placement, context: RunContext) -> None:
        """The rewards judge both models as if at the training step in `context`."""
        self.config = config
        self.placement = placement
        self.environment = environment_for(config.env, config.reward_errors)
        rewards = config.reward or NoReward(), config.data.own_rewards, config.data
        self.reward = build_run_reward(*rewards, placement, config.reward_errors, context)
        self.has_reward = has_reward(self.reward, self.environment)
        self.true_reward = config.validation.reward and TrueReward(config.validation.reward, placement, self.reward)
        self.teacher_kl: TeacherKL | None = None

    @torch.no_grad()
    def compare(self, model: EvaluatedModel, baseline: EvaluatedModel | None, start: EvaluatedModel) -> Comparison:
        """Only one of the two models is in memory at a time. `start` is the model from which training began."""
        self._prepare(model)
        if self.config.teacher.url and not self.config.sampling.is_plain:
            log.info("There is no KL to the teacher, since a server scores only at temperature 1 and over all tokens.")
        elif self.config.teacher.is_set:
            has_tools = bool(self.environment and self.environment.has_tools)
            self.teacher_kl = TeacherKL(self.config, start, self.placement, has_tools)
        has_kl = baseline is not None and baseline.reads_like(model)
        run, policy = self._measure(model, needs_weights=has_kl or bool(self.teacher_kl))
        comparison = Comparison(model.prompts, self.config.samples, run)
        if baseline:
            logprobs = self._logprobs(policy, run.episodes) if policy and has_kl else None
            del policy
            gc.collect()  # Patched layers hold reference cycles, which would keep the weights in memory.
            self.teacher_kl = self.teacher_kl if has_kl else None
            comparison.start, policy = self._measure(baseline, needs_weights=has_kl)
            if policy and logprobs is not None:
                comparison.kl = logprobs - self._logprobs(policy, run.episodes)
            else:
                log.info("There is no KL, since the baseline has another tokenizer or format of prompts.")
        if self.has_reward:
            self.reward.require_a_score()
        if self.true_reward:
            self.true_reward.require_a_score()
        return comparison

    def _prepare(self, model: EvaluatedModel) -> None:
        records = [prompt.record for prompt in model.prompts]
        if self.has_reward:
            prepare_episodes(self.reward, self.environment, [records], model.formatter, not self.config.data.sources)
        if self.true_reward:
            self.true_reward.prepare(records, model.formatter)
        if self.environment:
            self.environment.load_models(self.config.model, self.placement)

    def _measure(self, model: EvaluatedModel, needs_weights: bool) -> tuple[ModelResults, Policy | None]:
        """Return a model's results and its policy. The policy is None if only a server had to load the model."""
        settings = model.formatter, self.config.sampling, self.config.engine
        ranks = self.placement.parallel.ranks
        sampler = None if needs_weights else sampler_without_weights(model.source, ranks, *settings)
        policy = None
        if sampler is None:
            policy = load_policy(model.source, self.placement)
            sampler = open_sampler(policy, *settings)
        with closing(sampler.engine):
            sampler.require_room([prompt.ids for prompt in model.prompts], bool(self.environment))
            context = policy.context if policy else model.source.sampling_context()
            results = self._play(Player(sampler, self.environment, context), model)
        if self.teacher_kl and policy:
            prompts = [prompt for prompt in model.prompts for _ in range(self.config.samples)]
            kl = self.teacher_kl(policy, prompts, results.episodes)
            results.measures["teacher_kl"] = kl.view(-1, self.config.samples).double().numpy()
        return results, policy

    def _play(self, player: Player, model: EvaluatedModel) -> ModelResults:
        config = self.config
        size = player.sampler.engine.requests_at_once
        rows = [prompt for prompt in model.prompts for _ in range(config.samples)]
        starts = starts_of(rows, [derive_seed(config.seed, "evaluate", n) for n in range(len(rows))], config.samples)
        episodes: list[Episode] = []
        measures: dict[str, list[float]] = {}
        for first in tqdm(range(0, len(starts), size), "Sampling", unit=" batches", delay=2, leave=False):
            batch = starts[first : first + size]
            played = player.play(batch)
            episodes += played
            for name, values in self._scores(player, batch, played).items():
                # A term that a reward returns only for some rows is NaN for the others.
                measures.setdefault(name, [nan] * len(starts))[first : first + size] = values.tolist()
        if np.isnan(measures.get("reward", [])).any():
            measures["unjudged_share"] = np.isnan(measures["reward"]).astype(float).tolist()
        measures["length"] = [len(episode.target_ids) for episode in episodes]
        measures["cut_share"] = [float(episode.finish == "length") for episode in episodes]
        measures["diversity"] = diversity([episode.target_ids for episode in episodes])
        measures |= interaction_measures(episodes)
        return ModelResults(episodes, {name: np.reshape(flat, (-1, config.samples)) for name, flat in measures.items()})

    def _scores(self, player: Player, starts: list[EpisodeStart], episodes: list[Episode]) -> dict[str, torch.Tensor]:
        prompts = [start.prompt for start in starts]
        named = {}
        if self.has_reward:
            scores = score_episodes(self.reward, player.sampler, prompts, episodes)
            named = {"reward": scores.total, **scores.terms}
        if self.true_reward:
            named["true_reward"] = true_rewards(self.true_reward, prompts, episodes)
        return named

    def _logprobs(self, policy: Policy, episodes: list[Episode]) -> np.ndarray:
        """Return the total log-probability of the policy's turns in each episode, [prompts, samples]."""
        sequences = [sequence for episode in episodes for sequence in episode.sequences]
        logprobs = policy.logprobs(sequences, self.config.sampling.temperature or 1.0).cpu()
        sums = completion_sums(logprobs, torch.tensor([len(episode.target_ids) for episode in episodes]))
        return sums.view(-1, self.config.samples).double().numpy()
