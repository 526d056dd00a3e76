"""A transformer's repeated blocks, on any architecture."""

from functools import partial

from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel


def blocks(model: nn.Module) -> dict[str, nn.Module]:
    """Return the blocks by name, from the bottom up. They are the members of the outermost module lists."""
    found: dict[str, nn.Module] = {}
    for name, module in model.named_modules():
        if isinstance(module, nn.ModuleList) and not any(name.startswith(f"{block}.") for block in found):
            found |= {f"{name}.{index}": block for index, block in enumerate(module)}
    return found


def checkpoint_activations(model: PreTrainedModel) -> None:
    """Make each block recompute its activations in the backward pass.

    transformers' own switch works only in train mode, which would bring dropout into PPO's ratio.
    """
    for block in blocks(model).values():
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)
