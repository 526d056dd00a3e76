"""From a batch's prompts to the KV cache that decoding starts from."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers.cache_utils import DynamicLayer

from ppo_lightning.models.body import Body
from ppo_lightning.sequences import PASS_COST, padded_groups


class Prefilled(NamedTuple):
    hidden: Tensor
    """After each prompt's last token, [rows, width]."""
    mask: Tensor
    """[rows, tokens], 0 on the left padding."""
    cache: Any


def prefill(body: Body, prompts: Sequence[Sequence[int]], new_tokens: int, device: torch.device) -> Prefilled:
    """Feed each distinct prompt once, however many rows share it."""
    numbers = {prompt: number for number, prompt in enumerate(dict.fromkeys(map(tuple, prompts)))}
    rows = [torch.tensor(body.prefixed(list(prompt)), device=device) for prompt in numbers]
    hidden, mask, cache = _by_length(body, rows, new_tokens) if body.has_plain_cache else _in_slices(body, rows)
    if len(rows) == len(prompts):
        return Prefilled(hidden, mask, cache)
    copies = torch.tensor([numbers[tuple(prompt)] for prompt in prompts], device=device)
    cache.reorder_cache(copies)
    return Prefilled(hidden[copies], mask[copies], cache)


def _by_length(body: Body, rows: list[Tensor], new_tokens: int) -> Prefilled:
    """Feed prompts of like length together, and line their keys and values up in a cache with room to grow."""
    mask, states, layers = _left_padded(rows)[1], dict[int, Tensor](), list[RoomyLayer]()
    for group in padded_groups([len(row) for row in rows], body.max_tokens, PASS_COST):
        hidden, cache = body.step(*_left_padded([rows[row] for row in group]), None)
        states |= zip(group, hidden.clone(), strict=True)
        layers = layers or [RoomyLayer(layer, len(rows), mask.shape[1], new_tokens) for layer in cache.layers]
        for layer, own in zip(layers, cache.layers, strict=True):
            layer.keys[group, :, -own.keys.shape[2] :] = own.keys
            layer.values[group, :, -own.keys.shape[2] :] = own.values
    cache.layers = layers
    return Prefilled(torch.stack([states[row] for row in range(len(rows))]), mask, cache)


def _in_slices(body: Body, rows: list[Tensor]) -> Prefilled:
    """The plain way, which suits any cache: all rows together, in slices within the token budget."""
    (ids, mask), width, cache = _left_padded(rows), max(body.max_tokens // len(rows), 1), None
    for start in range(0, ids.shape[1], width):
        hidden, cache = body.step(ids[:, start : start + width], mask[:, : start + width], cache)
    return Prefilled(hidden, mask, cache)


def _left_padded(rows: list[Tensor]) -> tuple[Tensor, Tensor]:
    ones = [torch.ones_like(row) for row in rows]
    return pad_sequence(rows, True, padding_side="left"), pad_sequence(ones, True, padding_side="left")


class RoomyLayer(DynamicLayer):
    """One block's keys and values, [rows, heads, tokens, width]. transformers' own copies them all for every token."""

    def __init__(self, like: DynamicLayer, rows: int, tokens: int, room: int) -> None:
        super().__init__()
        self.__dict__.update(vars(like))
        self._stores = [x.new_empty(rows, x.shape[1], tokens + room, x.shape[3]) for x in (like.keys, like.values)]
        self._show(tokens)
        self.keys.zero_()  # Padding is masked, but must be finite.
        self.values.zero_()

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        start = self.keys.shape[2]
        self._show(start + keys.shape[2])
        self.keys[:, :, start:], self.values[:, :, start:] = keys, values
        return self.keys, self.values

    def reorder_cache(self, rows: Tensor) -> None:
        keys, values = self.keys[rows], self.values[rows]
        self._stores = [
            x[: len(rows)] if len(rows) <= len(x) else x.new_empty(len(rows), *x.shape[1:]) for x in self._stores
        ]
        self._show(keys.shape[2])
        self.keys[:], self.values[:] = keys, values

    def _show(self, tokens: int) -> None:
        self.keys, self.values = (store[:, :, :tokens] for store in self._stores)
