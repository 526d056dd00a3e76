"""What is known of a PPO job without loading its models: its data, its memory, its notes and its preview."""

from collections.abc import Iterator, Mapping, Sequence
from math import ceil
from typing import Any

import torch

from ppo_lightning.config.envs import NoEnvironment
from ppo_lightning.config.ppo import SeparateCritic
from ppo_lightning.config.rewards import SentimentReward, local_models
from ppo_lightning.config.stage_ppo import PPOConfig
from ppo_lightning.data.examples import Prompt
from ppo_lightning.data.reader import DataReader
from ppo_lightning.data.record import Record
from ppo_lightning.data.split import Split
from ppo_lightning.envs.building import environment_for
from ppo_lightning.hardware.placement import stage_placement
from ppo_lightning.models.memory.plan import Workload
from ppo_lightning.rewards.building import build_reward
from ppo_lightning.rollout.preparing import first_prompt, prepare_episodes
from ppo_lightning.rollout.transcripts import Transcriber
from ppo_lightning.stages.datamodule import VALIDATION_BATCH
from ppo_lightning.stages.spec import Goal, StageSpec, demo_note
from ppo_lightning.teachers.finding import find_teacher

FEW_ROWS_PER_RANK = 8
"""A device decodes this many rows about as fast as one."""


def _workload(config: PPOConfig, prompts: Sequence[Prompt]) -> Workload:
    longest = max(len(prompt.ids) for prompt in prompts) + config.sampling.max_new_tokens
    env = config.env
    if not isinstance(env, NoEnvironment):
        # The length of observations is not known yet, so assume that each is as long as a turn.
        longest = env.max_tokens or longest + (2 * env.planned_turns - 1) * config.sampling.max_new_tokens
    validates = any(data.val or data.val_size != 0 for data in config.data.by_source.values())
    rows = max(config.ppo.rollout_size, VALIDATION_BATCH if validates else 0)
    return Workload(
        longest=longest,
        rows_per_update=config.minibatch_size,
        sampled_rows=rows if config.samples_here else 0,
        has_reference=True,
        critic=config.critic if isinstance(config.critic, SeparateCritic) else None,
        teacher=config.teacher if config.teacher.is_set else None,
        copies_trained_weights=config.kl_per_step is not None,
        reward_models=[model for reward in config.rewards for model in local_models(reward)],
    )


def _goal(settings: Mapping[str, Any]) -> Goal:
    """Without a reward or an environment that gives one, the KL to the teacher is all there is to go by."""
    has_teacher = any(settings["teacher"][key] for key in ("name", "url", "context"))
    holders = [settings, *(settings["data"].get("sources") or {}).values()]
    if not has_teacher or any((holder.get("reward") or {}).get("kind", "none") != "none" for holder in holders):
        return Goal("val/reward", 1)
    config = PPOConfig(env=settings["env"])
    environment = environment_for(config.env, config.reward_errors)
    return Goal("val/reward", 1) if environment and environment.may_give_rewards else Goal("val/teacher_kl", -1)


def _notes(config: PPOConfig, split: Split, ranks: int) -> Iterator[str]:
    if isinstance(config.reward, SentimentReward):
        yield from demo_note(config, "reviews.txt", "data.train=FILE reward=function reward.function=FILE.py:NAME")
    share = ceil(config.ppo.rollout_size / ranks)
    if config.samples_here and ranks > 1 and share < FEW_ROWS_PER_RANK:
        yield (
            f"Each of the {ranks} ranks samples at most {share} rows, hardly faster than one rank samples all. "
            f"Raise ppo.rollout_size to {4 * FEW_ROWS_PER_RANK * ranks} or so to use them."
        )


def _preview(config: PPOConfig, reader: DataReader, records: list[Record]) -> Iterator[str]:
    val = [record for record, examples in reader.examples("data.val") if examples] if config.data.val else []
    placement = stage_placement(config, torch.device("cpu"), "32-true")
    reward = build_reward(config.reward, placement, loads_models=False)
    environment = environment_for(config.env, config.reward_errors)
    if environment or reward.terms:  # Data can be previewed before its reward is chosen.
        prepare_episodes(reward, environment, [records, val], reader.formatter, not config.teacher.is_set)
    if environment:
        players = "agent" if config.env.kind == "agent" else "environment and tools"
        yield f"With its {players}, the first episode begins:"
        yield first_prompt(environment, records[0], reader.formatter)
    if config.teacher.is_set:
        has_tools = bool(environment and environment.has_tools)
        teacher = find_teacher(config.teacher, reader.model, reader.formatter, config.data, has_tools)
        if records[0].prompt and not environment:
            ids = reader.formatter.with_variables(records[0].variables).prompt_ids(records[0].prompt)[0]
            transcriber = Transcriber.for_teacher(reader.formatter, teacher)
            yield "The teacher reads the first prompt as:"
            yield teacher.formatter.decode(transcriber.prompt_ids(records[0], ids, None))


PPO_SPEC = StageSpec(
    config=PPOConfig,
    encode=lambda config, model: DataReader.for_prompts(config.data, model, config.sampling.max_new_tokens, config.env),
    workload=_workload,
    default_steps=100,
    goal=_goal,
    exports_best=False,  # A reward means little without its KL.
    samples_in_training=True,
    mix=lambda config: config.mix if config.mix.train else None,
    dashboard={
        "Reward": ["reward/mean", "val/reward", "val/true_reward"],
        "KL": ["policy/kl", "val/kl", "teacher/kl", "val/teacher_kl"],
        "Entropy": ["policy/entropy", "val/entropy"],
        "Length": ["completion/length", "val/length"],
    },
    notes=_notes,
    preview=_preview,
)
