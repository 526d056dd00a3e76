"""The one way from a prompt and a completion to text and tokens, in every stage."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, field, replace
from datetime import date
from functools import partial
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase

from ppo_lightning.config.groups import DataSettings
from ppo_lightning.errors import UserError
from ppo_lightning.pretrained.source import check_embedded
from ppo_lightning.text.chat_template import ChatTemplate, unread_variables, with_defaults
from ppo_lightning.text.conversations import (
    Message,
    Text,
    as_messages,
    conversation,
    plain_chat_template,
    without_fields,
)
from ppo_lightning.text.escaping import Escaper, unescaped
from ppo_lightning.text.family import Family
from ppo_lightning.text.jinja import text_or_file
from ppo_lightning.text.sequences import shared_length
from ppo_lightning.text.shortening import TooLong, shortened
from ppo_lightning.text.tools import written_out

SAVED_VARIABLES = "chat_template_kwargs"
"""The key in an export's tokenizer_config.json for the variables that it was trained with."""


@dataclass(frozen=True)
class TextFormat:
    """Everything that decides a model's input, apart from its tokenizer. Checkpoints and reward models store it."""

    chat: bool
    """Whether a plain prompt is a user's turn. A list of messages always goes through `chat_template`."""
    chat_template: str
    max_length: int | None
    template: str | None = None
    """The `data.template` that built the prompts."""
    variables: dict[str, Any] = field(default_factory=dict)
    """The chat template's variables, such as `enable_thinking`."""
    today: str | None = None
    """The date that the chat template sees, if it asks for one."""


