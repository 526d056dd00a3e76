"""From prompts to a rollout: episodes, and how the policy, the critic and the reference score them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from ppo_lightning.data.examples import Prompt
from ppo_lightning.generation.engine import Engine
from ppo_lightning.generation.sampler import Completion, Sampler
from ppo_lightning.models.actor_critic import ActorCritic
from ppo_lightning.models.reference import Reference
from ppo_lightning.ranks import Ranks
from ppo_lightning.rewards.terms import RewardTerms, Scores
from ppo_lightning.rl.advantages import completion_sums
from ppo_lightning.rollout.episode import Episode
from ppo_lightning.sequences import Tokens
from ppo_lightning.stopwatch import Stopwatch


@dataclass
class Rollout:
    """Tensors are on the host. They are [tokens], over all completions end to end, unless they say otherwise."""

    prompts: Sequence[Prompt]
    episodes: list[Episode]
    scores: Scores
    """The reward as it was given, with its terms."""
    logprobs: Tensor
    reference_logprobs: Tensor
    values: Tensor

    @cached_property
    def sequences(self) -> list[Tokens]:
        return [episode.sequence for episode in self.episodes]

    @cached_property
    def lengths(self) -> Tensor:
        """[episodes]"""
        return torch.tensor([sequence.targets for sequence in self.sequences])

    @property
    def sampler_logprobs(self) -> Tensor:
        return torch.tensor([logprob for episode in self.episodes for logprob in episode.logprobs])

    @property
    def rewards(self) -> Tensor:
        """What PPO learns from, [episodes]."""
        return torch.tensor([sum(episode.rewards) for episode in self.episodes])

    @property
    def is_truncated(self) -> Tensor:
        """[episodes]"""
        return torch.tensor([episode.finish == "length" for episode in self.episodes])

    @cached_property
    def kl(self) -> Tensor:
        """Nats from the reference, [episodes]."""
        return completion_sums(self.logprobs - self.reference_logprobs, self.lengths)

    def samples(self) -> list[dict[str, Any]]:
        rows = zip(self.prompts, self.episodes, self.scores.total.tolist(), self.kl.tolist(), strict=True)
        return [
            {"prompt": prompt.record.prompt, "completion": done.text, "reward": reward, "kl": kl, "finish": done.finish}
            for prompt, done, reward, kl in rows
        ]


@dataclass
class Collector:
    """Every rank gets the whole rollout, so whatever is computed from it is the same on all of them."""

    sampler: Sampler[Engine]
    actor_critic: ActorCritic
    reference: Reference
    reward: RewardTerms
    minibatch_size: int
    ranks: Ranks

    @torch.no_grad()
    def collect(
        self, prompts: Sequence[Prompt], seeds: Sequence[int], group_size: int, stopwatch: Stopwatch
    ) -> Rollout:
        """Return an episode for each prompt. Each `group_size` of them in a row are the same prompt."""
        with stopwatch("sample"):
            ids, unfinished = [prompt.ids for prompt in prompts], [prompt.is_unfinished for prompt in prompts]
            completions = self.sampler.sample_on(self.ranks, ids, seeds, unfinished)
        with stopwatch("reward"), torch.autocast(self.actor_critic.policy.device.type, enabled=False):
            records = [p.record._replace(ids=done.tokens) for p, done in zip(prompts, completions, strict=True)]
            scores = self.reward.score(records, [done.text for done in completions])
        episodes = [
            Episode.of(completions[number], reward, prompts[number].record.row.where, number // group_size)
            for number, reward in enumerate(scores.standardised.tolist())
        ]
        with stopwatch("score"):
            sequences, temperature = [episode.sequence for episode in episodes], self.sampler.settings.temperature
            logprobs, values = self._logprobs_and_values(completions, sequences)
            reference_logprobs = self._score(partial(self.reference.logprobs, temperature=temperature), sequences)
        return Rollout(prompts, episodes, scores, logprobs, reference_logprobs, values)

    def _logprobs_and_values(self, completions: list[Completion], sequences: list[Tokens]) -> tuple[Tensor, Tensor]:
        """Score the rollout under the policy that sampled it, but for what the engine has already computed exactly."""
        if not self.sampler.engine.has_exact_logprobs:
            score = partial(self.actor_critic.logprobs_and_values, temperature=self.sampler.settings.temperature)
            logprobs, values = self._score(score, sequences).T.contiguous()
            return logprobs, values
        logprobs = torch.tensor([logprob for done in completions for logprob in done.logprobs])
        if (critic := self.actor_critic.critic) is None:
            return logprobs, torch.zeros_like(logprobs)
        if completions[0].readouts is None:
            return logprobs, self._score(critic.values, sequences)
        return logprobs, torch.tensor([value for done in completions for value in done.readouts or ()])

    def _score(self, score: Callable[[list[Tokens]], Tensor], sequences: list[Tokens]) -> Tensor:
        # In bf16 a row's result depends on its batch. Score in the first epoch's minibatches, so that the first ratio
        # is exactly 1.
        size = len(sequences) if self.actor_critic.policy.backbone.is_float32 else self.minibatch_size
        batches = (sequences[start : start + size] for start in range(0, len(sequences), size))
        return torch.cat([self.ranks.map_tensors(score, batch) for batch in batches])
