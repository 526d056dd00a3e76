"""The tokens of an agent's calls: which earlier call each one extends, and the episode that they add up to.

What the policy has written is never tokenized again. A call that repeats an earlier call's messages and its reply is
given that call's very tokens, followed by those of the new messages.
"""

import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from ppo_lightning.engines.engine import Engine, Generation, Request
from ppo_lightning.engines.sampler import Sampler
from ppo_lightning.envs.agents.agent import Agent
from ppo_lightning.envs.agents.replies import Reply
from ppo_lightning.envs.agents.requests import SAMPLING_FIELDS, ApiError, ChatRequest
from ppo_lightning.errors import UserError
from ppo_lightning.rollout.conversation import with_tools
from ppo_lightning.rollout.episode import Episode, Interaction, Opening
from ppo_lightning.rollout.play import EpisodeStart
from ppo_lightning.seeding import derive_seed
from ppo_lightning.text.chat_template import survives, unread_variables
from ppo_lightning.text.conversations import Message, as_messages, message
from ppo_lightning.text.formatter import Formatter
from ppo_lightning.text.observations import ids_after
from ppo_lightning.text.shortening import LONGEST_TOKEN


class _Answered(NamedTuple):
    """A call that a later one may extend."""

    opening: Opening
    replies: dict[int, Reply]
    """The policy's turns in `ids`, by their place among the messages. The last is the reply to this call."""
    ids: list[int]

    def is_repeated_by(self, history: list[Message], later: Opening) -> bool:
        """Tell whether `history` is this call's messages and its reply, in a `later` call with the same tools."""
        own = self.opening
        if (len(history), later.tools, later.variables) != (len(own.messages) + 1, own.tools, own.variables):
            return False
        return all(
            self.replies[place].is_repeated_by(turn) if place in self.replies else turn == own.messages[place]
            for place, turn in enumerate(history)
        )


class Prepared(NamedTuple):
    """A call that is ready for the engine."""

    chat: ChatRequest
    opening: Opening
    """All of the call's messages, with its tools."""
    extended: _Answered | None
    """The earlier call whose tokens this one begins with."""
    request: Request


