"""Adapting the user's environment and tools, which work with text, to the episode loop, which works with tokens."""

import sys
from collections.abc import Coroutine, Mapping
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from typing import Any

from ppo_lightning.config.envs import EpisodeSettings
from ppo_lightning.data.record import Record
from ppo_lightning.engines.engine import Engine
from ppo_lightning.engines.runner import suspend
from ppo_lightning.engines.sampler import Sampler
from ppo_lightning.envs.base import EnvironmentFailure
from ppo_lightning.envs.environment import Environment
from ppo_lightning.envs.instance import Answer, Instance
from ppo_lightning.envs.protocol import Info
from ppo_lightning.rollout.episode import Episode, Interaction
from ppo_lightning.rollout.play import EpisodeStart, Observation, TokenEnvironment
from ppo_lightning.text.conversations import Message, as_messages, is_unfinished, message, with_reply
from ppo_lightning.text.formatter import Formatter
from ppo_lightning.text.observations import ids_after, without_middle, without_middles
from ppo_lightning.text.parsing import Turn
from ppo_lightning.user_code.background import in_background

SHOWN_CHARACTERS = 2000
GAP_TOKENS = 4
"""How many tokens joining the text from `reset` to a prompt may add."""


class Conversation(TokenEnvironment):
    """The user's code runs in the background. Everything that touches tokens runs on the engine's thread."""

    def __init__(
        self, environment: Environment, sampler: Sampler[Engine], start: EpisodeStart, max_tokens: int
    ) -> None:
        self.environment = environment
        self.sampler = sampler
        self.record = start.prompt.record
        self.env_seed = start.env_seed
        self.max_tokens = max_tokens
        self.instance = Instance(environment, self.record)
        self._failure = ""
        self._infos: list[Info] = []
        self._call: Future[Any] = Future()
        """The latest call of the user's code."""
        self._is_closing = False

    async def reset(self) -> list[int]:
        """If the user's `reset` fails, one turn is still played, since `reward_errors.score` needs a token."""
        opening = await self._ask(self.instance.reset(self.env_seed))
        self.tools = self.instance.tools.schemas
        self.formatter = with_tools(self.sampler.formatter, self.record, self.tools)
        text = fitting_opening(self.record, opening or "", self.formatter, self.environment.settings)
        self._warn_if_shortened([opening or ""], [text])
        messages = with_opening(self.record, text, is_needed=opening is not None)
        self.has_begun_turn = is_unfinished(messages)
        self.interaction = Interaction(messages, len(messages) - self.has_begun_turn, self.tools)

        ids, is_truncated = self.formatter.prompt_ids(messages)
        if is_truncated:
            self._warn_once("cut", "the prompt is too long, and loses its start.")
        prompt = self.record.prompt
        if isinstance(prompt, str) and len(prompt) > 10 and prompt in (opening or ""):
            self._warn_once(
                "twice",
                "reset returns the row's prompt, and is added to it, so the model reads it twice. "
                "Leave it out there, or rename its column.",
            )
        if len(ids) >= self.max_tokens:
            raise self.record.row.error(f"the prompt alone has {len(ids)} tokens. Raise env.max_tokens.")
        return ids

    async def step(self, turn: Turn, episode: Episode) -> Observation:
        interaction = self.interaction
        # Mistral's template insists on an id of nine letters and digits.
        numbered = enumerate(turn.calls, interaction.calls + 1)
        turn = turn._replace(calls=[call | {"id": f"call{number:05}"} for number, call in numbered])
        interaction.messages = with_reply(interaction.messages, turn.as_message())
        interaction.calls += len(turn.calls) + turn.has_broken_call
        self.has_begun_turn = False

        answer: Answer | None = None if self._failure else await self._ask(self.instance.answer(turn))
        self._infos.append(answer.info if answer and answer.info else {})
        if answer is None:
            self.close()
            return Observation()
        interaction.failed_calls += answer.failed_calls
        is_last = answer.terminated or answer.truncated or len(episode.spans) == self.environment.settings.max_turns
        messages = None if is_last else self._fitting(answer.messages, episode.ids)
        if not messages:
            interaction.is_truncated = answer.truncated or not answer.terminated
            episode.explanation.limit = self._limit_reached(answer, episode)
            interaction.last_observation = "\n".join(_contents(answer.messages))[:SHOWN_CHARACTERS]
            self.close(asks_for_reward=True)
            return Observation(answer.reward)
        self._warn_if_shortened(_contents(answer.messages), _contents(messages))
        interaction.messages += messages
        return Observation(answer.reward, self._ids_of(messages, episode.ids))

    def complete(self, episode: Episode) -> None:
        episode.rewards[-1] += self._result() or 0.0
        if self._failure:
            episode.rewards = [0.0] * len(episode.rewards)
            episode.rewards[-1] = self.environment.on_error.score or 0.0
        if self.interaction.is_truncated:
            episode.finish = "length"
        self.interaction.failure = self._failure
        self.interaction.seconds = self.instance.seconds
        self.interaction.gives_rewards = self.instance.gives_rewards
        episode.interaction = self.interaction
        episode.environment = self.instance.user_object
        episode.explanation.reset_info = self.instance.reset_info
        episode.explanation.info = self._infos if any(self._infos) else []
        episode.explanation.add_reference(self.record, self.instance.columns)

    def close(self, asks_for_reward: bool = False) -> None:
        """Start closing without waiting, so that a slow `get_reward` does not hold a slot of the engine."""
        if not self._is_closing:
            self._is_closing = True
            self._call.cancel()
            self._call = in_background(self.instance.finish(asks_for_reward))

    def wait_until_closed(self, timeout_s: float) -> None:
        wait([self._call], timeout_s)

    async def _ask(self, call: Coroutine[Any, Any, Any]) -> Any:
        self._call = in_background(call)
        with suppress(EnvironmentFailure):
            await suspend(self._call)
        return self._result()

    def _result(self) -> Any:
        """Return the latest call's result, or None if it has failed and `reward_errors` allows that."""
        try:
            return self._call.result()
        except EnvironmentFailure as error:
            self.environment.raise_unless_tolerated(str(error))
            self._failure = self._failure or str(error)
            return None

    def _limit_reached(self, answer: Answer, episode: Episode) -> str:
        """Name the limit at which the episode has ended with this `answer`, if it has ended at one."""
        settings = self.environment.settings
        of_tokens = "env.max_tokens" if self.max_tokens == settings.max_tokens else "the model's context"
        if answer.truncated:
            return "the environment's own limit"
        if answer.terminated and episode.finish != "length":
            return ""
        if answer.terminated:
            return of_tokens if len(episode.ids) >= self.max_tokens else "sampling.max_new_tokens"
        if len(episode.spans) == settings.max_turns:
            return "env.max_turns"
        return of_tokens if self._within_limit(answer.messages, episode.ids) else "env.max_observation_tokens"

    def _ids_of(self, messages: list[Message], earlier: list[int]) -> list[int]:
        return ids_after(earlier[-1], messages, self.formatter, self.sampler.eos_ids)

    def _size(self, earlier: list[int], messages: list[Message]) -> int:
        return len(self._ids_of(messages, earlier))

    def _within_limit(self, messages: list[Message], earlier: list[int]) -> list[Message] | None:
        limit = self.environment.settings.max_observation_tokens
        return without_middles(messages, partial(self._size, earlier), limit)

    def _fitting(self, messages: list[Message], earlier: list[int]) -> list[Message] | None:
        """Return the messages, shortened if need be, or None if the episode has no room left for them."""
        size = partial(self._size, earlier)
        limit = self.environment.settings.max_observation_tokens
        room = self.max_tokens - len(earlier)
        for_next_turn = min(self.sampler.settings.max_new_tokens, room // 2)
        within_limit = self._within_limit(messages, earlier)
        if within_limit is None or limit <= room - for_next_turn or size(within_limit) <= room - for_next_turn:
            return within_limit
        if shorter := without_middles(messages, size, room - max(for_next_turn, 1)):
            return shorter
        return within_limit if size(within_limit) < room else None

    def _warn_if_shortened(self, given: list[str], shown: list[str]) -> None:
        if any(len(after) < len(before) for before, after in zip(given, shown, strict=True)):
            self._warn_once(
                "shortened",
                "an observation is too long, so the model gets its start and its end. "
                "Raise env.max_observation_tokens, if the model's context has the room.",
            )

    def _warn_once(self, kind: str, text: str) -> None:
        self.environment.warn_once(kind, f"{self.record.row.where}: {text}")


def _contents(messages: list[Message]) -> list[str]:
    return [turn["content"] for turn in messages]


def with_tools(
    formatter: Formatter, record: Record, tools: list[dict[str, Any]], variables: Mapping[str, Any] | None = None
) -> Formatter:
    """Return the formatter for a row, whose chat template describes these tools and gets any further `variables`."""
    variables = {**record.variables, **(variables or {})}
    return formatter.of_source(record.source).with_variables(variables | {"tools": tools} if tools else variables)


def fitting_opening(record: Record, opening: str, formatter: Formatter, settings: EpisodeSettings) -> str:
    """Return the text from `reset`, shortened to `env.max_observation_tokens` and to the room left by the prompt."""
    if not opening:
        return opening
    rest = len(formatter.whole_prompt_ids(with_opening(record, "", is_needed=False)))
    prompt_limit = min(formatter.format.max_length or sys.maxsize, (settings.max_tokens or sys.maxsize) - 1)
    room = min(settings.max_observation_tokens, max(prompt_limit - rest - GAP_TOKENS, prompt_limit // 2))

    def size(messages: list[Message]) -> int:
        return len(formatter.encode(formatter.template.content_of(messages[0])))

    fitting = without_middles([message("user", opening)], size, room)
    return fitting[0]["content"] if fitting else without_middle(opening, 1)


def with_opening(record: Record, opening: str, is_needed: bool = True) -> list[Message]:
    """Return a row's prompt with the text from `reset` at the end of the user's last message."""
    messages = list(as_messages(record.prompt)) if record.prompt else []
    of_user = [index for index, turn in enumerate(messages) if turn["role"] == "user"]
    if of_user:
        last = of_user[-1]
        content = messages[last]["content"]
        gap = "\n\n" if content[-1:].strip() and opening[:1].strip() else ""
        messages[last] = messages[last] | {"content": content + gap + opening}
        return messages
    if is_needed and not opening and not messages:
        raise record.row.error("there is no prompt, and reset returned no text. Return some, or add a prompt column.")
    return [*messages, message("user", opening)] if opening or not messages else messages
