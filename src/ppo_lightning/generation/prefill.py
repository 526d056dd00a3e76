"""From a batch's prompts to the KV cache that decoding starts from."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers.cache_utils import DynamicLayer

from ppo_lightning.kernels.tree import Tree
from ppo_lightning.models.backbone import Backbone


class Prefilled(NamedTuple):
    hidden: Tensor
    """After each prompt's last token, [rows, width]."""
    mask: Tensor
    """[rows, tokens], 0 on the left padding."""
    cache: Any


def prefill(backbone: Backbone, prompts: Sequence[Sequence[int]], new_tokens: int, device: torch.device) -> Prefilled:
    """Feed each distinct prompt once, however many rows share it."""
    numbers = {prompt: number for number, prompt in enumerate(dict.fromkeys(map(tuple, prompts)))}
    rows = [backbone.prefixed(prompt) for prompt in numbers]
    ids = pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_side="left").to(device)
    starts = torch.tensor([ids.shape[1] - len(row) for row in rows], device=device)
    mask = (torch.arange(ids.shape[1], device=device) >= starts[:, None]).long()
    hidden, cache = (
        _in_trees(backbone, rows, new_tokens) if backbone.takes_trees else _in_slices(backbone, ids, mask, new_tokens)
    )
    if len(rows) == len(prompts):
        return Prefilled(hidden, mask, cache)
    copies = torch.tensor([numbers[tuple(prompt)] for prompt in prompts], device=device)
    cache.reorder_cache(copies)
    return Prefilled(hidden[copies], mask[copies], cache)


def _in_trees(backbone: Backbone, rows: Sequence[Sequence[int]], new_tokens: int) -> tuple[Tensor, Any]:
    """Feed prompts without padding, and line their keys and values up in a cache with room to grow."""
    longest, states, layers = max(map(len, rows)), dict[int, Tensor](), list[RoomyLayer]()
    for group in backbone.groups(rows):
        tree = Tree([rows[row] for row in group], backbone.model.device)
        hidden, cache = backbone.feed(tree, use_cache=True)
        # The padding, which is masked, takes copies of the tree's first token.
        places = torch.tensor([[0] * (longest - len(own)) + own for own in tree.places], device=tree.device)
        states |= zip(group, hidden[places[:, -1]], strict=True)
        layers = layers or [RoomyLayer(layer, len(rows), longest, new_tokens) for layer in cache.layers]
        for layer, own in zip(layers, cache.layers, strict=True):
            layer.keys[group] = own.keys[0, :, places].transpose(0, 1)
            layer.values[group] = own.values[0, :, places].transpose(0, 1)
    cache.layers = layers
    return torch.stack([states[row] for row in range(len(rows))]), cache


def _in_slices(backbone: Backbone, ids: Tensor, mask: Tensor, new_tokens: int) -> tuple[Tensor, Any]:
    """The plain way, which suits any cache: all rows together, in slices within the token budget."""
    width = max(backbone.max_tokens // len(ids), 1)
    cache: Any = None
    for start in range(0, ids.shape[1], width):
        hidden, cache = backbone.step(ids[:, start : start + width], mask[:, : start + width], cache)
    for number, layer in enumerate(cache.layers if backbone.has_plain_cache else ()):
        cache.layers[number] = RoomyLayer(layer, len(ids), 0, ids.shape[1] + new_tokens)
        cache.layers[number].update(layer.keys, layer.values)
    return hidden, cache


class RoomyLayer(DynamicLayer):
    """One block's keys and values, [rows, heads, tokens, width]. transformers' own copies them all for every token."""

    def __init__(self, like: DynamicLayer, rows: int, tokens: int, room: int) -> None:
        super().__init__()
        self.__dict__.update(vars(like))
        self._stores = [x.new_empty(rows, x.shape[1], tokens + room, x.shape[3]) for x in (like.keys, like.values)]
        self._show(tokens)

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
