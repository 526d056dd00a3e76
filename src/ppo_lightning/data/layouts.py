"""Recognising which columns hold what, and turning a row into the record that a stage needs."""

import math
import re
import unicodedata
from collections.abc import Iterator
from typing import Any, NamedTuple

from ppo_lightning.config.groups import DataSettings
from ppo_lightning.data.conversations import SPEAKER_KEYS, Message, Text, is_transcript, message, read_messages
from ppo_lightning.data.rows import MISSING, Row, lookup, plain_name
from ppo_lightning.data.templates import PromptTemplate
from ppo_lightning.sequences import shared_length

ASKING = ("instruction", "question", "user_input", "query")
"""Prompt columns that hold something said to the model, and not the start of a text."""
NAMES = {
    "prompt": ("prompt", *ASKING, "input"),
    "completion": ("completion", "output", "response", "answer"),
    "conversation": ("messages", "conversations", "conversation"),
    "text": ("text", "sentence"),
    "score": ("score", "reward", "label", "rating"),
    "chosen": ("chosen",),
    "rejected": ("rejected",),
}


class Record(NamedTuple):
    """A prompt and what follows it. Text without a prompt has an empty one."""

    row: Row
    prompt: Text
    completion: str = ""
    asks: bool = False
    """Whether the prompt is a turn in a conversation."""
    score: float | None = None
    rejected: "Record | None" = None
    """In a pair, the side that this one was chosen over."""


