"""How PPO meets Lightning: when its parts are built, and what a checkpoint holds of them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ppo_lightning.checkpoints.checkpoint import Checkpoint, PPOState
from ppo_lightning.checkpoints.rollouts import restored_rollout, stored_rollout
from ppo_lightning.config.base import with_values
from ppo_lightning.config.stage_ppo import PPOConfig
from ppo_lightning.data.reader import DataReader
from ppo_lightning.engines.engine import Engine
from ppo_lightning.engines.sampler import Sampler
from ppo_lightning.envs.agents.agent import Agent
from ppo_lightning.envs.building import environment_for
from ppo_lightning.envs.environment import Environment
from ppo_lightning.errors import UserError
from ppo_lightning.hardware.blocks import allow_checkpointing
from ppo_lightning.kernels.fast_paths import FastPaths
from ppo_lightning.models.actor_critic import ActorCritic
from ppo_lightning.models.critic import Critic
from ppo_lightning.models.memory.plan import Workload
from ppo_lightning.models.reference import Reference, load_with_reference
from ppo_lightning.models.weights import fingerprint_of
from ppo_lightning.rewards.building import GivenReward, models_of
from ppo_lightning.rl.kl import KLController
from ppo_lightning.rl.moments import RunningMoments
from ppo_lightning.rollout.scorers import TokenScoring, scores_in_update, takes_from_sampler
from ppo_lightning.rollout.source import Ahead, RolloutSource
from ppo_lightning.stages.policy_stage import PolicyStage
from ppo_lightning.stages.ppo_parts.description import describe_ppo
from ppo_lightning.stages.ppo_parts.job import PPO_SPEC
from ppo_lightning.stages.ppo_parts.setup import (
    Task,
    build_critic,
    build_rollouts,
    build_task,
    build_transcribers,
    check_prompts,
    critic_source,
    parameter_groups,
)
from ppo_lightning.stages.ppo_parts.step_size import StepSize
from ppo_lightning.stages.updater import ParameterGroup
from ppo_lightning.teachers.finding import TeacherSource, find_teacher
from ppo_lightning.teachers.local import LocalTeacher
from ppo_lightning.teachers.teacher import Teacher


class PPOStage(PolicyStage[PPOConfig]):
    """All of `PPOModule` except the algorithm. A Trainer's hooks call `prepare`, `load_models` and `start` in turn."""

    spec = PPO_SPEC
    task: Task
    reference: Reference
    critic: Critic | None
    rollouts: RolloutSource
    score_tokens: TokenScoring
    teacher_source: TeacherSource | None = None
    teacher: Teacher | None = None

    def __init__(
        self,
        config: PPOConfig,
        reward: GivenReward | Mapping[str, GivenReward] | None = None,
        *,
        model: PreTrainedModel | None = None,
        tokenizer: PreTrainedTokenizerBase | None = None,
        env: Callable[[], Any] | None = None,
        tools: Sequence[Callable[..., Any]] = (),
        agent: Callable[..., Any] | None = None,
        validation_reward: GivenReward | None = None,
        scratch: Path | None = None,
    ) -> None:
        """docs/python.md explains the arguments, and `build_rollouts` explains `scratch`."""
        super().__init__(config, model, tokenizer)
        if agent and config.env.kind != "agent":
            raise UserError("agent= needs the settings of an agent. Give the config env={'kind': 'agent'}.")
        if (env or tools) and config.env.kind == "agent":
            raise UserError(
                "An agent has its own tools and environment. Remove env= and tools=, and give it as agent=."
            )
        if (env or tools) and not config.has_env:
            raise UserError("env= and tools= need the settings of an episode. Give the config env={'max_turns': 8}.")
        if env and config.env.kind == "user":
            raise UserError("env= and a simulated user would both answer the model. Give one of them.")
        by_source = reward if isinstance(reward, Mapping) else {}
        if unknown := by_source.keys() - (config.data.sources or {}).keys():
            raise UserError(f"reward= is a dict of rewards by source, and data.sources has no {min(unknown)}. Add it.")
        # A tuple keeps torch from registering a reward that is an `nn.Module` as a submodule.
        shared = None if isinstance(reward, Mapping) else reward
        self._given = _Given(shared, by_source, validation_reward, env or agent, tools)
        self._scratch = scratch
        self._critic_fingerprint: str | None = None
        self.kl_controller = KLController(config.kl_coef, config.ppo.kl.target, config.ppo.kl.horizon)
        self.step_size = StepSize(config.kl_per_step)
        self.reward_moments = RunningMoments()
        self.sampled_ahead: Ahead = {}

    def workload(self) -> Workload:
        is_shared = self.config.data.by_source.keys() - self._own_rewards.keys()
        rewards = self._given_reward if is_shared else None, *self._own_rewards.values(), self._given.validation_reward
        reward_models = [model for reward in rewards for model in models_of(reward)]
        return replace(super().workload(), reward_models=reward_models)

    @cached_property
    def environment(self) -> Environment | Agent | None:
        return environment_for(self.config.env, self.config.reward_errors, self._given.env, self._given.tools)

    def adapt_reader(self, reader: DataReader) -> DataReader:
        """An environment that was passed in may write the prompts, as one in `env.factory` may."""
        return replace(reader, reads="episode") if self._given.env else reader

    def prepare(self) -> None:
        if not hasattr(self, "task"):
            rewards = self._given_reward, self._own_rewards, self._given.validation_reward
            self.task = build_task(self.config, *rewards, self.environment, self.placement)
        check_prompts(self.config, self.task, self.data)
        if self.config.teacher.is_set:
            has_tools = bool(self.environment and self.environment.has_tools)
            settings = self.config.teacher, self.source, self.formatter, self.config.data
            self.teacher_source = find_teacher(*settings, has_tools)
        self._transcribers = build_transcribers(self.config, self.source, self.teacher_source, self.data)
        if self.teacher_source and not self.teacher_source.is_the_start and self.teacher is None:
            self.teacher = self.teacher_source.load(self.placement)

    def load_models(self) -> None:
        self.policy, self.reference = load_with_reference(self.source, self.placement, self.config.adapter)
        self.critic = build_critic(self.config, self.policy, self.placement, self.text_format)
        if source := critic_source(self.config, self.source):
            self._critic_fingerprint = fingerprint_of(source)
        allow_checkpointing(self.policy.lm, self.placement.budget)
        if self.config.samples_here:
            self.placement.parallel.will_sample_from(self.policy.model)
        self.reward_moments.to(self.placement.compute.device)

    def start(self) -> None:
        """The engine is not opened while loading, since code that is compiled in that context is compiled again."""
        self.task.reward.run.steps = self.trainer.max_steps
        self.task.reward.run.wants_prefixes = self.config.uses_prefix_rewards
        self.rollouts = build_rollouts(
            self.config, self.task, self.actor_critic, self.data, self.stopwatch, self.sampled_ahead, self._scratch
        )
        if self.teacher_source and self.teacher_source.is_the_start:
            self.teacher = LocalTeacher(self.reference, self.teacher_source.tokens)
        self.score_tokens = TokenScoring(
            self.config, self.actor_critic, self.reference, self.teacher, self._transcribers, self.ranks
        )
        self.step_size.intended = self.config.kl_per_step

    @property
    def actor_critic(self) -> ActorCritic:
        return ActorCritic(self.policy, self.critic)

    @property
    def importance_cap(self) -> float | None:
        return self.config.importance_cap(self.policy.backbone.is_float32)

    def update_will_score(self) -> bool:
        """Tell whether this step's update will supply the old log-probabilities, so that they need no pass."""
        if scores_in_update(self.config, self.policy.backbone.is_float32) is not True:
            return False
        # Until the policy moves, the sampler's KL penalty is only rounding, which whitening would make a whole step.
        return not self.config.has_kl_in_reward or self.updater.has_had_gradient()

    @property
    def sampler(self) -> Sampler[Engine]:
        return self.rollouts.player.sampler

    def parameter_groups(self) -> list[ParameterGroup]:
        return parameter_groups(self.config, self.actor_critic)

    def train(self, mode: bool = True) -> Self:
        """Stay in eval mode, since dropout would move the probability ratio without any update."""
        return super().train(False)

    def on_stop_signal(self) -> None:
        self.sampler.engine.stop_retrying()
        if self.teacher_source and self.teacher_source.server:
            self.teacher_source.server.service.is_closed.set()

    def on_fit_end(self) -> None:
        if self.global_step:
            self.task.reward.require_a_score()

    def teardown(self, stage: str) -> None:
        """Close the engine. Lightning calls this after a successful run, and `ppo-train` after a failed one."""
        if hasattr(self, "rollouts"):
            self.sampler.engine.close()

    def fast_paths(self) -> FastPaths:
        paths = self.policy.fast_paths | self.sampler.engine.fast_paths
        paths["sampler_logprobs"] = takes_from_sampler(self.config, self.policy.backbone.is_float32)
        if not (paths["sampler_logprobs"] is True and self.policy.backbone.is_float32):  # Those are exact already.
            paths["update_logprobs"] = scores_in_update(self.config, self.policy.backbone.is_float32)
        if self.config.ppo.staleness:
            paths["overlap"] = self.task.overlap
        if self.critic:
            paths |= {f"critic/{name}": status for name, status in self.critic.fast_paths.items()}
        return paths

    def describe_job(self) -> dict[str, str]:
        return describe_ppo(self.config, self.task, self.teacher_source, self.sampler.settings, self.kl_controller.coef)

    def resolved_config(self) -> PPOConfig:
        return with_values(
            super().resolved_config(), {"ppo.kl.coef": self.config.kl_coef, "ppo.kl.per_step": self.config.kl_per_step}
        )

    def changes_since(self, checkpoint: Checkpoint) -> list[str]:
        assert checkpoint.ppo is not None
        changes = super().changes_since(checkpoint)
        if checkpoint.ppo.critic_fingerprint != self._critic_fingerprint:
            changes.append("the frozen weights of critic.name")
        if checkpoint.ppo.teacher_fingerprint != self._teacher_fingerprint:
            changes.append("the teacher's weights")
        changes += [
            f"the text of {reader}.context"
            for reader, text in self._contexts.items()
            if checkpoint.ppo.contexts.get(reader, text) != text
        ]
        unused = [f"data.sources.{name}.reward" for name in self._given.by_source]  # Objects take their place.
        if self._given.reward is not None:
            unused.append("reward.")
        return [change for change in changes if not change.startswith(tuple(unused))]

    def ppo_state(self) -> PPOState:
        next_rollout = self.sampled_ahead.get(self.global_step + 1)
        return PPOState(
            kl_coef=self.kl_controller.coef,
            has_scored=self.task.reward.failures.has_scored,
            critic_fingerprint=self._critic_fingerprint,
            teacher_fingerprint=self._teacher_fingerprint,
            contexts=self._contexts,
            lr_share=self.step_size.share,
            next_rollout=None if next_rollout is None else stored_rollout(next_rollout),
        )

    def resume(self, checkpoint: Checkpoint) -> None:
        super().resume(checkpoint)
        assert checkpoint.ppo is not None and isinstance(checkpoint.config, PPOConfig)
        self.task.reward.failures.has_scored = checkpoint.ppo.has_scored
        is_steered = self.kl_controller.target and checkpoint.config.kl_coef == self.config.kl_coef
        self.kl_controller.coef = checkpoint.ppo.kl_coef if is_steered else self.config.kl_coef
        self.step_size.share = checkpoint.ppo.lr_share
        self.sampled_ahead.clear()
        # If the data or the settings have changed, the stored rollout is dropped and sampled again.
        is_same_run = checkpoint.data.has_examples_of(self.data.split) and not self.changes_since(checkpoint)
        if checkpoint.ppo.next_rollout and is_same_run:
            self.sampled_ahead[checkpoint.step + 1] = restored_rollout(
                checkpoint.ppo.next_rollout, self.data.split.train
            )

    @property
    def _contexts(self) -> dict[str, str]:
        return {each.reader: each.context.text for each in self._transcribers if each.context}

    @property
    def _teacher_fingerprint(self) -> str | None:
        return self.teacher_source.fingerprint if self.teacher_source else None

    @property
    def _given_reward(self) -> GivenReward:
        return self.config.reward if self._given.reward is None else self._given.reward

    @property
    def _own_rewards(self) -> dict[str, GivenReward]:
        return {**self.config.data.own_rewards, **self._given.by_source}


class _Given(NamedTuple):
    """The objects that were passed in Python, which take the place of settings."""

    reward: GivenReward | None
    by_source: Mapping[str, GivenReward]
    validation_reward: GivenReward | None
    env: Callable[..., Any] | None
    """The factory of an environment, or an agent."""
    tools: Sequence[Callable[..., Any]]
