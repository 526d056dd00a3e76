"""The one way from a prompt and a completion to text and tokens, in every stage."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from ppo_lightning.config.groups import DataSettings
from ppo_lightning.data.conversations import Message, Text, as_messages, message, plain_chat_template
from ppo_lightning.data.layouts import Record
from ppo_lightning.errors import UserError
from ppo_lightning.sequences import shared_length


@dataclass(frozen=True)
class TextFormat:
    """All that decides a model's input, beside its tokenizer. Checkpoints and reward models store it."""

    chat: bool
    """Whether a plain prompt is a user's turn. A list of messages always goes through `chat_template`."""
    chat_template: str
    max_length: int | None
    template: str | None = None
    """The `data.template` that built the prompts."""


class Formatter:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, text_format: TextFormat) -> None:
        self.tokenizer, self.format = tokenizer, text_format
        self.opening, self.closing = _added_tokens(tokenizer)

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
    ) -> "Formatter":
        """Pick the format for data whose prompts do or do not `ask`, and a model that `generates` or scores."""
        has_template = bool(tokenizer.chat_template) and settings.chat_template is not False
        if has_template:
            chat_template = tokenizer.get_chat_template()
        else:
            opening, closing = ("".join(tokenizer.convert_ids_to_tokens(ids)) for ids in _added_tokens(tokenizer))
            turn_end, closing = (tokenizer.eos_token or "", "") if generates else ("", closing)
            chat_template = plain_chat_template(settings.roles, opening, turn_end, closing)
        chat = has_template or asks if settings.chat_template == "auto" else settings.chat_template
        max_length = min(filter(None, (settings.max_length, context)), default=None)
        return cls(tokenizer, TextFormat(chat, chat_template, max_length, template))

    def is_chat(self, prompt: Text) -> bool:
        return bool(prompt) and (self.format.chat or not isinstance(prompt, str))

    def prompt_text(self, prompt: Text) -> str:
        return self.render(as_messages(prompt), for_reply=True) if self.is_chat(prompt) else str(prompt or "")

    def whole_prompt_ids(self, prompt: Text) -> list[int]:
        text = self.prompt_text(prompt)
        return self.encode(text) if self.is_chat(prompt) else self.plain_ids(text)

    def prompt_ids(self, prompt: Text) -> tuple[list[int], bool]:
        """Return the tokens to sample after, and whether they were cut. Old turns go first, then the start."""
        ids = self.whole_prompt_ids(prompt)
        if self.fits(ids):
            return ids, False
        if self.is_chat(prompt):
            ids = self.encode(self.render(self._latest_turns(as_messages(prompt)), for_reply=True))
        return self.truncate(ids, len(ids)), True

    def conversation(self, record: Record) -> list[Message]:
        # The space after `Assistant:` is the format's own.
        return [*as_messages(record.prompt), message("assistant", record.completion.removeprefix(" "))]

    def scored_ids(self, record: Record, focus: int | None = None) -> tuple[list[int], bool]:
        """Return a reward model's input, and whether it was cut. The cut is around `focus`, or the prompt's end."""
        ids = self.whole_ids(record)
        if self.fits(ids):
            return ids, False
        if focus is None:
            focus = shared_length(self.whole_prompt_ids(record.prompt), ids)
        return self.truncate(ids, focus), True

    def whole_ids(self, record: Record) -> list[int]:
        """Return the tokens that the tokenizer or its chat template gives for prompt and completion, uncut."""
        if self.is_chat(record.prompt):
            return self.encode(self.render(self.conversation(record)))
        return self.plain_ids(self.prompt_text(record.prompt) + record.completion) + self.closing

    def render(self, messages: list[Message], for_reply: bool = False) -> str:
        try:
            return self.tokenizer.apply_chat_template(
                messages, chat_template=self.format.chat_template, tokenize=False, add_generation_prompt=for_reply
            )
        except TemplateError as error:
            raise UserError(
                f"The model's chat template refuses this conversation ({error}). "
                "Mend it, or set data.chat_template=false."
            ) from None

    def encode(self, text: str) -> list[int]:
        """Return the tokens of `text`, with none added."""
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def plain_ids(self, text: str) -> list[int]:
        """Return the tokens of `text` after the tokenizer's opening ones, which are never doubled."""
        ids = self.encode(text)
        return ids if ids[: len(self.opening)] == self.opening else self.opening + ids

    def decode(self, ids: Sequence[int], after: Sequence[int] = (), special: bool = True) -> str:
        """Return the text of `ids`. Some tokenizers drop a text's first space, unless told what it comes `after`."""
        before, whole = (
            self.tokenizer.decode(
                [*after[-4:], *more], skip_special_tokens=not special, clean_up_tokenization_spaces=False
            )
            for more in ((), ids)
        )
        return whole[shared_length(before, whole) :]

    def fits(self, ids: Sequence[int]) -> bool:
        return self.format.max_length is None or len(ids) <= self.format.max_length

    def truncate(self, ids: list[int], focus: int) -> list[int]:
        """Return `ids` cut to fit, within the tokenizer's opening and closing tokens."""
        head, start, end, tail = self.kept(ids, focus)
        return ids[:head] + ids[start:end] + ids[tail:]

    def kept(self, ids: list[int], focus: int) -> tuple[int, int, int, int]:
        """Return the bounds of what is kept: `[:head]`, `[start:end]` and `[tail:]`.

        What follows `focus` matters most. What precedes it loses its start, but keeps a quarter of the room.
        """
        head = len(self.opening) if ids[: len(self.opening)] == self.opening else 0
        tail = len(ids) - (len(self.closing) if ids[len(ids) - len(self.closing) :] == self.closing else 0)
        room = (self.format.max_length or len(ids)) - head - (len(ids) - tail)
        focus = min(max(focus, head), tail)
        start = max(head, focus - max(room - (tail - focus), room // 4, 1))
        return head, start, min(start + room, tail), tail

    def special_in(self, text: str) -> str | None:
        """Return the first special token that `text` spells out."""
        return found[0] if (found := self._special_tokens.search(text)) else None

    @cached_property
    def _special_tokens(self) -> re.Pattern[str]:
        tokens = [token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special]
        return re.compile("|".join(map(re.escape, tokens)) or "(?!)")

    @cached_property
    def turn_end_id(self) -> int | None:
        """The special token with which the chat template closes the assistant's turn, if it has one."""
        text = self.render([message("user", "?"), message("assistant", "\N{SECTION SIGN}")])
        special = {id_ for id_, token in self.tokenizer.added_tokens_decoder.items() if token.special}
        return next((id_ for id_ in self.encode(text.rpartition("\N{SECTION SIGN}")[2]) if id_ in special), None)

    def eos_ids(self, of_model: set[int]) -> set[int]:
        """Return every token that ends a completion: the model's, the tokenizer's and, in a chat, the template's."""
        ids = {self.tokenizer.eos_token_id, self.turn_end_id if self.format.chat else None}
        return of_model | {id_ for id_ in ids if id_ is not None}

    def _latest_turns(self, messages: list[Message]) -> list[Message]:
        """Return the system message and as many of the last exchanges as fit, or the very last if none does."""
        system = [turn for turn in messages[:1] if turn["role"] == "system"]
        starts = [index for index, turn in enumerate(messages) if turn["role"] == "user"]
        kept = None
        for start in reversed(starts):
            longer = system + messages[start:]
            if kept and not self.fits(self.encode(self.render(longer, for_reply=True))):
                break
            kept = longer
        return kept or messages


def _added_tokens(tokenizer: PreTrainedTokenizerBase) -> tuple[list[int], list[int]]:
    """Return the tokens that `tokenizer(text)` puts before and after a text."""
    encoded = tokenizer("a", return_special_tokens_mask=True)
    ids, added = encoded["input_ids"], encoded["special_tokens_mask"]
    text = [index for index, flag in enumerate(added) if not flag]
    return (ids[: text[0]], ids[text[-1] + 1 :]) if text else (ids, [])
