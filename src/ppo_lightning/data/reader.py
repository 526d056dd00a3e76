"""Reading a data source for a stage, and counting the rows that are read, truncated and dropped."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from datetime import date
from functools import cached_property, partial
from itertools import chain, islice
from typing import Any, Literal

from tqdm import tqdm

from ppo_lightning.config.envs import EnvSettings, makes_prompts
from ppo_lightning.config.groups import DataSettings, Location, new_tokens_within
from ppo_lightning.data.counts import RowCounts
from ppo_lightning.data.examples import (
    Dropped,
    Example,
    episode_examples,
    is_empty,
    prompt_examples,
    reward_examples,
    turns_of,
)
from ppo_lightning.data.layouts.chat_logs import join_messages
from ppo_lightning.data.layouts.layout import Layout
from ppo_lightning.data.layouts.pitfalls import Pitfalls
from ppo_lightning.data.parallel import count_workers, ordered_map
from ppo_lightning.data.record import Record
from ppo_lightning.data.rows import MISSING, Incomplete, Row, is_blank, lookup
from ppo_lightning.data.selection import FIRST_ROWS, completed, filtered
from ppo_lightning.data.sft import sft_examples
from ppo_lightning.data.sources.folders import files_left_out, find_files
from ppo_lightning.data.sources.hub import with_split
from ppo_lightning.data.sources.readers import read_rows
from ppo_lightning.errors import UserError
from ppo_lightning.pretrained.source import Source
from ppo_lightning.text.chat_template import unread_variables
from ppo_lightning.text.conversations import as_messages, bare_prompt
from ppo_lightning.text.formatter import Formatter
from ppo_lightning.text.replies import Unwritable
from ppo_lightning.text.shortening import TooLong

log = logging.getLogger(__name__)

Encoder = Callable[[Record, Formatter], list[Example[Any]]]


@dataclass(frozen=True)
class DataReader:
    """Turns the rows of `data.train` and `data.val` into one stage's examples."""

    settings: DataSettings
    model: Source
    reads: Literal["prompt", "episode", "exchange", "preference", "pair"]
    """The method of `Layout` that makes a record of a row."""
    new_tokens: int = 0
    encode: Encoder | None = None
    """Makes a record's examples. The default depends on `reads`."""
    all_text: bool = False
    """Whether an exchange's prompt is trained too."""
    for_adapter: bool = False
    """Whether an adapter is trained. It must learn to stop at the tokens in its base model's generation config."""
    today: str = field(default_factory=lambda: date.today().isoformat())
    """The date that a chat template sees. A resumed run keeps the date on which it began."""
    given: dict[str, list[Row]] = field(default_factory=dict)
    """Rows that take the place of the files of `data.train` and `data.val`."""
    row_counts: list[RowCounts] = field(default_factory=list, init=False)
    """One for each call of `examples`."""

    @classmethod
    def for_prompts(
        cls, settings: DataSettings, model: Source, new_tokens: int, env: EnvSettings | None = None
    ) -> "DataReader":
        """Return a reader of prompts. Rows may lack a prompt if an environment's `reset` or an agent can give one."""
        if env is not None and env.kind != "none" and settings.chat_template == "auto":
            settings = replace(settings, chat_template=True)
        return cls(settings, model, "episode" if makes_prompts(env) else "prompt", new_tokens)

    @classmethod
    def for_exchanges(
        cls, settings: DataSettings, model: Source, all_text: bool = False, for_adapter: bool = False
    ) -> "DataReader":
        return cls(settings, model, "exchange", all_text=all_text, for_adapter=for_adapter)

    @classmethod
    def for_preferences(cls, settings: DataSettings, model: Source) -> "DataReader":
        return cls(settings, model, "preference")

    def has(self, key: str) -> bool:
        return key in self.given or bool(getattr(self.settings, key.removeprefix("data.")))

    @cached_property
    def layout(self) -> Layout:
        return Layout(self.settings, is_chat=False)  # Until the first rows have decided the format.

    @cached_property
    def formatter(self) -> Formatter:
        """The formatter, chosen from the settings, the tokenizer and the first complete row."""
        generates = self.reads != "preference"
        if generates:
            self.model.require_a_decoder()
        records = self.records("data.train" if self.has("data.train") or not self.has("data.val") else "data.val")
        first = next(records)
        if not first.prompt and self.layout.prompt_column(first.row):
            first = next((record for record in islice(records, FIRST_ROWS) if record.prompt), first)
        settings = self.settings
        if not generates and not first.prompt and settings.chat_template == "auto":
            settings = replace(settings, chat_template=False)  # So that PPO gives it bare texts too.
        formatter = Formatter.choose(
            self.model.tokenizer(),
            settings,
            prompt_room(self._context(), self.new_tokens),
            asks=first.asks,
            generates=generates,
            template=self.layout.template.text if self.layout.template else None,
            today=self.today,
        )
        formatter.is_literal = self.settings.chat_template is False
        self.layout.is_chat = formatter.format.chat
        return formatter

    @cached_property
    def encoder(self) -> Encoder:
        if self.encode:
            return self.encode
        if self.reads == "exchange":
            stops = self.model.plain_stops() if self.for_adapter else set()
            return partial(sft_examples, all_text=self.all_text, stops=stops)
        if self.reads == "preference":
            return reward_examples
        return episode_examples if self.reads == "episode" else prompt_examples

    def source(self, key: str) -> Location:
        """Return what `data.train` or `data.val` names. A Hub data set gets the name of its split."""
        if key in self.given:
            return key
        source = self.settings.train if key == "data.train" else self.settings.val
        if not source:
            raise UserError(f"{key} is not set. Give a file, a folder or a Hub data set.")
        return source if find_files(source, key) else with_split(str(source), key, self.settings.subset)

    def records(self, key: str) -> Iterator[Record]:
        """Yield the records of those rows of `data.train` or `data.val` that have what the stage needs."""
        read = (record for _, record in self._read(key, RowCounts(self.source(key))))
        return (record for record in read if isinstance(record, Record))

    def new_counts(self, key: str) -> RowCounts:
        """Add the counts of `data.train` or `data.val` to `row_counts`, as they are before any row is read."""
        counts = RowCounts(self.source(key), self.formatter.format.max_length)
        if key not in self.given:
            files = find_files(counts.source, key)
            counts.files = len(files)
            counts.files_left_out = files_left_out(counts.source, files)
        self.row_counts.append(counts)
        return counts

    def examples(self, key: str) -> Iterator[tuple[Record, list[Example[Any]]]]:
        """Yield each record with its examples, which are none if it was dropped. Adds to `row_counts`."""
        counts = self.new_counts(key)
        pitfalls = Pitfalls(
            has_completion=self.reads not in ("prompt", "episode"), heeds_weights=self.reads == "exchange"
        )
        columns: dict[str, Any] = {}
        records = (self._admitted(row, read) for row, read in self._read(key, counts))
        # A row from Python may hold an object that must not be copied to another process.
        encoded = ordered_map(self._encoded, records, 1 if key in self.given else count_workers())
        progress = tqdm(encoded, f"Reading {key}", unit=" rows", delay=2, mininterval=1, leave=False)
        for record, (examples, reason) in progress:
            row = record.row
            counts.read += 1
            columns.update(row.fields)
            if reason:
                counts.dropped.add(reason, row.where)
            else:
                notes = [*record.notes, *(note for example in examples for note in example.notes)]
                with _naming(row):
                    notes += pitfalls.notes(record, examples, self.formatter.with_variables(record.variables))
                for note in dict.fromkeys(notes):
                    counts.notes.add(note, row.where)
            counts.truncated += any(example.truncated for example in examples)
            counts.split += len(examples) > 1
            yield record, examples
        counts.unused_columns = self.layout.unused(columns)
        counts.unused_fields = pitfalls.unused_fields
        if counts.dropped.total() == counts.read:
            raise UserError(f"{counts}\nNo row is left. Check data.columns; ppo-preview shows how rows are read.")

    def record_of(self, row: Row) -> Record:
        return getattr(self.layout, self.reads)(row)

    def identity(self, record: Record) -> str:
        """Return the key by which rows are held out together: their prompt or, without one, their text."""
        if self.reads == "episode":
            return ascii(record.row.fields)  # Any column may set the environment's task.
        prompt = record.prompt if record.split_by is None else record.split_by
        return record.completion if is_empty(prompt) else str(bare_prompt(prompt))

    def question(self, record: Record) -> str:
        """Return the key by which two sources' rows are the same. Unlike `identity`, it does not depend on layout."""
        prompt = record.prompt if record.split_by is None else record.split_by
        if self.reads == "episode" or is_empty(prompt):
            return self.identity(record)
        turns = as_messages(bare_prompt(prompt))
        return "\n".join(str(turn["content"]).strip() for turn in turns if turn["role"] != "system")

    def _context(self) -> int | None:
        if not self.new_tokens:
            return self.model.context()
        within = self.model.sampling_context()
        if within != self.model.context():
            log.info(
                "Prompt and completion stay within %d tokens. Past that, this model's LongRoPE changes the "
                "probabilities of the tokens that it has already sampled.",
                within,
            )
        return within

    def _read(self, key: str, counts: RowCounts) -> Iterator[tuple[Row, Record | Incomplete]]:
        in_files = read_rows(counts.source, key, self.layout.known, self.settings.subset)
        kept = filtered(self.given.get(key, in_files), self.settings.filter, counts)
        rows = join_messages(kept, self.settings.roles)
        first = list(islice(rows, FIRST_ROWS))
        if not first:
            raise UserError(f"{key}={counts.source} has no rows. Give a file with at least one.")
        named = ((row, self.layout.prompt_column(row)) for row in first)
        column = next((name for row, name in named if name and not is_blank(lookup(row.fields, name))), None)
        return completed(chain(first, rows), partial(self._record, column))

    def _record(self, column: str | None, row: Row) -> Record:
        """Read a row, and flag it if `column`, which holds the prompt in the first rows, is empty in this row."""
        record = self.record_of(row)
        if column is None or not is_blank(value := lookup(row.fields, column)):
            return record
        is_left_to_reset = self.reads == "episode" and isinstance(value, str)
        if value is not MISSING and self.layout.prompt_column(row) == column and not is_left_to_reset:
            return record._replace(flaw=f"no {column}")
        return record.noting(f"nothing in {column}, unlike other rows, and are read from their other columns alone")

    def _admitted(self, row: Row, read: Record | Incomplete) -> Record:
        """Return the record with its chat template variables, or with the flaw for which it is dropped."""
        record = read if isinstance(read, Record) else Record(row, "", flaw=read.reason)
        if record.flaw:
            return record
        with _naming(row):
            if self.reads == "exchange" and (false_label := self.layout.false_label(row)):
                return record._replace(flaw=f"a false {false_label}")
            variables = self.layout.variables(row, with_tools=self.reads != "episode")
        is_chat = self.formatter.is_chat(record.prompt)
        for name in unread_variables(self.formatter.format.chat_template if is_chat else "", variables):
            record = record.noting(f"{name} in chat_template_kwargs, which no chat template reads")
        return record._replace(variables=variables)

    def _encoded(self, record: Record) -> tuple[list[Example[Any]], str]:
        """Return a record's examples, or why it is dropped. This may run in a worker, and so must change nothing."""
        if record.flaw:
            return [], record.flaw
        try:
            with _naming(record.row):
                return self._examples(record, self.formatter.with_variables(record.variables)), ""
        except Dropped as reason:
            return [], str(reason)

    def _examples(self, record: Record, formatter: Formatter) -> list[Example[Any]]:
        """Return the examples of a row's records. If every record is dropped, raise `Dropped` with the last reason."""
        records = turns_of(record) if self.settings.every_turn else [record, *record.others]
        examples = []
        reasons = []
        for part in records:
            try:
                self._check_size(part, formatter)
                examples += self.encoder(part, formatter)
            except (Dropped, Unwritable) as reason:
                reasons.append(str(reason))
            except TooLong:
                reasons.append("a system message or tools that leave the prompt no room; raise data.max_length")
        if not examples:
            raise Dropped(reasons[-1])
        notes = tuple(f"a part that is dropped for {reason}" for reason in reasons)
        return [examples[0]._replace(notes=examples[0].notes + notes), *examples[1:]]

    def _check_size(self, record: Record, formatter: Formatter) -> None:
        low = self.settings.min_prompt_tokens
        high = self.settings.max_prompt_tokens
        size = len(formatter.whole_prompt_ids(record.prompt)) if low or high else 0
        if low and size < low:
            raise Dropped(f"a prompt under {low} tokens")
        if high and size > high:
            raise Dropped(f"a prompt over {high} tokens")


@contextmanager
def _naming(row: Row) -> Iterator[None]:
    """Put the row's place before the message of any `UserError`."""
    try:
        yield
    except UserError as error:
        raise error if str(error).startswith(row.where) else row.error(str(error)) from None


def prompt_room(context: int | None, new_tokens: int) -> int | None:
    """Return how many tokens of the model's context are left for a prompt after `new_tokens` are reserved."""
    if context is None:
        return None
    new_tokens = new_tokens_within(context, new_tokens)
    if context - new_tokens < 2:
        raise UserError(
            f"sampling.max_new_tokens={new_tokens} leaves no room for a prompt in the model's {context} tokens. "
            "Lower it."
        )
    return context - new_tokens
