"""Building what a PPO step works with, from a frozen config."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from ppo_lightning.config.engines import VllmSettings
from ppo_lightning.config.envs import NoEnvironment
from ppo_lightning.config.groups import new_tokens_within
from ppo_lightning.config.ppo import SeparateCritic
from ppo_lightning.config.stage_ppo import PPOConfig
from ppo_lightning.data.encoded import Records
from ppo_lightning.engines.sampler import open_sampler
from ppo_lightning.envs.agents.agent import Agent
from ppo_lightning.envs.environment import Environment
from ppo_lightning.errors import UserError
from ppo_lightning.hardware.blocks import allow_checkpointing
from ppo_lightning.hardware.placement import Placement
from ppo_lightning.hardware.stopwatch import Stopwatch
from ppo_lightning.kernels.fast_paths import Status
from ppo_lightning.models.actor_critic import ActorCritic
from ppo_lightning.models.critic import Critic, load_critic, shared_critic
from ppo_lightning.models.policy import Policy
from ppo_lightning.models.scorer import state_width
from ppo_lightning.pretrained.source import Source, locate
from ppo_lightning.rewards.building import GivenReward
from ppo_lightning.rewards.by_source import build_run_reward
from ppo_lightning.rewards.terms import RewardTerms
from ppo_lightning.rewards.true_reward import TrueReward
from ppo_lightning.rollout.player import Player
from ppo_lightning.rollout.preparing import has_reward, prepare_episodes
from ppo_lightning.rollout.scorers import takes_from_sampler
from ppo_lightning.rollout.source import Ahead, RolloutSource
from ppo_lightning.rollout.transcripts import Transcriber
from ppo_lightning.stages.datamodule import DataModule
from ppo_lightning.stages.updater import ParameterGroup
from ppo_lightning.teachers.finding import TeacherSource
from ppo_lightning.text.formatter import TextFormat


class Task(NamedTuple):
    """What answers the policy and judges it."""

    reward: RewardTerms
    true_reward: TrueReward | None
    environment: Environment | Agent | None
    overlap: Status
    """True if some of the next rollout can be made during an update, and otherwise the reason why not."""

    @property
    def has_reward(self) -> bool:
        """If not, a teacher is the only signal."""
        return has_reward(self.reward, self.environment)


def build_task(
    config: PPOConfig,
    given_reward: GivenReward,
    own_rewards: Mapping[str, GivenReward],
    given_true_reward: GivenReward | None,
    environment: Environment | Agent | None,
    placement: Placement,
) -> Task:
    """Load the rewards and any simulated user."""
    reward = build_run_reward(given_reward, own_rewards, config.data, placement, config.reward_errors)
    true_reward = None if given_true_reward is None else TrueReward(given_true_reward, placement, reward)
    if environment:
        environment.load_models(config.model, placement)
    overlap = _overlap(config, placement.parallel.has_sharded_models)
    if overlap is True:
        reward.ranks = placement.parallel.ranks.second_channel()
    return Task(reward, true_reward, environment, overlap)


def check_prompts(config: PPOConfig, task: Task, data: DataModule) -> None:
    """Refuse prompts that could not be played or scored."""
    train, val = data.split.train, data.split.val
    sources = (
        [Records(train), Records(val)]
        if any(each.val for each in config.data.by_source.values())
        else [Records(train, val)]
    )
    prepare_episodes(task.reward, task.environment, sources, data.formatter, needs_reward=not config.teacher.is_set)
    if not task.has_reward and (idle := config.settings_that_need_a_reward()):
        raise UserError(
            f"The teacher is this run's only signal, so {idle[0]} does nothing. Remove it, or add a reward."
        )
    if task.true_reward:
        task.true_reward.prepare(Records(val), data.formatter)


def build_transcribers(
    config: PPOConfig, policy: Source, teacher: TeacherSource | None, data: DataModule
) -> list[Transcriber]:
    """Return the transcribers of a teacher and of a critic with a context. Refuse rows that these could not read."""
    transcribers = []
    if teacher:
        transcribers.append(Transcriber.for_teacher(data.formatter, teacher))
    if isinstance(config.critic, SeparateCritic) and config.critic.context:
        source = critic_source(config, policy) or policy
        transcribers.append(Transcriber.for_critic(data.formatter, config.critic.context, source.sampling_context()))
    new_tokens = 1 if config.has_env else new_tokens_within(policy.sampling_context(), config.sampling.max_new_tokens)
    for transcriber in transcribers:
        transcriber.check(data.split.train, new_tokens)
        transcriber.check(data.split.val, new_tokens)
    return transcribers


def build_critic(
    config: PPOConfig, policy: Policy, placement: Placement, text_format: TextFormat | None
) -> Critic | None:
    if not config.has_critic:
        return None
    source = critic_source(config, policy.source)
    if source is None:
        return shared_critic(policy, placement)
    if not isinstance(config.env, NoEnvironment):
        longest = config.env.max_tokens or policy.context
    elif text_format and text_format.max_length:
        longest = text_format.max_length + new_tokens_within(policy.context, config.sampling.max_new_tokens)
    else:
        longest = None
    critic = load_critic(source, policy.source, config.adapter, placement, longest)
    assert critic.model is not None
    allow_checkpointing(critic.model, placement.budget)
    return critic


def critic_source(config: PPOConfig, policy: Source) -> Source | None:
    """Return the model that a separate critic starts from."""
    if not isinstance(config.critic, SeparateCritic):
        return None
    return locate(config.critic.name, "critic.name", policy.trusted) if config.critic.name else policy


def build_rollouts(
    config: PPOConfig,
    task: Task,
    models: ActorCritic,
    data: DataModule,
    stopwatch: Stopwatch,
    ahead: Ahead,
    scratch: Path | None,
) -> RolloutSource:
    """Open the engine. `scratch` is a folder that every node sees, for the weights that a server loads."""
    policy, critic = models
    # If the sampler's values are used, it applies the value head too, which saves the critic's forward pass.
    uses_sampler = takes_from_sampler(config, policy.backbone.is_float32) is True
    readout = critic.head if critic and critic.is_shared and uses_sampler else None
    engine = config.engine
    if isinstance(engine, VllmSettings) and scratch and not engine.weights_dir:
        engine = replace(engine, weights_dir=str(scratch))
    sampler = open_sampler(policy, data.formatter, config.sampling, engine, readout, trains=True)
    longest = [*data.split.train.longest(), *data.split.val.longest()]
    sampler.require_room([prompt.ids for prompt in longest], config.has_env)

    player = Player(sampler, task.environment, policy.context, partial(stopwatch, "env_wait", waits_for_device=False))
    ranks = policy.backbone.placement.parallel.ranks if config.samples_here else task.reward.ranks
    return RolloutSource(config, data, player, task.reward, ranks, stopwatch, task.overlap is True, ahead)


def parameter_groups(config: PPOConfig, models: ActorCritic) -> list[ParameterGroup]:
    policy, critic = models
    groups = [ParameterGroup(policy, config.learning_rate(policy.width, is_new_adapter=not policy.source.adapter))]
    if critic is None:
        return groups
    if not isinstance(config.critic, SeparateCritic):
        return [*groups, ParameterGroup(critic.head, config.critic.lr)]
    assert critic.model is not None
    usual = config.default_rate("none" if config.trains_every_weight else "lora", state_width(critic.model))
    rate = usual if config.critic.lr is None else config.critic.lr
    return [*groups, ParameterGroup(critic.head, config.critic.head_lr), ParameterGroup(critic.model, rate)]


def _overlap(config: PPOConfig, has_sharded_rewards: bool) -> Status:
    if not config.ppo.staleness:
        return "ppo.staleness=0"
    if has_sharded_rewards:
        return "a sharded reward or simulated user needs all ranks; raise hardware.shard_rewards_from"
    if config.samples_here and config.ppo.resample_rounds:
        return "resampling needs the weights that an update changes; use engine=vllm"
    return True
