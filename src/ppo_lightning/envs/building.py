"""Building what a run's `env` settings name."""

from collections.abc import Callable, Sequence
from typing import Any

from ppo_lightning.config.envs import AgentSettings, EnvSettings, EpisodeSettings
from ppo_lightning.config.rewards import RewardErrorSettings
from ppo_lightning.envs.agents.agent import Agent
from ppo_lightning.envs.environment import Environment


def environment_for(
    settings: EnvSettings | None,
    on_error: RewardErrorSettings,
    given: Callable[..., Any] | None = None,
    tools: Sequence[Callable[..., Any]] = (),
) -> Environment | Agent | None:
    """`given` takes the place of `env.factory` or `env.agent`, and `tools` join `env.tools`."""
    if isinstance(settings, AgentSettings):
        return Agent(settings, on_error, given)
    return Environment(settings, on_error, given, tools) if isinstance(settings, EpisodeSettings) else None
