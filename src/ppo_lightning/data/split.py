"""Training and validation items, from `data.val` or from a seeded split."""

import heapq
from hashlib import blake2b
from typing import Any, NamedTuple

from ppo_lightning.data.source import DataReader
from ppo_lightning.errors import UserError
from ppo_lightning.seeding import derive_seed

FEW_PROMPTS = 10


class Split(NamedTuple):
    train: list[Any]
    val: list[Any]
    fingerprint: str
    """Of the rows, so that a resumed or evaluated run notices other data."""

    @property
    def held_out(self) -> bool:
        return self.val is not self.train

    def __str__(self) -> str:
        if self.held_out:
            return f"{len(self.train):,} examples to train on, and {len(self.val):,} to validate on"
        return f"{len(self.train):,} examples to train on. Too few to hold any out, so validation uses the same ones"


def read_split(reader: DataReader, seed: int, most_held_out: int) -> Split:
    """Read the data. A prompt's side depends only on the seed and its text, so stages that share a file agree."""
    seed = seed if reader.settings.split_seed is None else reader.settings.split_seed
    items, ranks, all_ranks, digest = [], [], set(), blake2b(digest_size=16)
    for record, examples in reader.examples("data.train"):
        rank = derive_seed(seed, "split", reader.identity(record))
        all_ranks.add(rank)
        items += [example.item for example in examples]
        ranks += [rank] * len(examples)
        digest.update(ascii(record.row.fields).encode())
    if reader.has("data.val"):
        val = []
        for record, examples in reader.examples("data.val"):
            val += [example.item for example in examples]
            digest.update(ascii(record.row.fields).encode())
        return Split(items, val, digest.hexdigest())
    size = reader.settings.val_size
    if size is None:
        size = min(len(all_ranks) // FEW_PROMPTS, most_held_out)
    held_out = set(heapq.nsmallest(size, all_ranks))
    train = [item for item, rank in zip(items, ranks, strict=True) if rank not in held_out]
    val = [item for item, rank in zip(items, ranks, strict=True) if rank in held_out]
    if not train:
        raise UserError(f"data.val_size={size} leaves none of the {len(all_ranks)} prompts to train on. Lower it.")
    return Split(train, train if not val and reader.settings.val_size is None else val, digest.hexdigest())


def read_items(reader: DataReader, key: str) -> list[Any]:
    return [example.item for _, examples in reader.examples(key) for example in examples]