class Layout:
    """Reads the parts of a row, from the columns that the user named or else from those that it recognises."""

    def __init__(self, settings: DataSettings) -> None:
        self.roles = settings.roles
        self.columns = {part: name for part, name in vars(settings.columns).items() if name}
        self.template = PromptTemplate.from_setting(settings.template) if settings.template else None
        named = [*self.columns.values(), *(self.template.fields if self.template else ())]
        self.known = {name for names in (*NAMES.values(), SPEAKER_KEYS) for name in names}
        self.known |= {plain_name(part) for name in named for part in (name, name.partition(".")[0])}
        self._found: dict[tuple[str, ...], dict[str, str]] = {}

    def prompt(self, row: Row) -> Record:
        """Return what a policy is to continue."""
        if record := self._prompt(row):
            return record
        if self._has(row, "conversation"):
            return self._last_turn(row, "", self._get(row, "conversation"), keep_question=True)
        if self.is_pair(row):
            return self._pair(row)[0]
        if self._has(row, "text"):
            return Record(row, self._text(row, "text"))
        raise self._lacks(row, "prompt")

    def exchange(self, row: Row) -> Record:
        """Return a prompt with its completion. Of a pair, that is the chosen side."""
        record = self._prompt(row)
        if self._has(row, "completion"):
            if record is None and "completion" not in self.columns:
                if not self._has(row, "text"):
                    raise self._lacks(row, "prompt")
                record = Record(row, self._text(row, "text"))
            return self._complete(record or Record(row, ""), "completion")
        if self._has(row, "conversation"):
            return self._last_turn(row, "", self._get(row, "conversation"))
        if self.is_pair(row):
            return self._pair(row)[0]
        if self._has(row, "text"):
            return self._complete(record or Record(row, ""), "text")
        if record and not isinstance(whole := self._get(row, "prompt"), str) and not self.template:
            return self._last_turn(row, "", whole)
        raise self._lacks(row, "completion")

    def judgement(self, row: Row) -> Record:
        """Return a pair, or else an exchange with its score."""
        if self.is_pair(row):
            chosen, rejected = self._pair(row)
            return chosen._replace(rejected=rejected)
        score = self._score(row)
        return self.exchange(row)._replace(score=score)

    def has_score(self, row: Row) -> bool:
        return self._has(row, "score") and lookup(row.fields, self._columns(row)["score"]) is not MISSING

    def score_column(self, row: Row) -> str | None:
        return self._columns(row).get("score")

    def is_pair(self, row: Row) -> bool:
        is_single = bool({"score", "completion"} & self.columns.keys()) and "chosen" not in self.columns
        return not is_single and (self._has(row, "chosen") or self._has(row, "rejected"))

    def _pair(self, row: Row) -> tuple[Record, Record]:
        """Return the chosen and the rejected side."""
        record = self._prompt(row)
        if record is None and self._has(row, "conversation"):
            record = Record(row, self._text(row, "conversation"), asks=True)
        chosen, rejected = self._text(row, "chosen"), self._text(row, "rejected")
        if isinstance(chosen, str) and isinstance(rejected, str) and (record is None or is_transcript(chosen)):
            cut = _end_of_prompt(chosen, rejected)
            record = Record(row, chosen[:cut], asks=is_transcript(chosen))
            return record._replace(completion=chosen[cut:]), record._replace(completion=rejected[cut:])
        record = record or Record(row, "")
        return self._complete(record, "chosen"), self._complete(record, "rejected")

    def _score(self, row: Row) -> float | None:
        """Return the row's score, or None if its cell is empty."""
        value = self._get(row, "score")
        if value is None or (isinstance(value, str) and not value.strip()):
            return None
        if isinstance(value, str):
            value = unicodedata.normalize("NFKC", value).replace("\N{MINUS SIGN}", "-")
        # A decimal comma, unless it could as well separate thousands.
        has_comma = isinstance(value, str) and re.fullmatch(r"\s*-?(0,\d+|\d+,(?!\d{3}\s*$)\d+)\s*", value)
        try:
            score = float(value.replace(",", ".") if has_comma else value)
        except (TypeError, ValueError, OverflowError):
            score = math.nan
        if not math.isfinite(score):
            raise row.error(f"the score {value!r} is not a plain number. Write it like 1234.5, or leave it empty.")
        return score

    def _prompt(self, row: Row) -> Record | None:
        if self.template:
            return Record(row, self.template.render(row))
        if not self._has(row, "prompt"):
            return None
        prompt, column = self._text(row, "prompt"), plain_name(self._columns(row)["prompt"])
        if not isinstance(prompt, str):
            return self._last_turn(row, "", prompt, keep_question=True)
        if column in ("instruction", "user_input"):
            prompt = self._alpaca(row, prompt)
        return Record(row, prompt, asks=column in ASKING or is_transcript(prompt))

    def _alpaca(self, row: Row, instruction: str) -> Text:
        extra, system, history = (lookup(row.fields, name) for name in ("input", "system", "history"))
        if extra not in (MISSING, None) and str(extra).strip():
            instruction += f"\n\n{extra}"
        before = [message("system", system)] if isinstance(system, str) and system else []
        if history not in (MISSING, None, "", "[]"):
            before += _history(history, row)
        return [*before, message("user", instruction)] if before else instruction

    def _complete(self, record: Record, part: str) -> Record:
        completion = self._text(record.row, part)
        if isinstance(completion, str):
            return record._replace(completion=completion)
        return self._last_turn(record.row, record.prompt, completion)

    def _last_turn(self, row: Row, prompt: Text, turns: Any, keep_question: bool = False) -> Record:
        """Split a conversation at the assistant's last turn or, with `keep_question`, after a user's closing one."""
        if not isinstance(turns, list):
            raise row.error("the conversation is not a list of messages. Save it as JSON, or set data.columns.")
        messages = read_messages(turns, self.roles, row)
        if prompt and messages and messages[0]["role"] == "assistant":
            messages = [*([message("user", prompt)] if isinstance(prompt, str) else prompt), *messages]
        replies = [index for index, turn in enumerate(messages) if turn["role"] == "assistant"]
        if not replies or (keep_question and replies[-1] < len(messages) - 1):
            return Record(row, messages, asks=True)
        return Record(row, messages[: replies[-1]], messages[replies[-1]]["content"], asks=True)

    def _text(self, row: Row, part: str) -> Text:
        value = self._get(row, part)
        if isinstance(value, list | dict):
            return read_messages(value if isinstance(value, list) else [value], self.roles, row)
        return "" if value is None else str(value)

    def _get(self, row: Row, part: str) -> Any:
        value = lookup(row.fields, self._columns(row)[part]) if self._has(row, part) else MISSING
        if value is MISSING:
            raise self._lacks(row, part)
        return value

    def _has(self, row: Row, part: str) -> bool:
        return part in self._columns(row)

    def _columns(self, row: Row) -> dict[str, str]:
        if (names := tuple(row.fields)) not in self._found:
            taken = {plain_name(name) for name in self.columns.values()}
            free = {plain_name(name): name for name in names if plain_name(name) not in taken}
            found = {part: free[name] for part in NAMES for name in reversed(NAMES[part]) if name in free}
            self._found[names] = found | self.columns
        return self._found[names]

    def _lacks(self, row: Row, part: str) -> Exception:
        found = ", ".join(row.fields) or "nothing"
        if part in self.columns:
            return row.error(f"data.columns.{part}={self.columns[part]} is not there (found: {found}). Name another.")
        unused = [name for name in row.fields if name not in self._columns(row).values()]
        other = " For pairs, set data.columns.chosen and data.columns.rejected." if part == "score" else ""
        return row.error(
            f"there is no {part} column (found: {found}). Set data.columns.{part}={next(iter(unused), 'NAME')}, "
            f"or whichever column holds it.{other}"
        )


def _history(history: Any, row: Row) -> Iterator[Message]:
    if not isinstance(history, list) or any(not isinstance(pair, list) or len(pair) != 2 for pair in history):
        raise row.error("history is not a list of [question, answer] pairs. Mend it.")
    for question, answer in history:
        yield from (message("user", str(question)), message("assistant", str(answer)))


def _end_of_prompt(chosen: str, rejected: str) -> int:
    """Return where two whole texts part: after their last shared `Assistant:`, else before the word that differs."""
    shared = chosen[: shared_length(chosen, rejected)]
    if is_transcript(shared):
        return shared.rindex("\n\nAssistant:") + len("\n\nAssistant:")
    return max(shared.rfind(" "), shared.rfind("\n"), 0)
