"""An episode as a teacher or a critic reads it: with more in its prompt, or in another model's template and tokens."""

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

from ppo_lightning.data.examples import Prompt
from ppo_lightning.data.layouts.templates import PromptTemplate
from ppo_lightning.data.record import Record
from ppo_lightning.errors import UserError
from ppo_lightning.rollout.conversation import with_opening, with_tools
from ppo_lightning.rollout.episode import NO_TURN, Episode, Interaction, Opening
from ppo_lightning.teachers.finding import TeacherSource
from ppo_lightning.teachers.vocabulary import TokenMap
from ppo_lightning.text.conversations import Message, Text, is_unfinished
from ppo_lightning.text.formatter import Formatter
from ppo_lightning.text.observations import ids_after
from ppo_lightning.text.sequences import Tokens


@dataclass(frozen=True)
class Transcriber:
    """Renders the prompt and the observations again for a `reader`. The policy's turns keep their tokens."""

    reader: str
    of_policy: Formatter
    formatter: Formatter
    context: PromptTemplate | None
    limit: int | None
    """The most tokens that the reader can see."""
    tokens: TokenMap | None = None
    """None if the reader has the policy's ids."""

    @classmethod
    def for_critic(cls, formatter: Formatter, context: str, limit: int | None) -> "Transcriber":
        return cls("critic", formatter, formatter, _template(context, "critic"), limit)

    @classmethod
    def for_teacher(cls, formatter: Formatter, teacher: TeacherSource) -> "Transcriber":
        context = _template(teacher.settings.context, "teacher")
        return cls("teacher", formatter, teacher.formatter, context, teacher.context, teacher.tokens)

    def check(self, prompts: Sequence[Prompt], new_tokens: int) -> None:
        """Refuse rows that the context cannot be made from, or that leave the reader no room for `new_tokens`."""
        for prompt in prompts:
            if prompt.ids:
                self._require_room(prompt.record, len(self.prompt_ids(prompt.record, prompt.ids, None)), new_tokens)
            elif self.context:
                self.context.render(prompt.record.row)

    def __call__(self, record: Record, episode: Episode) -> list[Tokens]:
        """Return a transcript for each of the episode's sequences."""
        return [self._transcript(record, episode, turns) for turns in episode.turns_by_sequence] or [NO_TURN]

    def _transcript(self, record: Record, episode: Episode, turns: list[int]) -> Tokens:
        """The transcript ends at the reader's limit, or with the first token that the reader does not have."""
        own = episode.ids_of(turns[0])
        prompt = own[: episode.spans[turns[0]][0]]
        limit = self.limit or sys.maxsize
        if opening := episode.opening_of(turns[0]):
            ids = self._opening_ids(record, prompt, opening)
            if len(ids) >= limit:  # An agent's prompts grow with what the policy writes, and must not stop the run.
                return NO_TURN
        else:
            ids = self.prompt_ids(record, prompt, episode.interaction)
            self._require_room(record, len(ids), 1)
        spans: list[tuple[int, int]] = []
        for earlier, turn in pairwise([-1, *turns]):
            start, end = episode.spans[turn]
            if spans:
                between = own[episode.spans[earlier][1] : start]
                observation = between if self._has_same_format else self._observation(record, episode, turn, ids[-1])
                if len(ids) + len(observation) >= limit:
                    break
                ids += observation
            written = self._translated(own[start:end])[: limit - len(ids)]
            known = written.index(None) if None in written else len(written)
            spans.append((len(ids), len(ids) + min(known + 1, len(written))))
            # A last token is only predicted and never fed, so any id may stand in for an unknown one.
            ids += [id_ or 0 for id_ in written[: known + 1]]
            if known < end - start:
                break
        return Tokens(ids, tuple(spans))

    @cached_property
    def _has_same_format(self) -> bool:
        """Whether the reader's prompts and observations would have the policy's ids anyway."""

        def traits(formatter: Formatter) -> tuple[object, ...]:
            text = formatter.format
            tokenizer = formatter.tokenizer
            special = tokenizer.bos_token, tokenizer.eos_token, formatter.opening
            return text.chat, text.chat_template, text.variables, special, tokenizer.get_vocab()

        return self.formatter is self.of_policy or traits(self.formatter) == traits(self.of_policy)

    def _translated(self, ids: list[int]) -> Sequence[int | None]:
        return [self.tokens.ids[id_] for id_ in ids] if self.tokens else ids

    def prompt_ids(self, record: Record, ids: list[int], interaction: Interaction | None) -> list[int]:
        """Return the reader's tokens for the prompt that the policy has read as `ids`."""
        if self._has_same_format and self.context is None:
            return list(ids)
        tools = interaction.tools if interaction else []
        prompt: Text = record.prompt
        if interaction:
            begun = [message for message in record.prompt[-1:] if is_unfinished(record.prompt)]
            prompt = [*interaction.messages[: interaction.first_turn], *begun]  # type: ignore[list-item]
        prompt = with_tools(self.of_policy, record, tools).as_shortened(prompt)
        formatter = with_tools(self.formatter, record, tools)
        if context := self.context and self.context.render(record.row):
            if formatter.is_chat(prompt):
                prompt = with_opening(record._replace(prompt=prompt), context)
            else:  # A completion continues a plain prompt, so nothing may come between them.
                prompt = f"{context}\n\n{prompt}"
        return formatter.whole_prompt_ids(prompt)

    def _opening_ids(self, record: Record, ids: list[int], opening: Opening) -> list[int]:
        """Like `prompt_ids`, for the request with which an agent has started a sequence."""
        if self._has_same_format and self.context is None:
            return list(ids)
        if opening.tools and self.formatter.family.written_call != self.of_policy.family.written_call:
            raise UserError(
                "The agent offers tools, and the teacher writes tool calls in another form than the policy. "
                "Choose a teacher of the policy's family, or give both models one template with data.chat_template."
            )
        messages = opening.messages
        if context := self.context and self.context.render(record.row):
            messages = with_opening(record._replace(prompt=messages), context)
        return with_tools(self.formatter, record, opening.tools, opening.variables).new_turn_ids(messages)

    def _observation(self, record: Record, episode: Episode, turn: int, last_token: int) -> list[int]:
        """Return the reader's tokens that come before the policy's `turn`."""
        assert episode.interaction is not None and self.tokens is not None
        messages: list[Message] = episode.interaction.messages[episode.interaction.first_turn :]
        places = [place for place, message in enumerate(messages) if message["role"] == "assistant"]
        opening = episode.opening_of(turn) or Opening([], episode.interaction.tools, {})
        formatter = with_tools(self.formatter, record, opening.tools, opening.variables)
        eos_ids = formatter.eos_ids(set(self.tokens.teacher_ends))
        return ids_after(last_token, messages[places[turn - 1] + 1 : places[turn]], formatter, eos_ids)

    def _require_room(self, record: Record, prompt_tokens: int, new_tokens: int) -> None:
        if self.limit and prompt_tokens + new_tokens > self.limit:
            shorten = f", or shorten {self.context.key}" if self.context else ""
            raise record.row.error(
                f"the {self.reader} sees {self.limit} tokens, but its prompt has {prompt_tokens} and a completion may "
                f"have {new_tokens}. Lower data.max_length or sampling.max_new_tokens{shorten}."
            )


def transcribe(
    transcribers: Sequence[Transcriber], played: Sequence[tuple[Prompt, Episode]]
) -> list[list[dict[str, Tokens]]]:
    """Return the transcripts of each sequence of each episode, by their readers."""
    readers = [each.reader for each in transcribers]
    by_episode = ([each(prompt.record, episode) for each in transcribers] for prompt, episode in played)
    return [[dict(zip(readers, read, strict=True)) for read in zip(*own, strict=True)] for own in by_episode]


def _template(context: str | None, reader: str) -> PromptTemplate | None:
    if not context:
        return None
    is_a_sentence = " " in context and not os.path.isfile(context)  # noqa: PTH113 - pathlib raises on a long text
    make = PromptTemplate if is_a_sentence else PromptTemplate.from_setting
    return make(context, f"{reader}.context", writes_null=False)