class Trace:
    def __init__(self, agent: Agent, sampler: Sampler[Engine], start: EpisodeStart, max_tokens: int) -> None:
        self.agent = agent
        self.sampler = sampler
        self.start = start
        self.max_tokens = max_tokens
        record = start.prompt.record
        prompt = as_messages(record.prompt) or [message("user", "")]  # It stands in if the agent never calls.
        self.interaction = Interaction([*prompt], len(prompt), [])
        self.episode = Episode(record.row.where, start.group, interaction=self.interaction)
        self.at_limits: dict[str, ApiError] = {}
        """The latest refusal at each limit that the episode has met, by the limit's name."""
        self.last_limit = ""
        """The limit at which a call of the latest round was refused, if any."""
        self._answered: list[_Answered] = []
        self._seen: Counter[int] = Counter()
        """How often each distinct call has been made."""

    def prepare(self, chat: ChatRequest) -> Prepared:
        """Raise an `ApiError` if the call cannot be answered."""
        if self._seen.total() >= self.agent.settings.max_turns:
            text = f"The episode has made its {self._seen.total()} calls (env.max_turns)."
            raise self._refusal_at("env.max_turns", ApiError(text, code="max_turns_exceeded"))
        self._warn_of_overridden(chat)
        opening = Opening(chat.conversation, chat.tools, chat.variables)
        try:
            extended, prompt = self._fitting_prompt(opening)
        except UserError as error:
            raise ApiError(str(error), "messages", "invalid_value") from None
        limit = len(prompt) + (chat.max_completion_tokens or chat.max_tokens or sys.maxsize)

        # Calls may arrive in any order, so a call's random numbers derive from what it says, and not from its place.
        content = derive_seed(str((prompt, chat.stop, limit, chat.seed)))
        seed = derive_seed(self.start.seed, "call", content, self._seen[content])
        self._seen[content] += 1
        request = self.sampler.with_stops(chat.stop).request(tuple(prompt), seed, min(limit, self.max_tokens))
        return Prepared(chat, opening, extended, request)

    def add(self, call: Prepared, generation: Generation) -> Reply:
        """Add a call's turn to the episode, and return the reply for the agent."""
        chat, opening, extended, request = call
        offered = chat.tools if chat.tool_choice == "auto" else ()
        turn = self.sampler.with_stops(chat.stop).turn(request.prompt, generation, tools=offered)
        written = turn.calls
        # Mistral's template insists on an id of nine letters and digits.
        calls = [{"id": f"{derive_seed(request.seed, n):016x}"[-9:]} | x for n, x in enumerate(written)]
        turn = turn._replace(calls=calls if chat.parallel_tool_calls else calls[:1])

        # Of several calls that extend the same call, only the first can continue its sequence.
        sequences = self.episode.sequence_ids
        sequence = sequences.index(extended.ids) if extended and extended.ids in sequences else len(sequences)
        self._add_messages(opening, turn.as_message(), starts_sequence=sequence == len(sequences))
        self.episode.add_turn(request.prompt, generation, turn, sequence)
        self.episode.explanation.limit = self._limit_of(call) if turn.finish == "length" else ""
        self.interaction.calls += len(written) + turn.has_broken_call
        self.interaction.failed_calls += turn.has_broken_call

        reply = Reply(f"chatcmpl-{request.seed:016x}", chat.model, turn, len(request.prompt), len(generation.tokens))
        if len(turn.calls) == len(written):  # Otherwise the tokens hold calls that will never be answered.
            replies = (extended.replies if extended else {}) | {len(opening.messages): reply}
            self._answered.append(_Answered(opening, replies, self.episode.ids))
        return reply

    def _refusal_at(self, limit: str, refusal: ApiError) -> ApiError:
        self.at_limits[limit] = refusal
        self.last_limit = limit
        return refusal

    def _formatter_for(self, opening: Opening) -> Formatter:
        formatter = self.sampler.formatter
        if unread := unread_variables(formatter.format.chat_template, opening.variables):
            raise ApiError(f"The chat template takes no {unread[0]}. Remove it.", unread[0], "unsupported_parameter")
        if opening.tools:
            _ = formatter.family.call_parser  # Raises if the model's format of tool calls cannot be parsed.
        return with_tools(formatter, self.start.prompt.record, opening.tools, opening.variables)

    def _fitting_prompt(self, opening: Opening) -> tuple[_Answered | None, list[int]]:
        """Return the call that this one extends, and its whole prompt. A prompt is never shortened."""
        formatter = self._formatter_for(opening)
        size = f"more than {self.max_tokens}"
        if sum(len(turn["content"]) for turn in opening.messages) <= LONGEST_TOKEN * self.max_tokens:
            for extended, prompt in self._prompts(opening, formatter):
                if not prompt:
                    raise ApiError("The messages are empty.", "messages", "invalid_value")
                if len(prompt) < self.max_tokens:
                    return extended, prompt
                size = str(len(prompt))
        # Frameworks recognise this error by its first words.
        text = (
            f"This model's maximum context length is {self.max_tokens} tokens. However, your messages resulted in "
            f"{size} tokens, which leaves no room for a reply. Please reduce the length of the messages."
        )
        raise self._refusal_at(self._token_limit, ApiError(text, "messages", "context_length_exceeded"))

    def _prompts(self, opening: Opening, formatter: Formatter) -> Iterator[tuple[_Answered | None, list[int]]]:
        """Yield the prompt that extends an earlier call, if there is one, and then the messages rendered afresh.

        The second may fit where the first does not, since it lacks any reasoning that the agent has dropped.
        """
        history, added = _split_after_last_reply(opening.messages)
        earlier = next((call for call in reversed(self._answered) if call.is_repeated_by(history, opening)), None)
        if added and earlier:
            with suppress(UserError):
                ids = ids_after(earlier.ids[-1], added, formatter, self.sampler.eos_ids)
                # A template may move a system message to the start of the conversation.
                if all(survives(turn["content"], formatter.decode(ids)) for turn in added if turn["role"] == "system"):
                    yield earlier, earlier.ids + ids
        yield None, formatter.new_turn_ids(opening.messages)

    def _add_messages(self, opening: Opening, reply: Message, starts_sequence: bool) -> None:
        """Keep one transcript of all calls, in which each reply follows the messages that it answers."""
        interaction = self.interaction
        _, added = _split_after_last_reply(opening.messages)
        if not self.episode.spans:
            interaction.messages = [*opening.messages]
            interaction.first_turn = len(opening.messages)
        else:
            interaction.messages += [turn for turn in added if not (starts_sequence and turn["role"] == "system")]
        interaction.messages.append(reply)
        interaction.tools += [tool for tool in opening.tools if tool not in interaction.tools]
        if starts_sequence:
            interaction.openings.append(opening)

    @property
    def _token_limit(self) -> str:
        return "env.max_tokens" if self.max_tokens == self.agent.settings.max_tokens else "the model's context"

    def _limit_of(self, call: Prepared) -> str:
        """Name the limit that a call's reply was given."""
        new_tokens = call.request.max_new_tokens
        if new_tokens == (call.chat.max_completion_tokens or call.chat.max_tokens):
            return "the agent's max_tokens"
        is_full = len(call.request.prompt) + new_tokens == self.max_tokens
        return self._token_limit if is_full else "sampling.max_new_tokens"

    def _warn_of_overridden(self, chat: ChatRequest) -> None:
        for name, asked in chat.sampling.items():
            own = getattr(self.sampler.settings, name, None)
            used = SAMPLING_FIELDS[name] if own is None else own
            if asked != used:
                why = "The policy is sampled as the settings under `sampling` say, since that is what is trained."
                self.agent.warn_once(name, f"The agent asks for {name}={asked!r:.20}, and gets {used:g}. {why}")


def _split_after_last_reply(messages: Sequence[Message]) -> tuple[list[Message], list[Message]]:
    end = max((place + 1 for place, turn in enumerate(messages) if turn["role"] == "assistant"), default=0)
    return [*messages[:end]], [*messages[end:]]
