"""Recognising which columns hold what, and turning a row into the record that a stage needs."""

import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from ppo_lightning.config.groups import DataSettings
from ppo_lightning.data.cells import is_blank, read_history, read_score, read_text
from ppo_lightning.data.conversations import SPEAKER_KEYS, Text, is_transcript, message, read_messages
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
    ids: Sequence[int] = ()
    """Of a sampled completion, for a user's function that asks for them."""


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
        self._used = set(self.template.fields if self.template else ())

    def unused(self, columns: Iterable[str]) -> list[str]:
        """Return those of `columns` that have gone into no record so far."""
        used = {plain_name(part) for name in self._used for part in (name, name.partition(".")[0])}
        return [name for name in columns if plain_name(name) not in used]

    def prompt(self, row: Row) -> Record:
        """Return what a policy is to continue."""
        if record := self._prompt(row):
            return record
        if self._has(row, "conversation"):
            return self._conversation(row, keep_question=True)
        if self.is_pair(row):
            return self._pair(row)[0]
        if self._has(row, "text"):
            return Record(row, self._text(row, "text"))
        raise self._lacks(row, "prompt")

    def exchange(self, row: Row) -> Record:
        """Return a prompt with its completion. Of a pair, that is the chosen side."""
        record = self._prompt(row)
        if self._has(row, "completion"):
            if record is None and self._has(row, "conversation"):
                record = self._conversation(row, keep_question=True)
                if record.completion and "completion" not in self.columns:
                    return record
            if record is None and "completion" not in self.columns:
                if not self._has(row, "text"):
                    raise self._lacks(row, "prompt")
                record = Record(row, self._text(row, "text"))
            return self._complete(record or Record(row, ""), "completion")
        if self._has(row, "conversation"):
            return self._conversation(row)
        if self.is_pair(row):
            return self._pair(row)[0]
        if self._has(row, "text"):
            return _without_echo(self._complete(record or Record(row, ""), "text"))[0]
        if record and not isinstance(whole := self._get(row, "prompt"), str) and not self.template:
            return self._last_turn(row, "", whole)
        raise self._lacks(row, "completion")

    def preference(self, row: Row) -> Record:
        """Return a pair, or else an exchange with its score."""
        if self.is_pair(row):
            chosen, rejected = self._pair(row)
            return chosen._replace(rejected=rejected)
        score = read_score(self._get(row, "score"), row)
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
            border = _end_of_prompt(chosen, rejected)
            record = Record(row, chosen[:border], asks=is_transcript(chosen))
            return record._replace(completion=chosen[border:]), record._replace(completion=rejected[border:])
        record = record or Record(row, "")
        better, worse = _without_echo(self._complete(record, "chosen"), self._complete(record, "rejected"))
        return better, worse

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
        if column in ASKING:
            prompt = self._under_system(row, prompt)
        return Record(row, prompt, asks=column in ASKING or is_transcript(prompt))

    def _alpaca(self, row: Row, instruction: str) -> Text:
        extras = (self._companion(row, name) for name in ("input", "context"))
        instruction += "".join(f"\n\n{extra}" for extra in extras if extra is not None)
        history = read_history(self._companion(row, "history"), row)
        return [*history, message("user", instruction)] if history else instruction

    def _under_system(self, row: Row, prompt: Text) -> Text:
        system = self._companion(row, "system") or self._companion(row, "system_prompt")
        turns = [message("user", prompt)] if isinstance(prompt, str) else prompt
        if system is None or not turns or turns[0]["role"] == "system":
            return prompt
        return [message("system", str(system)), *turns]

    def _conversation(self, row: Row, keep_question: bool = False) -> Record:
        record = self._last_turn(row, "", self._get(row, "conversation"), keep_question)
        return record._replace(prompt=self._under_system(row, record.prompt))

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
        return read_text(self._get(row, part), self._columns(row)[part], part, self.roles, row)

    def _companion(self, row: Row, name: str) -> Any:
        """Return the value of a column that a layout may have, or None."""
        self._used.add(name)
        return None if is_blank(value := lookup(row.fields, name)) else value

    def _get(self, row: Row, part: str) -> Any:
        value = lookup(row.fields, self._columns(row)[part]) if self._has(row, part) else MISSING
        if value is MISSING:
            raise self._lacks(row, part)
        self._used.add(self._columns(row)[part])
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


def _without_echo(*sides: Record) -> list[Record]:
    """Take the prompt off completions that all begin with it, as in files that hold whole texts beside it."""
    prompt = sides[0].prompt
    if not isinstance(prompt, str) or not all(side.completion.startswith(prompt) for side in sides):
        return list(sides)
    rests = [side.completion.removeprefix(prompt) for side in sides]
    splits_a_word = any(re.fullmatch("[A-Za-z0-9]{2}", prompt[-1:] + rest[:1]) for rest in rests)
    return list(sides) if splits_a_word else [s._replace(completion=x) for s, x in zip(sides, rests, strict=True)]


def _end_of_prompt(chosen: str, rejected: str) -> int:
    """Return where two whole texts part: after their last shared `Assistant:`, else before the word that differs."""
    shared = chosen[: shared_length(chosen, rejected)]
    if is_transcript(shared):
        return shared.rindex("\nAssistant:") + len("\nAssistant:")
    return max(shared.rfind(" "), shared.rfind("\n"), 0)
