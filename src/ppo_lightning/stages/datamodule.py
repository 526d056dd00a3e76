"""The one DataModule, for every stage."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from datetime import date
from typing import Any

from lightning import LightningDataModule

from ppo_lightning.checkpoints.data_state import SPLIT_VERSION, DataState, as_split_by, source_states
from ppo_lightning.config.groups import DataSettings
from ppo_lightning.config.paths import listed
from ppo_lightning.config.ppo import MixSettings
from ppo_lightning.config.sources import RunData, naming_source, with_source_keys
from ppo_lightning.config.stage_base import StageConfig
from ppo_lightning.data.mixture import joined_formatter, joined_split
from ppo_lightning.data.order import MixedOrder, Order
from ppo_lightning.data.reader import DataReader
from ppo_lightning.data.rows import Row
from ppo_lightning.data.sources.readers import rows_of
from ppo_lightning.data.split import Split, read_split
from ppo_lightning.errors import UserError
from ppo_lightning.pretrained.source import Source
from ppo_lightning.seeding import derive_seed
from ppo_lightning.stages.spec import spec_of
from ppo_lightning.text.sequences import Tokens

log = logging.getLogger(__name__)

VALIDATION_BATCH = 64


class DataModule(LightningDataModule):
    """Reads, formats and splits the data of the stage that `config` describes.

    `train` and `val`, if given, take the place of `config.data.train` and `.val`. They are strings, dicts or lists of
    messages, in a list or a `datasets.Dataset`. With `data.sources`, each is a dict of such rows by source.
    """

    def __init__(
        self, config: StageConfig, train: Iterable[Any] | None = None, val: Iterable[Any] | None = None
    ) -> None:
        super().__init__()
        if not isinstance(config, StageConfig):
            raise UserError(f"DataModule got a {type(config).__name__} as its config. Write DataModule(config, rows).")
        self.config = config
        given = {"data.train": train, "data.val": val}
        self._rows: dict[str, dict[str, list[Row]]] = {name: {} for name in config.data.by_source}
        for key, rows in given.items():
            for name, own in _by_source(rows, key, config.data).items():
                self._rows[name][key] = rows_of(own, with_source_keys(key, name))
        self._is_read = False
        self._today = date.today().isoformat()
        self._split_version = SPLIT_VERSION
        self.mix: Split | None = None

    def setup(self, stage: str) -> None:
        if self._is_read or stage == "predict":
            return
        config = self.config
        spec = spec_of(config.stage)
        module: Any = self.trainer.lightning_module if self.trainer else None
        splits = {}
        formatters = {}
        for name, reader in spec.readers(config, getattr(module, "source", None)).items():
            reader = replace(reader, given=self._rows[name], today=self._today)
            if hasattr(module, "adapt_reader"):
                reader = module.adapt_reader(reader)
            with naming_source(name):
                splits[name] = self._read_split(reader)
            formatters[name] = reader.formatter
            for counts in reader.row_counts:
                log.info("%s", with_source_keys(str(counts), name))
        self.split = joined_split(splits)
        self.formatter = joined_formatter(formatters)
        self.order = self._order(full_batches=spec.samples_in_training)
        log.info("%s", self.split)
        if mix := spec.mix(config):
            self.mix = self._read_mix(mix, reader.model)
        self._is_read = True

    def describe(self) -> dict[str, str]:
        """Return the data's lines of the description that a run prints when it starts."""
        sources = self.config.data.sources or {}
        lines = {}
        for name, data in self.config.data.by_source.items():
            is_given = "data.train" in self._rows[name]
            rows = "the rows that were passed in" if is_given else ", ".join(listed(data.train or ""))
            line = f"{rows}, with {len(self.split.parts.get(name, self.split).train):,} examples to train on"
            if sources:
                share = sources[name].weight / sum(source.weight for source in sources.values())
                line += f", in {100 * share:.3g}% of the draws"
            lines[f"data {name}".strip()] = line
        return lines

    def batch(self, step: int) -> list[Any]:
        """Return the examples of a step, counted from 0."""
        return [self.split.train[row] for row in self.order.batch(step)]

    def mix_batch(self, size: int, update: int) -> list[Tokens]:
        """Return the rows of the supervised mix for one of the whole run's updates, counted from 0."""
        assert self.mix is not None
        order = Order(len(self.mix.train), size, derive_seed(self.config.seed, "mix"), full_batches=True)
        return [self.mix.train[row] for row in order.batch(update)]

    def spare_batch(self, number: int) -> list[Any]:
        """Return a batch for resampling. It has a separate order, so that later steps still get the same prompts."""
        order = replace(self.order, seed=derive_seed(self.config.seed, "spare"))
        return [self.split.train[row] for row in order.batch(number)]

    def _order(self, full_batches: bool) -> Order:
        config = self.config
        plain = len(self.split.train), config.rows_per_step, config.seed, full_batches
        if not config.data.sources:
            return Order(*plain)
        sizes = tuple(len(part.train) for part in self.split.parts.values())
        return MixedOrder(*plain, sizes, tuple(source.weight for source in config.data.sources.values()))

    def _read_split(self, reader: DataReader) -> Split:
        as_split = as_split_by(self._split_version, reader)
        return read_split(reader, self.config.seed, self.config.most_held_out, as_split)

    def _read_mix(self, mix: MixSettings, model: Source) -> Split:
        reader = DataReader.for_exchanges(
            DataSettings(train=mix.train, max_length=mix.max_length, split_seed=self.config.data.split_seed), model
        )
        reader = replace(reader, today=self._today)
        try:
            split = self._read_split(reader)
        except UserError as error:
            raise UserError(str(error).replace("data.train", "mix.train")) from None
        log.info("%s", reader.row_counts[0])
        return split

    def train_dataloader(self) -> "Loader":
        def next_batch(_: int) -> list[Any]:
            assert self.trainer is not None
            return self.batch(self.trainer.global_step)

        return Loader(self.order.steps(epochs=1), next_batch)

    def val_dataloader(self) -> "Loader":
        starts = range(0, len(self.split.val), VALIDATION_BATCH)
        return Loader(len(starts), lambda index: self.split.val[starts[index] : starts[index] + VALIDATION_BATCH])

    def predict_dataloader(self) -> "Loader":
        """Return one batch with all of `data.train`. It is empty if that is a file, which the module then reads."""
        return Loader(1, lambda _: [row for rows in self._rows.values() for row in rows.get("data.train", [])])

    def transfer_batch_to_device(self, batch: Any, device: Any, dataloader_idx: int) -> Any:
        """Leave a batch as it is. It holds no tensor: the scoring pass makes them, one micro-batch at a time."""
        return batch

    def state(self) -> DataState:
        """Return the data's state for a checkpoint. The module stores it, so that one migration covers everything."""
        return DataState(
            fingerprint=self.split.fingerprint,
            examples=len(self.split.train),
            mix=self.mix.fingerprint if self.mix else None,
            today=self._today,
            split_version=self._split_version,
            sources=source_states(self.split, self.formatter),
        )

    def read_as(self, stored: DataState) -> None:
        """Use the checkpoint's date in chat templates, and hold out the same prompts as its run did."""
        uses_the_date = self._is_read and (self.mix is not None or self._formats_the_date)
        reads_otherwise = stored.split_version != self._split_version or (uses_the_date and stored.today != self._today)
        self._today = stored.today
        self._split_version = stored.split_version
        if self._is_read and reads_otherwise:  # Lightning sets a DataModule up before it opens the checkpoint.
            held_by_the_module = self.formatter
            self._is_read = False
            self.setup("fit")
            held_by_the_module.format = self.formatter.format
            held_by_the_module.sources = self.formatter.sources
            self.formatter = held_by_the_module

    @property
    def _formats_the_date(self) -> bool:
        return any(each.format.today for each in (self.formatter, *self.formatter.sources.values()))

    def resume(self, stored: DataState) -> None:
        """Read the data as the checkpoint's run did, and refuse it if its rows have changed."""
        self.read_as(stored)
        changed = stored.changed_source(self.split, self.mix, self.config.data)
        if changed and not self.config.allow_changes:
            raise UserError(
                f"{changed} has other rows than the checkpoint was trained on. Restore them, or set allow_changes=true."
            )
        for name, now in source_states(self.split, self.formatter).items():
            if stored.sources.get(name, now)["chat"] != now["chat"] and not self.config.allow_changes:
                raise UserError(
                    f"data.sources.{name}.chat_template differs from the checkpoint's. "
                    "Give the settings in the run's config.yaml, or set allow_changes=true."
                )
        if stored.is_read_differently:
            log.warning("%s", stored.notice(self.split))


def _by_source(rows: Any, key: str, data: RunData) -> Mapping[str, Any]:
    """Return rows that were passed in Python under the names of their sources."""
    if rows is None:
        return {}
    if not data.sources:
        return {"": rows}
    if not isinstance(rows, Mapping) or rows.keys() - data.sources.keys():
        raise UserError(
            f"With data.sources, {key.removeprefix('data.')}= takes a dict of rows by source. "
            f"Give it only these keys: {', '.join(data.sources)}."
        )
    return rows


@dataclass
class Loader:
    """Makes each batch only when it is asked for. Lightning does not read ahead in a loader that has a length."""

    length: int
    batch: Callable[[int], list[Any]]

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[list[Any]]:
        return map(self.batch, range(self.length))

    # These two methods tell Lightning that the loader can resume. It has no state, as the step decides the batch.
    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        pass
