"""Attention over a tree on a CPU, one branch at a time.

Under a single mask, the kernel would compute every pair of tokens in the tree and then discard most of them.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from transformers import AttentionInterface

from ppo_lightning.kernels.tree import Tree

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
            scale = options.get("scaling") or query.shape[3] ** -0.5
            return _InTiles.apply(query.squeeze(0) * scale, key.squeeze(0), value.squeeze(0)).unsqueeze(0)
        return _sdpa(module, query, key, value, mask, **options)[0]

    results = [*map(attend, _split(query, added), _split(key, seen), _split(value, seen), tree.branch_masks)]
    return torch.cat(results, dim=1), None


class _InTiles(torch.autograd.Function):
    """The causal attention of a row's last tokens, [tokens, heads, width], from [heads, tokens, width].

    torch's kernel computes the weights again in its backward pass, and skips few of those that are masked.
    """

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        key, value, kept = key.contiguous(), value.contiguous(), []
        heads, tokens, _ = query.shape
        result, ahead = query.new_empty(tokens, heads, value.shape[2]), query.new_full((TILE, TILE), -torch.inf).triu(1)
        seen = key.shape[1] - tokens
        for tile, out in zip(query.split(TILE, dim=1), result.split(TILE), strict=True):
            size, stacked = len(out), _stacked(tile, len(key))
            seen += size
            scores = torch.bmm(stacked, key[:, :seen].mT)
            scores.view(heads, size, seen)[:, :, -size:] += ahead[:size, :size]
            weights = torch.softmax(scores, 2, out=scores)
            out.transpose(0, 1).copy_(torch.bmm(weights, value[:, :seen]).view(heads, size, -1))
            kept += [stacked, weights]
        ctx.save_for_backward(key, value, *kept)
        return result

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        key, value, *kept = ctx.saved_tensors
        key_grad, value_grad, query_grads = torch.zeros_like(key), torch.zeros_like(value), []
        for tile, weights, own in zip(kept[::2], kept[1::2], upstream.split(TILE), strict=True):
            seen, grad = weights.shape[2], _stacked(own.transpose(0, 1), len(key))
            value_grad[:, :seen].baddbmm_(weights.mT, grad)
            scores_grad = torch._softmax_backward_data(torch.bmm(grad, value[:, :seen].mT), weights, 2, weights.dtype)
            key_grad[:, :seen].baddbmm_(scores_grad.mT, tile)
            query_grads.append(torch.bmm(scores_grad, key[:, :seen]).view(own.shape[1], len(own), -1))
        return torch.cat(query_grads, dim=1), key_grad, value_grad


def _stacked(states: Tensor, key_heads: int) -> Tensor:
    """Stack the heads of [heads, tokens, width] that share their keys, which so become one product."""
    return states.reshape(key_heads, -1, states.shape[2])


def _split(states: Tensor, lengths: list[int]) -> list[Tensor]:
    """Split [1, heads, tokens, width] so that its gradient is joined token by token, as the layer below has it."""
    return [part.transpose(1, 2) for part in states.transpose(1, 2).split(lengths, dim=1)]


AttentionInterface.register("sdpa", _attend)
