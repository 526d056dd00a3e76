"""Attention over packed sequences on a CPU, one sequence at a time.

Under a single mask, the kernel would compute every pair of tokens in the pack and then discard most of them.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

LENGTHS = "packed_lengths"
"""The argument that a model hands down to its attention. Without it, nothing changes."""


def _attend(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any) -> Any:
    lengths, mask = options.pop(LENGTHS, None), attention_mask
    if not (lengths and _is_causal(mask, lengths) and options.get("position_bias") is None):
        return sdpa_attention_forward(module, query, key, value, mask, **options)
    sequences = zip(*(states.split(lengths, dim=2) for states in (query, key, value)), strict=True)
    options["is_causal"] = True
    return torch.cat([sdpa_attention_forward(module, *own, None, **options)[0] for own in sequences], dim=1), None


def _is_causal(mask: Tensor | None, lengths: list[int]) -> bool:
    """Tell whether each token sees its whole sequence so far, which under a sliding window it may not."""
    pairs = sum(length * (length + 1) // 2 for length in lengths)
    return mask is not None and mask.dtype == torch.bool and bool(mask.count_nonzero() == pairs)


AttentionInterface.register("sdpa", _attend)
