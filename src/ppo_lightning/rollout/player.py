"""Playing a batch of episodes together, and retrying the episodes whose environment has failed."""

import contextlib
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from ppo_lightning.clients.retries import pause_before
from ppo_lightning.data.examples import Prompt
from ppo_lightning.engines.engine import Engine
from ppo_lightning.engines.sampler import Sampler
from ppo_lightning.envs.agents.agent import Agent
from ppo_lightning.envs.environment import Environment
from ppo_lightning.errors import UserError
from ppo_lightning.rewards.failures import OTHER_FIXES
from ppo_lightning.rollout.agent_play import play_agents
from ppo_lightning.rollout.conversation import Conversation
from ppo_lightning.rollout.episode import Episode
from ppo_lightning.rollout.play import EpisodeStart, TokenEnvironment, play
from ppo_lightning.seeding import derive_seed

CLOSING_SECONDS = 5
"""How long environments get to close after an error."""


def starts_of(prompts: Sequence[Prompt], seeds: Sequence[int], group_size: int) -> list[EpisodeStart]:
    """Every `group_size` consecutive prompts form a group and share an `env_seed`, which numpy needs below 2**32."""
    return [
        EpisodeStart(prompt, seed, row // group_size, derive_seed(seeds[row - row % group_size], "env") % 2**31)
        for row, (prompt, seed) in enumerate(zip(prompts, seeds, strict=True))
    ]


class Player:
    def __init__(
        self,
        sampler: Sampler[Engine],
        environment: Environment | Agent | None,
        context: int | None,
        idle_timer: Callable[[], AbstractContextManager[Any]] = nullcontext,
    ) -> None:
        """`context` is the policy's context length. `idle_timer` times sampling's waits for environments."""
        self.sampler = sampler
        self.environment = environment
        self.context = context
        self.idle_timer = idle_timer

    def play(self, starts: Sequence[EpisodeStart]) -> list[Episode]:
        """Return an episode for each start. At this point it has only the environment's rewards."""
        if self.environment is None:
            return self._play_once(starts)
        on_error = self.environment.on_error
        if isinstance(self.environment, Environment):
            self.environment.release_objects()
        episodes = self._play_once(starts)
        for retry in range(on_error.retries):
            if failed := [row for row, episode in enumerate(episodes) if episode.failure]:
                time.sleep(pause_before(retry))
                for row, episode in zip(failed, self._play_once([starts[row] for row in failed]), strict=True):
                    episodes[row] = episode
        failures = [episode.failure for episode in episodes if episode.failure]
        if failures and on_error.score is None:
            raise UserError(f"{failures[0]}\n{OTHER_FIXES}")
        return episodes

    def _play_once(self, starts: Sequence[EpisodeStart]) -> list[Episode]:
        environment = self.environment
        limits = environment.settings.max_tokens if environment else None, self.context, self.sampler.engine.context
        max_tokens = min(filter(None, limits), default=sys.maxsize)
        with contextlib.chdir(Path.cwd()):  # The user's code may change the working folder.
            if isinstance(environment, Agent):
                return play_agents(environment, self.sampler, starts, max_tokens, self.idle_timer)
            if environment:
                return self._play_in([Conversation(environment, self.sampler, x, max_tokens) for x in starts], starts)
            return self._play_in([TokenEnvironment(start.prompt, self.sampler.formatter) for start in starts], starts)

    def _play_in(self, envs: list[TokenEnvironment], starts: Sequence[EpisodeStart]) -> list[Episode]:
        samplers = [self.sampler.of_source(start.prompt.record.source) for start in starts]
        try:
            episodes = self.sampler.engine.run([*map(play, samplers, envs, starts)], self.idle_timer)
            for env, episode in zip(envs, episodes, strict=True):
                with self.idle_timer() if self.environment else nullcontext():
                    env.complete(episode)
        finally:
            _close(envs)
        return episodes


def _close(envs: list[TokenEnvironment]) -> None:
    for env in envs:
        env.close()
    deadline = time.monotonic() + CLOSING_SECONDS
    for env in envs:
        env.wait_until_closed(max(deadline - time.monotonic(), 0))
