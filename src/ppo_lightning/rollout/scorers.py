"""Token scorers, each of which adds named columns to a rollout. The advantages and the loss read them by name."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain

import torch
from torch import Tensor

from ppo_lightning.config.stage_ppo import PPOConfig
from ppo_lightning.hardware.ranks import Ranks
from ppo_lightning.kernels.fast_paths import Status
from ppo_lightning.models.actor_critic import ActorCritic
from ppo_lightning.models.reference import Reference
from ppo_lightning.rl.advantages import completion_sums
from ppo_lightning.rollout.experience import trainer_columns
from ppo_lightning.rollout.rollout import Columns, Rollout
from ppo_lightning.rollout.transcripts import Transcriber, transcribe
from ppo_lightning.teachers.served import ServedTeacher
from ppo_lightning.teachers.teacher import Teacher, is_read
from ppo_lightning.text.sequences import Tokens


def takes_from_sampler(config: PPOConfig, is_float32: bool) -> Status:
    """Return True if advantages are estimated from the sampler's log-probabilities and values, or else the reason."""
    if not config.is_on_policy:
        return "they come from a server or from earlier weights"
    if is_float32:
        return not config.has_env or "their rounding would follow the timing of the environment"
    return config.updates_per_step == 1 or "below float32, they are too coarse for the ratios of several updates"


def scores_in_update(config: PPOConfig, is_float32: bool) -> Status:
    """Return True if a step's old log-probabilities are those that its update computes, or else the reason."""
    if config.updates_per_step > 1:
        return "a step has several updates"
    if takes_from_sampler(config, is_float32) is True:
        return not is_float32 or "the sampler's are exact"
    has_shared_critic = config.has_critic and config.critic.kind == "shared"
    return not (config.has_kl_in_reward or has_shared_critic) or "the advantages need the policy's pass"


@dataclass(frozen=True)
class TokenScoring:
    """Runs the scorers that a run needs, with as few forward passes as give exact results."""

    config: PPOConfig
    models: ActorCritic
    reference: Reference
    teacher: Teacher | None
    transcribers: Sequence[Transcriber]
    ranks: Ranks

    @torch.no_grad()
    def __call__(self, rollout: Rollout, without_logprobs: bool = False) -> Rollout:
        """Return the rollout with its transcripts, and with the columns of every scorer.

        `without_logprobs` leaves the policy's own log-probabilities to an update, if `scores_in_update` allows it.
        """
        if self.transcribers:
            played = list(zip(rollout.prompts, rollout.episodes, strict=True))
            rollout = replace(rollout, transcripts=self.ranks.map(partial(transcribe, self.transcribers), played))
        scorers = [
            self._sampler,
            self._critic if without_logprobs else self._policy_and_critic,
            self._reference,
            self._teacher,
        ]
        return replace(rollout, columns={name: column for score in scorers for name, column in score(rollout).items()})

    def logprobs(self, episodes: list[list[Tokens]]) -> Tensor:
        """Return the log-probabilities of the targets under the policy as it is now, [tokens]."""
        return self._over(episodes, partial(self.models.policy.logprobs, temperature=self._temperature))

    def teacher_kl(self, rollout: Rollout) -> Tensor:
        """Return the KL to the teacher, [episodes]. A training step measures it in its updates, which saves a pass."""
        assert self.teacher is not None
        kl = self._over(rollout.sequences, partial(self.teacher.kl, self.models.policy, temperature=self._temperature))
        return completion_sums(kl, rollout.lengths)

    def _sampler(self, rollout: Rollout) -> Columns:
        return {"sampler_logprobs": rollout.joined(lambda episode: episode.logprobs)}

    def _policy_and_critic(self, rollout: Rollout) -> Columns:
        sampled = self._sampler(rollout)["sampler_logprobs"]
        cap = self.config.importance_cap(self._is_float32)
        if self._is_float32 and takes_from_sampler(self.config, is_float32=True) is True:
            return {**trainer_columns(sampled, sampled, cap), **self._critic(rollout)}
        score = partial(self.models.logprobs_and_values, temperature=self._temperature)
        logprobs, values = self._over(rollout.sequences, score).T.contiguous()
        return {**trainer_columns(logprobs, sampled, cap), **({"values": values} if self.models.critic else {})}

    def _critic(self, rollout: Rollout) -> Columns:
        critic = self.models.critic
        if critic is None:
            return {}
        if critic.is_shared:  # The engine has applied its head to the hidden states while decoding.
            return {"values": rollout.joined(lambda episode: episode.readouts or ())}
        return {"values": self._over(rollout.sequences, critic.values)}

    def _reference(self, rollout: Rollout) -> Columns:
        score = partial(self.reference.logprobs, temperature=self._temperature)
        return {"reference_logprobs": self._over(rollout.sequences, score)}

    def _teacher(self, rollout: Rollout) -> Columns:
        """A local teacher's logits are too many to keep, so the loss computes them."""
        sequences = [*chain(*rollout.sequences)]
        columns = {"is_taught": is_read(sequences)} if self.teacher else {}
        if isinstance(self.teacher, ServedTeacher):
            columns["teacher_logprobs"] = self.ranks.map_tensors(self.teacher.logprobs, sequences)
        return columns

    @property
    def _is_float32(self) -> bool:
        return self.models.policy.backbone.is_float32

    @property
    def _temperature(self) -> float:
        return self.config.sampling.temperature

    def _over(self, episodes: list[list[Tokens]], score: Callable[[list[Tokens]], Tensor]) -> Tensor:
        """Share out the forward passes among the ranks.

        In bf16 a row's result depends on its batch. Scoring in the first epoch's minibatches makes the first ratio 1.
        """
        size = len(episodes) if self._is_float32 else self.config.minibatch_size
        batches = ([*chain(*episodes[start : start + size])] for start in range(0, len(episodes), size))
        return torch.cat([self.ranks.map_tensors(score, batch) for batch in batches])
