"""Checking and previewing a run's episodes before its model loads."""

from collections.abc import Sequence

from ppo_lightning.data.record import Record
from ppo_lightning.envs.agents.agent import Agent
from ppo_lightning.envs.base import Env
from ppo_lightning.envs.environment import Environment
from ppo_lightning.envs.instance import Instance
from ppo_lightning.errors import UserError
from ppo_lightning.rewards.terms import RewardTerms
from ppo_lightning.rollout.agent_play import first_call
from ppo_lightning.rollout.conversation import fitting_opening, with_opening, with_tools
from ppo_lightning.text.formatter import Formatter
from ppo_lightning.user_code.background import in_background


def has_reward(reward: RewardTerms, environment: Env | None) -> bool:
    """Tell whether anything may score an episode."""
    return bool(reward.terms or (environment and environment.may_give_rewards))


def prepare_episodes(
    reward: RewardTerms,
    environment: Env | None,
    sources: Sequence[Sequence[Record]],
    formatter: Formatter,
    needs_reward: bool = True,
) -> None:
    """Refuse rows that could not be played or scored."""
    if environment is None and not reward.terms and needs_reward:
        raise UserError(
            "reward=none leaves the reward to an environment, and there is none. Choose a reward, an env or a teacher. "
            "In Python, pass a function as PPOModule(config, reward=...)."
        )
    if environment:
        environment.check_rows(
            (record for records in sources for record in records), bool(reward.terms) or not needs_reward
        )
        if environment.has_tools:
            _ = formatter.family.call_parser  # Raises if the model's format of tool calls cannot be parsed.
    reward.is_needed = needs_reward or bool(reward.terms)
    reward.run.has_env = environment is not None
    reward.run.may_go_unscored = not needs_reward
    reward.prepare(sources, formatter)


def first_prompt(environment: Environment | Agent, record: Record, formatter: Formatter) -> str:
    """Return the text that the policy would get for a row, from an environment that is reset and closed again."""
    if isinstance(environment, Agent):
        return first_call(environment, record, formatter)
    instance = Instance(environment, record)
    try:
        opening = in_background(instance.reset(seed=0)).result()
    finally:
        in_background(instance.finish(asks_for_reward=False)).result()
    formatter = with_tools(formatter, record, instance.tools.schemas)
    opening = fitting_opening(record, opening, formatter, environment.settings)
    return formatter.prompt_text(with_opening(record, opening))
