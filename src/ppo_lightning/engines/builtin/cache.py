"""The KV cache of the rows that are being decoded: preallocated where the model allows it, else transformers' own."""

from bisect import bisect
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from ppo_lightning.hardware.transfers import upload
from ppo_lightning.kernels.attention import Call
from ppo_lightning.kernels.cached_attention import Masked, OwnLengths
from ppo_lightning.kernels.tree import CACHED, Tree
from ppo_lightning.kernels.tree_attention import TreeLayout
from ppo_lightning.models.backbone import Backbone
from ppo_lightning.text.sequences import Rows, packed_groups, shared_length, sharing_groups

Layers = dict[int, tuple[Tensor, Tensor]]
"""Each block's keys and values, [slots, heads, capacity, width]."""


class PreallocatedCache:
    """A slot for each row, in which token n is at place n. A slot can be filled again while the others decode."""

    refills = True
    reader: type[Masked | OwnLengths] = Masked

    def __init__(self, backbone: Backbone, slots: int, capacity: int) -> None:
        def store(heads: int, width: int, dtype: torch.dtype) -> Tensor:
            # Attention reads past a row's end, and its mask would not stop a NaN there.
            return torch.zeros(slots, heads, capacity, width, dtype=dtype, device=backbone.device)

        self.backbone = backbone
        self.layers: Layers = {
            layer: (
                store(shape.heads, shape.key_width, shape.dtype),
                store(shape.heads, shape.value_width, shape.dtype),
            )
            for layer, shape in backbone.attention_shapes.items()
        }
        self._prompts: dict[int, tuple[int, ...]] = {}
        """The tokens in each slot. A finished row's prompt stays until the slot is filled again."""

    def prefill(self, slots: Sequence[int], rows: Rows) -> None:
        """Put each row into its slot. A cached prefix is copied, and a prefix that several rows share is fed once."""
        self._fill(slots, rows, sharing_groups(rows, self.backbone.placement.budget.max_tokens))

    def extend(self, slots: Sequence[int], rows: Rows) -> None:
        """Like `prefill`, for rows that mostly begin with what their slots hold."""
        pairs = zip(slots, rows, strict=True)
        added = [max(len(row) - shared_length(self._prompts[slot], tuple(row)), 1) for slot, row in pairs]
        self._fill(slots, rows, packed_groups(added, self.backbone.placement.budget.max_tokens))

    def note_held(self, rows: Mapping[int, tuple[int, ...]]) -> None:
        """Record the tokens that these slots hold after decoding."""
        self._prompts |= rows

    def clear(self) -> None:
        torch._foreach_zero_(self._stores())
        self._prompts = {}

    def grow(self, capacity: int) -> None:
        for layer, (keys, values) in self.layers.items():
            room = (0, 0, 0, capacity - keys.shape[2])
            self.layers[layer] = pad(keys, room), pad(values, room)

    def add_slots(self, count: int) -> None:
        room = (0, 0, 0, 0, 0, 0, 0, count)
        for layer, (keys, values) in self.layers.items():
            self.layers[layer] = pad(keys, room), pad(values, room)

    def keep(self, slots: Sequence[int]) -> None:
        """Make these the first slots, in this order, and forget the others."""
        if moves := [(source, target) for target, source in enumerate(slots) if source != target]:
            sources, targets = upload(moves, self.backbone.device).T
            for store in self._stores():
                store[targets] = store[sources]
        self._prompts = {target: self._prompts[slot] for target, slot in enumerate(slots) if slot in self._prompts}

    def view(self, rows: int, length: int) -> "CacheView":
        """Return the part that a decode step works on: the first `rows` slots, and `length` tokens of each."""
        layers = {
            layer: (keys[:rows].detach(), values[:rows].detach()) for layer, (keys, values) in self.layers.items()
        }
        return CacheView(layers, torch.arange(length, device=self.backbone.device), self.reader)

    def _fill(self, slots: Sequence[int], rows: Rows, groups: list[list[int]]) -> None:
        for group in groups:
            group_slots = [slots[row] for row in group]
            group_rows = [tuple(rows[row]) for row in group]
            tree = Tree(group_rows, cached=self._copy_known_prefixes(group_slots, group_rows))
            if tree.ids:
                self.backbone.feed_tree(_PrefillLayout(tree, group_slots, self.layers, self.backbone))
            self._prompts |= zip(group_slots, group_rows, strict=True)

    def _copy_known_prefixes(self, slots: Sequence[int], rows: Sequence[tuple[int, ...]]) -> list[int]:
        """Copy each row's longest cached prefix to the row's slot. Return the lengths of the prefixes."""
        held = sorted((prompt, slot) for slot, prompt in self._prompts.items())
        lengths = []
        copies = list[tuple[int, int, int]]()
        for target, row in zip(slots, rows, strict=True):
            place = bisect(held, (row, 0))
            neighbours = held[max(place - 1, 0) : place + 1]
            length, source = max(((shared_length(prompt, row), slot) for prompt, slot in neighbours), default=(0, 0))
            lengths.append(length)
            there = shared_length(self._prompts.get(target, ()), row)
            copies += [(source, target, position) for position in range(there, length)]
        if copies:
            sources, targets, positions = upload(copies, self.backbone.device).T
            for store in self._stores():
                store[targets, :, positions] = store[sources, :, positions]
        return lengths

    def _stores(self) -> list[Tensor]:
        return [store for stores in self.layers.values() for store in stores]


class FlashCache(PreallocatedCache):
    """The same cache, of which a decode step reads only each row's own tokens."""

    reader = OwnLengths


