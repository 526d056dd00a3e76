"""One episode with an environment while it is played: the policy's turns alternate with the environment's answers."""

import sys
from concurrent.futures import Future
from functools import cached_property
from typing import Any

from ppo_lightning.data.conversations import Message, as_messages, is_unfinished, message, with_reply
from ppo_lightning.data.observations import Observations
from ppo_lightning.data.record import Record
from ppo_lightning.envs.environment import Environment
from ppo_lightning.envs.instance import Answer, Broken, Instance
from ppo_lightning.envs.parsing import CallParser
from ppo_lightning.envs.tools import BadCall
from ppo_lightning.generation.engine import Engine, FollowUp, Generation, Request
from ppo_lightning.generation.sampler import Sampler
from ppo_lightning.rewards.failures import OTHER_CURES
from ppo_lightning.rollout.episode import Episode, Interaction
from ppo_lightning.seeding import derive_seed
from ppo_lightning.user_code.background import in_background

OPENING_TOKENS = 32
"""So many before a turn are enough to show a parser a tag that the template has opened."""
LONGEST_TOKEN = 100
"""In characters. A far too long observation is known by this, without being tokenized."""
SHOWN_CHARACTERS = 2000


class Rules:
    """What all episodes of a run are played by."""

    def __init__(self, sampler: Sampler[Engine], environment: Environment, context: int | None) -> None:
        self.sampler, self.environment, self.settings = sampler, environment, environment.settings
        self.observations = Observations(sampler.formatter, sampler.eos_ids)
        self.max_tokens = min(filter(None, (self.settings.max_tokens, context)), default=sys.maxsize)

    @cached_property
    def parser(self) -> CallParser:
        return CallParser(self.sampler.formatter)


