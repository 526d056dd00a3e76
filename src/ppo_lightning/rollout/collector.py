"""From prompts to a rollout: completions, their rewards, and how the policy and the reference score them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ppo_lightning.data.examples import Prompt
from ppo_lightning.generation.sampler import Completion, Sampler
from ppo_lightning.ranks import Ranks
from ppo_lightning.rewards.terms import RewardTerms, Scores
from ppo_lightning.rl.advantages import completion_sums
from ppo_lightning.sequences import Tokens
from ppo_lightning.stopwatch import Stopwatch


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
    def is_truncated(self) -> Tensor:
        """[completions]"""
        return torch.tensor([completion.finish == "length" for completion in self.completions])

    @property
    def kl(self) -> Tensor:
        """Nats from the reference, [completions]."""
        return completion_sums(self.logprobs - self.reference_logprobs, self.lengths)

    def samples(self) -> list[dict[str, Any]]:
        rows = zip(self.prompts, self.completions, self.rewards.total.tolist(), self.kl.tolist(), strict=True)
        return [
            {"prompt": prompt.record.prompt, "completion": done.text, "reward": reward, "kl": kl, "finish": done.finish}
            for prompt, done, reward, kl in rows
        ]


@dataclass
class Collector:
    """Every rank gets the whole rollout, so whatever is computed from it is the same on all of them."""

    sampler: Sampler
    reward: RewardTerms
    minibatch_size: int
    ranks: Ranks

    @torch.no_grad()
    def collect(self, prompts: Sequence[Prompt], seeds: Sequence[int], stopwatch: Stopwatch) -> Rollout:
        policy = self.sampler.policy
        with stopwatch("sample"):
            completions = self.sampler.sample_on(self.ranks, [prompt.ids for prompt in prompts], seeds)
        with stopwatch("reward"), torch.autocast(policy.device.type, enabled=False):
            records = [p.record._replace(ids=done.tokens) for p, done in zip(prompts, completions, strict=True)]
            rewards = self.reward.score(records, [done.text for done in completions])
        with stopwatch("score"):
            sequences = [Tokens.join(done.prompt, done.tokens) for done in completions]
            sampled = torch.tensor([logprob for done in completions for logprob in done.logprobs], device=policy.device)
            if policy.is_float32:
                logprobs, values = sampled, self._values(completions, sequences).to(policy.device)
            else:
                logprobs, values = self._score(sequences, reference=False)
            reference_logprobs, _ = self._score(sequences, reference=True)
        return Rollout(prompts, completions, sequences, rewards, sampled, logprobs, reference_logprobs, values)

    def _values(self, completions: list[Completion], sequences: list[Tokens]) -> Tensor:
        if (policy := self.sampler.policy).critic is not None:
            return self.ranks.map_tensors(policy.separate_values, sequences)
        return torch.tensor([value for done in completions for value in done.values])

    def _score(self, sequences: list[Tokens], reference: bool) -> Tensor:
        """Return log-probabilities and values. Below float32, rounding follows the batch, so use the first epoch's."""
        policy, temperature = self.sampler.policy, self.sampler.settings.temperature

        def score(own: list[Tokens]) -> Tensor:
            return torch.stack(policy(own, temperature, reference=reference)[:2], dim=1)

        size = len(sequences) if policy.is_float32 else self.minibatch_size
        batches = (sequences[start : start + size] for start in range(0, len(sequences), size))
        return torch.cat([self.ranks.map_tensors(score, batch) for batch in batches]).T.contiguous().to(policy.device)
