"""Causal float32 attention on a CPU that keeps its weights for the backward pass."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

KEPT_LENGTHS = range(256, 1025)
"""Rows that gain from it. Shorter ones gain nothing, and the weights of longer ones take too much memory."""
TILE = 128


class TiledAttention(torch.autograd.Function):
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