class Conversation:
    """The environment works in the background. All that touches tokens happens on the engine's thread."""

    def __init__(self, rules: Rules, record: Record, episode: Episode, seed: int, env_seed: int) -> None:
        self.rules, self.record, self.episode, self.seed = rules, record, episode, seed
        self.instance = Instance(rules.environment, record)
        self.pending: Future[Any] = in_background(self.instance.reset(env_seed))
        self._failure, self._is_closing = "", False

    def first_request(self) -> Request:
        """Wait for `reset`. If that has broken, one turn is played, since a reward needs a token to land on."""
        rules, opening = self.rules, self._result()
        messages = with_opening(self.record, rules.observations.defused(opening or ""), is_needed=opening is not None)
        tools = self.instance.tools.schemas
        variables = {**self.record.variables, **({"tools": tools} if tools else {})}
        self.formatter = rules.sampler.formatter.with_variables(variables)
        self.interaction = self.episode.interaction = Interaction(
            messages, len(messages) - is_unfinished(messages), tools
        )
        self.episode.ids, is_cut = self.formatter.prompt_ids(messages)
        if is_cut:
            rules.environment.warn_once("cut", f"{self.episode.row}: the prompt is too long, and loses its start.")
        if isinstance(prompt := self.record.prompt, str) and len(prompt) > 10 and prompt in (opening or ""):
            twice = "reset returns the row's prompt, and is added to it, so the model reads it twice"
            rules.environment.warn_once(
                "twice", f"{self.episode.row}: {twice}. Leave it out there, or rename its column."
            )
        if len(self.episode.ids) >= rules.max_tokens:
            raise self.record.row.error(f"the prompt alone has {len(self.episode.ids)} tokens. Raise env.max_tokens.")
        return self._request()

    def close(self, scores: bool = False) -> None:
        if not self._is_closing:
            self.pending.cancel()
            self.pending, self._is_closing = in_background(self.instance.finish(scores)), True

    def finish(self) -> None:
        """Wait for the environment's reward for the whole episode, and complete the episode."""
        episode, interaction = self.episode, self.interaction
        episode.rewards[-1] += self._result() or 0.0
        if self._failure:
            episode.rewards = [*[0.0] * (len(episode.rewards) - 1), self.rules.environment.on_error.score or 0.0]
        episode.finish = "length" if interaction.is_truncated else episode.finish
        interaction.failure, interaction.seconds = self._failure, self.instance.seconds
        interaction.gives_rewards = self.instance.gives_rewards

    def _request(self) -> Request:
        turn, ids = len(self.episode.spans), tuple(self.episode.ids)
        request = self.rules.sampler.request(ids, derive_seed(self.seed, "turn", turn) if turn else self.seed)
        limit = min(request.max_new_tokens, self.rules.max_tokens - len(ids))
        return request._replace(max_new_tokens=limit, then=self._take_turn)

    def _take_turn(self, turn: Generation) -> FollowUp:
        episode, interaction = self.episode, self.interaction
        text = self.rules.sampler.text(episode.ids, turn.tokens, turn.finish, is_unfinished(interaction.messages))
        reply, malformed = self._read(text)
        episode.add_turn(turn, text)
        interaction.messages = with_reply(interaction.messages, reply)
        interaction.calls += len(reply.get("tool_calls", ())) + bool(malformed)
        if not self._failure:
            self.pending = in_background(self.instance.answer(reply, malformed))
        return FollowUp(self.pending, self._next_request)

    def _read(self, text: str) -> tuple[Message, BadCall | None]:
        if not (tools := self.instance.tools.schemas):
            return message("assistant", text), None
        try:
            reply = self.rules.parser.message_of(text, self.formatter.decode(self.episode.ids[-OPENING_TOKENS:]), tools)
        except BadCall as mistake:
            return message("assistant", text), mistake
        for number, call in enumerate(reply.get("tool_calls", ()), self.interaction.calls + 1):
            call["id"] = f"call{number:05}"  # Mistral's template insists on nine letters and digits.
        return reply, None

    def _next_request(self) -> Request | None:
        answer: Answer | None = None if self._failure else self._result()
        if answer is None or not self._goes_on_after(answer):
            self.close(scores=answer is not None)
            return None
        return self._request()

    def _goes_on_after(self, answer: Answer) -> bool:
        """Credit the turn and, unless the episode ends here, append the answer."""
        episode, interaction, rules = self.episode, self.interaction, self.rules
        episode.rewards[-1] += answer.reward
        interaction.failed_calls += answer.failed_calls
        answers = [
            turn | {"content": rules.observations.defused(turn["content"], turn["role"])} for turn in answer.messages
        ]
        if not (answer.terminated or answer.truncated or len(episode.spans) == rules.settings.max_turns):
            room = min(rules.settings.max_observation_tokens, rules.max_tokens - len(episode.ids) - 1)
            is_huge = sum(len(turn["content"]) for turn in answers) > LONGEST_TOKEN * room
            if (
                not is_huge
                and len(ids := rules.observations.ids_after(episode.ids[-1], answers, self.formatter)) <= room
            ):
                episode.ids += ids
                interaction.messages += answers
                return True
        interaction.is_truncated = answer.truncated or not answer.terminated
        interaction.last_observation = "\n".join(turn["content"] for turn in answers)[:SHOWN_CHARACTERS]
        return False

    def _result(self) -> Any:
        """Return what the environment was last asked for, or None if it has broken and `reward_errors` allows that."""
        try:
            return self.pending.result()
        except Broken as error:
            if (on_error := self.rules.environment.on_error).score is None and not on_error.retries:
                raise Broken(f"{error}\n{OTHER_CURES}") from None
            self._failure = self._failure or str(error)
            return None


def with_opening(record: Record, opening: str, is_needed: bool = True) -> list[Message]:
    """Return a row's prompt with the text from `reset` at the end of the user's last message."""
    messages = list(as_messages(record.prompt)) if record.prompt else []
    if (last := max((n for n, turn in enumerate(messages) if turn["role"] == "user"), default=None)) is not None:
        content = messages[last]["content"]
        gap = "\n\n" if content[-1:].strip() and opening[:1].strip() else ""
        messages[last] = messages[last] | {"content": content + gap + opening}
        return messages
    if is_needed and not opening and not messages:
        raise record.row.error("there is no prompt, and reset returned no text. Return some, or add a prompt column.")
    return [*messages, message("user", opening)] if opening or not messages else messages
