"""Drawing tokens from given noise, so that a draw does not depend on the rest of its batch."""

from math import isqrt

import torch
from torch import Tensor
from torch.nn.functional import pad


def draw(probs: Tensor, noise: Tensor) -> Tensor:
    """Return a token [rows] for each distribution in `probs` [rows, vocabulary]. `noise` is [rows, 2], in (0, 1].

    It picks a block of the vocabulary and then a token in it. One cumulative sum over all tokens would be slower, and
    its steps so fine that rounding would change many draws.
    """
    size = isqrt(probs.shape[1] - 1) + 1
    blocks = pad(probs, (0, -probs.shape[1] % size)).view(len(probs), -1, size)
    block = _invert(blocks.sum(2), noise[:, :1])
    return block * size + _invert(blocks[torch.arange(len(probs)), block], noise[:, 1:])


def _invert(weights: Tensor, noise: Tensor) -> Tensor:
    cumulative = weights.cumsum(1)
    return (cumulative < noise * cumulative[:, -1:]).sum(1)