class CacheView(NamedTuple):
    layers: Layers
    places: Tensor
    """The positions that attention reads: 0, 1, 2 and so on."""
    reader: type[Masked | OwnLengths]

    def feed(self, backbone: Backbone, tokens: Tensor, positions: Tensor) -> Tensor:
        """Add a token [rows] to each slot at its position [rows], and return its hidden state [rows, width]."""
        # A finished row may lie past `places`. It must still see something, or its softmax would be NaN.
        last_seen = positions.clamp(max=self.places.shape[0] - 1)
        shapes = [(shape.heads, shape.window) for shape in backbone.attention_shapes.values()]
        most_heads = max(heads for heads, _ in shapes)
        slots, heads = (torch.arange(size, device=tokens.device) for size in (tokens.shape[0], most_heads))
        layout = _DecodeLayout(self.layers, slots, heads, positions, self.reader.of(last_seen, self.places, shapes))
        return backbone.feed(tokens[:, None], positions[:, None], layout)[:, 0]


class _DecodeLayout(NamedTuple):
    layers: Layers
    slots: Tensor
    heads: Tensor
    """The indices of the key heads: 0, 1, 2 and so on."""
    positions: Tensor
    reader: Masked | OwnLengths

    def attend(self, call: Call) -> Tensor:
        keys, values = self.layers[call.layer]
        # Given a slice between two indices, CUDA's deterministic kernel would copy the whole cache.
        place = self.slots[:, None], self.heads[: keys.shape[1]], self.positions[:, None]
        keys[place] = call.key[:, :, 0]
        values[place] = call.value[:, :, 0]
        # Query heads that share a key head go together, so that keys are read once and never copied.
        query = call.query[:, :, 0].unflatten(1, (keys.shape[1], -1))
        return self.reader.attend(query, keys, values, call).flatten(1, 2)[:, None]


class _PrefillLayout(TreeLayout):
    """Writes the tree's keys and values into its rows' slots, and reads each branch's whole row from there."""

    def __init__(self, tree: Tree, slots: Sequence[int], layers: Layers, backbone: Backbone) -> None:
        super().__init__(tree, backbone.device, backbone.varlen)
        rows = zip(slots, tree.places, strict=True)
        written = [(slot, *token) for slot, places in rows for token in enumerate(places) if token[1] != CACHED]
        read = [(slots[row], position) for row, shared, added in tree.branches for position in range(shared + added)]
        self._layers = layers
        self._written = upload(written, self.device).T
        self._read = upload(read, self.device).T

    def rows_seen(self, call: Call) -> tuple[Tensor, Tensor]:
        keys, values = self._layers[call.layer]
        slots, positions, places = self._written
        for store, new in ((keys, call.key), (values, call.value)):
            store[slots, :, positions] = new[0].transpose(0, 1).index_select(0, places)
        slots, positions = self._read
        return keys[slots, :, positions], values[slots, :, positions]


class GrowingCache:
    """The fallback: the model's own cache, over rows that are padded on the left and start together."""

    refills = False

    def __init__(self, backbone: Backbone, slots: int, capacity: int) -> None:
        self.backbone = backbone
        self._cache: Any = None

    def prefill(self, slots: Sequence[int], rows: Rows) -> None:
        """Feed each distinct row once, all together in slices within the token budget."""
        backbone = self.backbone
        numbers = {row: number for number, row in enumerate(dict.fromkeys(map(tuple, rows)))}
        ids = pad_sequence([torch.tensor(row, dtype=torch.long) for row in numbers], True, padding_side="left")
        positions = torch.arange(ids.shape[1]) - torch.tensor([[ids.shape[1] - len(row)] for row in numbers])
        ids, positions, self._mask = upload(torch.stack([ids, positions.clamp(min=0), positions >= 0]), backbone.device)
        # A state-space model can continue from its cache only one token at a time.
        width = max(backbone.placement.budget.max_tokens // len(ids) if backbone.has_attention else ids.shape[1], 1)
        for start in range(0, ids.shape[1], width):
            new = slice(start, start + width)
            mask = self._mask[:, : start + width]
            self._cache = backbone.step(ids[:, new], mask, positions[:, new], self._cache)[1]
        if len(numbers) < len(rows):
            self.keep([numbers[tuple(row)] for row in rows])

    def keep(self, slots: Sequence[int]) -> None:
        rows = upload(slots, self.backbone.device)
        self._mask = self._mask[rows]
        if self._cache is not None:
            self._cache.reorder_cache(rows)

    def view(self, rows: int, length: int) -> "GrowingCache":
        return self

    def feed(self, backbone: Backbone, tokens: Tensor, positions: Tensor) -> Tensor:
        self._mask = pad(self._mask, (0, 1), value=1)
        hidden, self._cache = backbone.step(tokens[:, None], self._mask, positions[:, None], self._cache)
        return hidden


class NoCache:
    """The last resort, for a model whose own cache is not exact: a full pass over each row for every token."""

    refills = False

    def __init__(self, backbone: Backbone, slots: int, capacity: int) -> None:
        self._rows: list[list[int]] = []

    def prefill(self, slots: Sequence[int], rows: Rows) -> None:
        self._rows = [list(row) for row in rows]

    def keep(self, slots: Sequence[int]) -> None:
        self._rows = [self._rows[slot] for slot in slots]

    def view(self, rows: int, length: int) -> "NoCache":
        return self

    def feed(self, backbone: Backbone, tokens: Tensor, positions: Tensor) -> Tensor:
        fed = zip(self._rows, tokens.tolist(), positions.tolist(), strict=True)
        rows = self._rows = [[*row[:position], token] for row, token, position in fed]
        at_once = max(backbone.placement.budget.max_tokens // max(map(len, rows)), 1)
        parts = (rows[start : start + at_once] for start in range(0, len(rows), at_once))
        return torch.cat([backbone.hidden(part, [[len(row) - 1] for row in part]) for part in parts])
