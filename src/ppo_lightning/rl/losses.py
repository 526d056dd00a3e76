"""Losses, one value a token or a row. The caller divides their sum by the size of the whole minibatch."""

import torch
from torch import Tensor
from torch.nn.functional import softplus


def clipped_policy_loss(
    log_ratio: Tensor, advantages: Tensor, clip: float, clip_high: float | None = None
) -> tuple[Tensor, Tensor]:
    """Return PPO's pessimistic surrogate, and where clipping took effect. All tensors are [tokens]."""
    ratio = log_ratio.exp()
    plain, clipped = -advantages * ratio, -advantages * ratio.clamp(1 - clip, 1 + (clip_high or clip))
    return torch.maximum(plain, clipped), clipped > plain


def clipped_value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float) -> tuple[Tensor, Tensor]:
    """Return half the pessimistic squared error, and where clipping took effect. All tensors are [tokens]."""
    plain = (values - returns).square()
    clipped = (values.clamp(old_values - clip, old_values + clip) - returns).square()
    return 0.5 * torch.maximum(plain, clipped), clipped > plain


def bradley_terry_loss(chosen: Tensor, rejected: Tensor, margin: float) -> Tensor:
    """Return the negative log-likelihood that the chosen side wins by `margin`. All tensors are [pairs]."""
    return softplus(rejected - chosen + margin)
