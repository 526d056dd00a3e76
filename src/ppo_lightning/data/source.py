"""Reading a data source for a stage, with an account of every row."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from tqdm import tqdm

from ppo_lightning.config.groups import DataSettings
from ppo_lightning.data.account import Account
from ppo_lightning.data.chat_logs import join_messages
from ppo_lightning.data.conversations import plain_text
from ppo_lightning.data.examples import Dropped, Example, is_empty, prompt_examples, reward_examples, turns_of
from ppo_lightning.data.formatter import Formatter
from ppo_lightning.data.layouts import Layout, Record
from ppo_lightning.data.readers import files_left_out, find_files, read_rows
from ppo_lightning.data.rows import Row
from ppo_lightning.data.sft import sft_examples
from ppo_lightning.errors import UserError
from ppo_lightning.pretrained import Source

RUN_TOGETHER = re.compile(r"[A-Za-z0-9.,:;!?][A-Za-z]")


class DataReader:
    """Turns the rows of `data.train` and `data.val` into one stage's examples."""

    def __init__(
        self,
        settings: DataSettings,
        model: Source,
        parse: Callable[[Layout, Row], Record],
        encode: Callable[[Record, Formatter], list[Example[Any]]],
        new_tokens: int = 0,
    ) -> None:
        self.settings, self.model, self.new_tokens = settings, model, new_tokens
        self.layout = Layout(settings)
        self._parse, self._encode = partial(parse, self.layout), encode
        self.accounts: list[Account] = []
        self.given: dict[str, list[Row]] = {}
        """Rows that take the place of the files of `data.train` and `data.val`."""

    def has(self, key: str) -> bool:
        return key in self.given or bool(getattr(self.settings, key.removeprefix("data.")))

    @classmethod
    def for_prompts(cls, settings: DataSettings, model: Source, new_tokens: int) -> "DataReader":
        return cls(settings, model, Layout.prompt, prompt_examples, new_tokens)

    @classmethod
    def for_exchanges(cls, settings: DataSettings, model: Source, all_text: bool = False) -> "DataReader":
        return cls(settings, model, Layout.exchange, partial(sft_examples, all_text=all_text))

    @classmethod
    def for_preferences(cls, settings: DataSettings, model: Source) -> "DataReader":
        return cls(settings, model, Layout.preference, reward_examples)

    @cached_property
    def formatter(self) -> Formatter:
        """The format, which the first row decides together with the settings and the tokenizer."""
        first = next(self.records("data.train" if self.has("data.train") or not self.has("data.val") else "data.val"))
        generates, settings = self._encode is not reward_examples, self.settings
        if not generates and not first.prompt and settings.chat_template == "auto":
            settings = replace(settings, chat_template=False)  # A scorer of bare texts gets bare texts in PPO too.
        return Formatter.choose(
            self.model.tokenizer(),
            settings,
            prompt_room(self.model.context(), self.new_tokens),
            asks=first.asks,
            generates=generates,
            template=self.layout.template.text if self.layout.template else None,
        )

    def records(self, key: str) -> Iterator[Record]:
        """Yield the records of `data.train` or `data.val`."""
        source, record = self._source(key), None
        rows = self.given[key] if key in self.given else read_rows(source, key, self.layout.known, self.settings.subset)
        for row in join_messages(iter(rows), self.settings.roles):
            yield (record := self._parse(row))
        if record is None:
            raise UserError(f"{key}={source} has no rows. Give a file with at least one.")

    def examples(self, key: str) -> Iterator[tuple[Record, list[Example[Any]]]]:
        """Yield each record with its examples, which are none if it was dropped. Adds to `accounts`."""
        formatter, source = self.formatter, self._source(key)
        account = Account(source, formatter.format.max_length)
        if key not in self.given:
            account.files, account.files_left_out = len(find_files(source, key)), files_left_out(source, key)
        self.accounts.append(account)
        columns: dict[str, Any] = {}
        for record in tqdm(self.records(key), f"Reading {key}", unit=" rows", delay=2, mininterval=1, leave=False):
            account.read += 1
            columns.update(record.row.fields)
            try:
                examples = self._examples(record)
            except Dropped as reason:
                examples = []
                account.drop(str(reason), record.row.where)
            except UserError as error:
                raise record.row.error(str(error)) from None
            account.truncated += any(example.truncated for example in examples)
            account.split += len(examples) > 1
            self._note_pitfalls(record, account)
            yield record, examples
        account.unused_columns = self.layout.unused(columns)
        if account.dropped.total() == account.read:
            raise UserError(f"{account}\nNo row is left. Check data.columns; ppo-preview shows how rows are read.")

    def _note_pitfalls(self, record: Record, account: Account) -> None:
        has_completion = self._encode is not prompt_examples
        if has_completion and isinstance(record.prompt, str) and not self.formatter.format.chat:
            account.unspaced += bool(RUN_TOGETHER.fullmatch(record.prompt[-1:] + record.completion[:1]))
        texts = (
            plain_text(side.prompt, side.completion * has_completion) for side in (record, record.rejected) if side
        )
        if self.settings.chat_template is not False and (token := self.formatter.special_in(" ".join(texts))):
            account.special += 1
            account.first_special = account.first_special or f"{token} in {record.row.where}"

    def _examples(self, record: Record) -> list[Example[Any]]:
        low, high = self.settings.min_prompt_tokens, self.settings.max_prompt_tokens
        records = turns_of(record) if self.settings.every_turn else [record]
        if low or high:
            sizes = [len(self.formatter.whole_prompt_ids(record.prompt)) for record in records]
            records = [
                record for record, size in zip(records, sizes, strict=True) if (low or 0) <= size <= (high or size)
            ]
            if not records:
                raise Dropped(
                    f"a prompt under {low} tokens" if sizes[-1] < (low or 0) else f"a prompt over {high} tokens"
                )
        return [example for record in records for example in self._encode(record, self.formatter)]

    def _source(self, key: str) -> str:
        if key in self.given:
            return key
        if not (source := self.settings.train if key == "data.train" else self.settings.val):
            raise UserError(f"{key} is not set. Give a file, a folder or a Hub data set.")
        return source


def prompt_room(context: int | None, new_tokens: int) -> int | None:
    """Return how many tokens of the model's context are left beside `new_tokens`."""
    if context is None:
        return None
    if context - new_tokens < 2:
        raise UserError(
            f"sampling.max_new_tokens={new_tokens} leaves no room for a prompt in the model's {context} tokens. "
            "Lower it."
        )
    return context - new_tokens


def identity(record: Record) -> str:
    """Return what keeps rows on one side of a split: their prompt or, without one, their text."""
    return record.completion if is_empty(record.prompt) else str(record.prompt)
