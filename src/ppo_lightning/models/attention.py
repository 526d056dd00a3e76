"""Attention over a pack on a CPU, one branch at a time.

Under a single mask, the kernel would compute every pair of tokens in the pack and then discard most of them.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from ppo_lightning.models.pack import Pack

PACK = "ppo_lightning_pack"
"""The argument that a model hands down to its attention. Without it, nothing changes."""


def _attend(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any) -> Any:
    pack: Pack | None = options.pop(PACK, None)
    is_own_mask = pack and attention_mask is not None and attention_mask is pack.mask
    if not (pack and is_own_mask and query.is_cpu and options.get("position_bias") is None):
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    if len(pack.paths) > len(pack.ids):
        key, value = (x.transpose(1, 2).index_select(1, pack.paths).transpose(1, 2) for x in (key, value))
    added, seen = [added for _, added in pack.branches], [sum(branch) for branch in pack.branches]
    branches = zip(_split(query, added), _split(key, seen), _split(value, seen), pack.branch_masks, strict=True)
    options["is_causal"] = True
    return torch.cat([sdpa_attention_forward(module, *branch, **options)[0] for branch in branches], dim=1), None


def _split(states: Tensor, lengths: list[int]) -> list[Tensor]:
    """Split [1, heads, tokens, width] so that its gradient is joined token by token, as the layer below has it."""
    return [part.transpose(1, 2) for part in states.transpose(1, 2).split(lengths, dim=1)]


AttentionInterface.register("sdpa", _attend)
