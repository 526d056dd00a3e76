"""The episode loop. A prompt without an environment is an episode of one turn."""

import sys
from itertools import count
from typing import Any, NamedTuple

from ppo_lightning.data.examples import Prompt
from ppo_lightning.engines.engine import Engine
from ppo_lightning.engines.sampler import Sampler
from ppo_lightning.rollout.episode import Episode
from ppo_lightning.seeding import derive_seed
from ppo_lightning.text.formatter import Formatter
from ppo_lightning.text.parsing import Turn


class EpisodeStart(NamedTuple):
    """The inputs that determine an episode, apart from the policy."""

    prompt: Prompt
    seed: int
    group: int
    env_seed: int


class Observation(NamedTuple):
    """What follows one of the policy's turns."""

    reward: float = 0.0
    ids: list[int] | None = None
    """The tokens that come before the next turn, or None if the episode has ended."""


async def play(sampler: Sampler[Engine], env: "TokenEnvironment", start: EpisodeStart) -> Episode:
    """Alternate the policy's turns with the environment's observations, until the environment ends the episode."""
    episode = Episode(start.prompt.record.row.where, start.group)
    prompt = tuple(await env.reset())
    for number in count():
        seed = derive_seed(start.seed, "turn", number) if number else start.seed
        generation = await sampler.engine.generate(sampler.request(prompt, seed, env.max_tokens))
        turn = sampler.turn(prompt, generation, env.has_begun_turn, env.tools)
        episode.add_turn(prompt, generation, turn)

        observation = await env.step(turn, episode)
        episode.rewards[-1] += observation.reward
        if observation.ids is None:
            break
        prompt = (*episode.ids, *observation.ids)
    return episode


class TokenEnvironment:
    """One episode's environment, in tokens. This base class gives the prompt, and ends the episode after one turn."""

    max_tokens = sys.maxsize
    """The most tokens in the whole episode."""

    def __init__(self, prompt: Prompt, formatter: Formatter) -> None:
        self.prompt = prompt
        self.has_begun_turn = prompt.is_unfinished
        """Whether the prompt ends in an unfinished assistant turn, which the policy continues."""
        self.tools: list[dict[str, Any]] = prompt.tools(formatter)
        """The schemas of the tools that a turn may call."""

    async def reset(self) -> list[int]:
        """Return the tokens that the episode begins with."""
        return list(self.prompt.ids)

    async def step(self, turn: Turn, episode: Episode) -> Observation:
        return Observation()

    def complete(self, episode: Episode) -> None:
        """Add what is known only after the episode, such as a reward for the whole of it."""

    def close(self) -> None:
        """Start releasing the episode's resources, even if the episode has not ended."""

    def wait_until_closed(self, timeout_s: float) -> None:
        pass