class Formatter:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, text_format: TextFormat, is_literal: bool = False) -> None:
        """With `is_literal`, the data is formatted already, so the text of a special token becomes that token."""
        self.tokenizer = tokenizer
        self.format = text_format
        self.is_literal = is_literal
        self.sources: Mapping[str, Formatter] = {}
        """The formatter of each of a run's `data.sources`."""
        self.family = Family(
            ChatTemplate(tokenizer, text_format.chat_template, text_format.variables, text_format.today)
        )
        self.escaper = Escaper(self.family)
        self.opening, self.closing = _added_tokens(tokenizer)
        check_embedded(tokenizer, self.opening + self.closing)

    @classmethod
    def choose(
        cls,
        tokenizer: PreTrainedTokenizerBase,
        settings: DataSettings,
        context: int | None,
        *,
        asks: bool = False,
        generates: bool = True,
        template: str | None = None,
        today: str | None = None,
    ) -> "Formatter":
        """Pick the format. `asks` means that prompts are users' requests. `generates` is False for a reward model."""
        setting = settings.chat_template
        has_template = bool(tokenizer.chat_template) and setting is not False
        if isinstance(setting, str) and setting != "auto":
            chat_template = text_or_file(setting, "data.chat_template")
        elif has_template:
            chat_template = tokenizer.get_chat_template()
        else:
            opening, closing = ("".join(tokenizer.convert_ids_to_tokens(ids)) for ids in _added_tokens(tokenizer))
            turn_end, closing = (tokenizer.eos_token or "", "") if generates else ("", closing)
            chat_template = plain_chat_template(settings.roles, opening, turn_end, closing)
        chat = (has_template or asks) if setting == "auto" else bool(setting)
        max_length = min(filter(None, (settings.max_length, context)), default=None)
        variables = _variables(tokenizer, chat_template, settings.chat_template_kwargs or {})
        today = (today or date.today().isoformat()) if "strftime_now" in chat_template else None
        text_format = TextFormat(chat, chat_template, max_length, template, variables, today)
        return cls(tokenizer, text_format, is_literal=setting is False)

    @property
    def template(self) -> ChatTemplate:
        escaper = None if self.is_literal else self.escaper
        return ChatTemplate(
            self.tokenizer, self.format.chat_template, self.format.variables, self.format.today, escaper
        )

    def of_source(self, name: str) -> "Formatter":
        return self.sources.get(name, self)

    def with_variables(self, variables: Mapping[str, Any]) -> "Formatter":
        """Return the formatter for a row that has its own variables, leaving out any that the template cannot read."""
        if not variables:
            return self
        read = without_fields(variables, *unread_variables(self.format.chat_template, variables))
        formatter = copy(self)
        formatter.format = replace(self.format, variables=self.format.variables | read)
        return formatter

    def save_tokenizer(self, folder: Path) -> None:
        """Save the tokenizer with this format, so that whoever loads the model next prompts it as it was trained."""
        tokenizer = self.tokenizer
        chat_template = self.format.chat_template
        if self.format.variables:
            tokenizer.init_kwargs[SAVED_VARIABLES] = self.format.variables
            chat_template = with_defaults(chat_template, self.format.variables)
        if self.format.chat and not (tokenizer.chat_template and tokenizer.get_chat_template() == chat_template):
            tokenizer.chat_template = chat_template
        tokenizer.save_pretrained(folder)

    def is_chat(self, prompt: Text) -> bool:
        return bool(prompt) and (self.format.chat or not isinstance(prompt, str))

    def escaped(self, text: str) -> str:
        """Return a plain text for `encode`. Special tokens that `data.template` itself writes are not escaped."""
        return text if self.is_literal else self.escaper.text(text, unless_in=self.format.template or "")

    def escaped_prompt(self, prompt: Text) -> str:
        return self.template.prompt(as_messages(prompt)) if self.is_chat(prompt) else self.escaped(str(prompt or ""))

    def prompt_text(self, prompt: Text) -> str:
        return unescaped(self.escaped_prompt(prompt))

    def whole_prompt_ids(self, prompt: Text) -> list[int]:
        text = self.escaped_prompt(prompt)
        return self.encode(text) if self.is_chat(prompt) else self.plain_ids(text)

    def new_turn_ids(self, messages: list[Message]) -> list[int]:
        """Return the tokens after which the assistant starts a new turn, even if the last message is its own."""
        return self.encode(self.template.render(messages, add_generation_prompt=True))

    def prompt_ids(self, prompt: Text) -> tuple[list[int], bool]:
        """Return a prompt's tokens, and whether it was truncated. Its oldest turns are removed first."""
        ids = self.whole_prompt_ids(prompt)
        if self.fits(ids):
            return ids, False
        if self.is_chat(prompt):
            return self.whole_prompt_ids(self._within(prompt, self.format.max_length or 0)), True
        return self.truncate(ids, len(ids)), True

    def as_shortened(self, prompt: Text) -> Text:
        """Return the part of a prompt that `prompt_ids` keeps."""
        ids, is_truncated = self.prompt_ids(prompt)
        if not is_truncated:
            return prompt
        if self.is_chat(prompt):
            return self._within(prompt, self.format.max_length or 0)
        return self.decode(ids[len(self.opening) :])

    def leaving_room(self, prompt: Text, completion: int) -> list[Message]:
        """Return a chat's prompt, shortened to leave room for `completion` tokens.

        The prompt keeps a quarter of the room or, if its system message needs more, up to three quarters.
        """
        limit = self.format.max_length or 0
        with suppress(TooLong):
            return self._within(prompt, max(limit - completion, limit // 4))
        return self._within(prompt, limit - min(completion, limit // 4))

    def _within(self, prompt: Text, room: int) -> list[Message]:
        return shortened(as_messages(prompt), lambda messages: len(self.whole_prompt_ids(messages)), room)

    def scored_ids(self, prompt: Text, reply: Message) -> tuple[list[int], bool]:
        """Return a reward model's input, and whether it was truncated. The prompt and the reply each keep their end."""
        ids = self.whole_ids(prompt, reply)
        if self.fits(ids):
            return ids, False
        border = shared_length(self.whole_prompt_ids(prompt), ids)
        if not self.is_chat(prompt):
            head, start, end, tail = self.truncation_bounds(ids, border)
            border = min(max(border, start), end)
            return ids[:head] + ids[start:border] + ids[tail - (end - border) :], True
        prompt = self.leaving_room(prompt, len(ids) - border)
        ids = self.whole_ids(prompt, reply)
        border = shared_length(self.whole_prompt_ids(prompt), ids)
        excess = max(len(ids) - (self.format.max_length or 0), 0)
        return ids[:border] + ids[border + excess :], True

    def whole_ids(self, prompt: Text, reply: Message) -> list[int]:
        """Return the tokens that the tokenizer or its chat template gives for a whole prompt and its reply."""
        if self.is_chat(prompt):
            return self.encode(self.template.render(conversation(prompt, reply)))
        return self.plain_ids(self.escaped(str(prompt or "") + written_out(reply))) + self.closing

    def encode(self, text: str, is_continued: bool = False) -> list[int]:
        """Return the tokens of a text that is rendered or escaped, with none added."""
        ids = self.escaper.encode(text, is_continued)
        check_embedded(self.tokenizer, ids)
        return ids

    def plain_ids(self, text: str) -> list[int]:
        """Return the tokens of `text`, preceded by the tokenizer's opening tokens, such as BOS, unless it has them."""
        ids = self.encode(text)
        return ids if ids[: len(self.opening)] == self.opening else self.opening + ids

    def decode(self, ids: Sequence[int], after: Sequence[int] = (), special: bool = True) -> str:
        """Return the text of `ids`. Some tokenizers drop a text's first space, unless told what it comes `after`."""
        decode = partial(self.tokenizer.decode, skip_special_tokens=not special, clean_up_tokenization_spaces=False)
        before = decode([*after[-4:]])
        whole = decode([*after[-4:], *ids])
        return whole[shared_length(before, whole) :]

    def fits(self, ids: Sequence[int]) -> bool:
        return self.format.max_length is None or len(ids) <= self.format.max_length

    def truncate(self, ids: list[int], focus: int) -> list[int]:
        """Return `ids` truncated to fit. The tokenizer's opening and closing tokens stay."""
        head, start, end, tail = self.truncation_bounds(ids, focus)
        return ids[:head] + ids[start:end] + ids[tail:]

    def truncation_bounds(self, ids: list[int], focus: int) -> tuple[int, int, int, int]:
        """Return `head, start, end, tail`, such that `ids[:head] + ids[start:end] + ids[tail:]` fits.

        The tokens from `focus` on matter most. The earlier tokens lose their start, but keep a quarter of the room.
        """
        head = len(self.opening) if ids[: len(self.opening)] == self.opening else 0
        tail = len(ids) - (len(self.closing) if ids[len(ids) - len(self.closing) :] == self.closing else 0)
        room = (self.format.max_length or len(ids)) - head - (len(ids) - tail)
        focus = min(max(focus, head), tail)
        start = max(head, focus - max(room - (tail - focus), room // 4, 1))
        return head, start, min(start + room, tail), tail

    def unwritten_ids(self, eos_ids: set[int]) -> set[int]:
        """Return the end-of-turn, header and padding tokens, which are removed from a turn's text. `<think>` is not."""
        ends = {*eos_ids, self.tokenizer.pad_token_id} & self.family.special_ids
        return ends | self.family.turn_markers if self.format.chat else ends

    def eos_ids(self, of_model: set[int]) -> set[int]:
        """Return every token that ends a completion: the model's, the tokenizer's and, in a chat, the template's."""
        of_template = (self.family.reply_end, self.family.call_end) if self.format.chat else ()
        return of_model | {id_ for id_ in (self.tokenizer.eos_token_id, *of_template) if id_ is not None}


def _variables(tokenizer: PreTrainedTokenizerBase, chat_template: str, given: dict[str, Any]) -> dict[str, Any]:
    """Return the variables that the model was trained with, overridden by those `given`."""
    if unread := unread_variables(chat_template, given):
        raise UserError(
            f"The chat template in use takes no variable {unread[0]}. Remove it from data.chat_template_kwargs."
        )
    saved = tokenizer.init_kwargs.get(SAVED_VARIABLES) or {}
    return without_fields(saved, *unread_variables(chat_template, saved)) | given


def _added_tokens(tokenizer: PreTrainedTokenizerBase) -> tuple[list[int], list[int]]:
    """Return the tokens that `tokenizer(text)` puts before and after a text."""
    encoded = tokenizer("a", return_special_tokens_mask=True)
    ids = encoded["input_ids"]
    text = [index for index, is_added in enumerate(encoded["special_tokens_mask"]) if not is_added]
    return (ids[: text[0]], ids[text[-1] + 1 :]) if text else (ids, [])
