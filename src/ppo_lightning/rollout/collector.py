"""From prompts to a rollout: completions, their rewards, and how the policy and the reference score them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ppo_lightning.data.examples import Prompt
from ppo_lightning.rewards.terms import RewardTerms, Scores
from ppo_lightning.rollout.sampler import Completion, Sampler
from ppo_lightning.rollout.stopwatch import Stopwatch
from ppo_lightning.sequences import Tokens


@dataclass
class Rollout:
    """Tensors are [tokens], over all completions end to end, unless they say otherwise."""

    prompts: Sequence[Prompt]
    completions: list[Completion]
    sequences: list[Tokens]
    rewards: Scores
    sampler_logprobs: Tensor
    logprobs: Tensor
    reference_logprobs: Tensor
    values: Tensor

    @property
    def lengths(self) -> Tensor:
        """[completions]"""
        return torch.tensor([len(completion.tokens) for completion in self.completions], device=self.values.device)

    @property
    def is_cut(self) -> Tensor:
        """[completions]"""
        return torch.tensor([completion.finish == "length" for completion in self.completions])

    @property
    def kl(self) -> Tensor:
        """Nats from the reference, [completions]."""
        log_ratios = (self.logprobs - self.reference_logprobs).split(self.lengths.tolist())
        return torch.stack([log_ratio.sum() for log_ratio in log_ratios])

    def samples(self) -> list[dict[str, Any]]:
        rows = zip(self.prompts, self.completions, self.rewards.total.tolist(), self.kl.tolist(), strict=True)
        return [
            {"prompt": prompt.record.prompt, "completion": done.text, "reward": reward, "kl": kl, "finish": done.finish}
            for prompt, done, reward, kl in rows
        ]


@dataclass
class Collector:
    sampler: Sampler
    reward: RewardTerms
    minibatch_size: int

    @torch.no_grad()
    def collect(self, prompts: Sequence[Prompt], seeds: Sequence[int], stopwatch: Stopwatch) -> Rollout:
        policy = self.sampler.policy
        with stopwatch("sample"):
            completions = self.sampler.sample([prompt.ids for prompt in prompts], seeds)
        with stopwatch("reward"), torch.autocast(policy.device.type, enabled=False):
            rewards = self.reward.score([prompt.record for prompt in prompts], [done.text for done in completions])
        with stopwatch("score"):
            sequences = [Tokens.join(done.prompt, done.tokens) for done in completions]
            sampled = torch.tensor([logprob for done in completions for logprob in done.logprobs], device=policy.device)
            if policy.is_float32:
                logprobs, values = sampled, self._values(completions, sequences)
            else:
                logprobs, values = self._score(sequences, reference=False)
            reference_logprobs, _ = self._score(sequences, reference=True)
        return Rollout(prompts, completions, sequences, rewards, sampled, logprobs, reference_logprobs, values)

    def _values(self, completions: list[Completion], sequences: list[Tokens]) -> Tensor:
        policy = self.sampler.policy
        if policy.critic is not None:
            return policy.separate_values(sequences)
        return torch.tensor([value for done in completions for value in done.values], device=policy.device)

    def _score(self, sequences: list[Tokens], reference: bool) -> tuple[Tensor, Tensor]:
        """Return log-probabilities and values. Below float32, rounding follows the batch, so use the first epoch's."""
        policy, temperature = self.sampler.policy, self.sampler.settings.temperature
        size = len(sequences) if policy.is_float32 else self.minibatch_size
        starts = range(0, len(sequences), size)
        scores = [policy(sequences[start : start + size], temperature, reference=reference) for start in starts]
        return torch.cat([score.logprobs for score in scores]), torch.cat([score.values for score in scores])
