"""Attention over a tree on a CPU, one branch at a time.

Under a single mask, the kernel would compute every pair of tokens in the tree and then discard most of them.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from ppo_lightning.models.tree import Tree

TREE = "ppo_lightning_tree"
"""The argument that a model hands down to its attention. Without it, nothing changes."""

KEPT_LENGTHS = range(256, 1025)
"""Branches that keep their attention weights for the backward pass. Shorter ones gain nothing, longer take too much."""
TILE = 128

_sdpa = AttentionInterface()["sdpa"]
"""transformers' own, or what the user has registered in its place."""


def _attend(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any) -> Any:
    tree: Tree | None = options.pop(TREE, None)
    if not (tree and attention_mask is tree.mask and query.is_cpu and options.get("position_bias") is None):
        return _sdpa(module, query, key, value, attention_mask, **options)
    if len(tree.paths) > len(tree.ids):
        key, value = (x.transpose(1, 2).index_select(1, tree.paths).transpose(1, 2) for x in (key, value))
    added, seen = [added for _, added in tree.branches], [sum(branch) for branch in tree.branches]
    is_plain = query.dtype == torch.float32 and not torch.is_autocast_enabled("cpu") and not options.get("dropout")
    options["is_causal"] = True

    def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        if is_plain and query.requires_grad and key.shape[2] in KEPT_LENGTHS:
            return _in_tiles(query[0] * (options.get("scaling") or query.shape[3] ** -0.5), key[0], value[0])[None]
        return _sdpa(module, query, key, value, mask, **options)[0]

    results = [*map(attend, _split(query, added), _split(key, seen), _split(value, seen), tree.branch_masks)]
    return torch.cat(results, dim=1), None


def _in_tiles(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Return the causal attention of a row's last tokens, [tokens, heads, width], from [heads, tokens, width].

    torch's kernel computes the weights again in its backward pass, and skips few of those that are masked.
    """
    key, value = key.contiguous(), value.contiguous()
    seen, results = key.shape[1] - query.shape[1], []
    for tile in query.split(TILE, dim=1):
        heads, size, width = tile.shape
        seen += size
        # Heads that share their keys are stacked, and so become one product.
        ahead = tile.new_full((size, seen), -torch.inf).triu(seen - size + 1).repeat(heads // len(key), 1)
        weights = torch.baddbmm(ahead, tile.reshape(len(key), -1, width), key[:, :seen].mT).softmax(2)
        results.append(torch.bmm(weights, value[:, :seen]).view(heads, size, -1).transpose(0, 1))
    return torch.cat(results)


def _split(states: Tensor, lengths: list[int]) -> list[Tensor]:
    """Split [1, heads, tokens, width] so that its gradient is joined token by token, as the layer below has it."""
    return [part.transpose(1, 2) for part in states.transpose(1, 2).split(lengths, dim=1)]


AttentionInterface.register("sdpa", _attend)
