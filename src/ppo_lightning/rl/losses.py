"""Losses, with one value for each token or row. The caller averages them over the whole minibatch."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import softplus


class PolicyLossInputs(NamedTuple):
    """What any policy loss may use. Tensors are [tokens], over whole sequences that lie end to end."""

    log_ratio: Tensor
    """The log of each token's probability now over its probability when the rollout was sampled."""
    advantages: Tensor
    lengths: Sequence[int]
    """How many of the tokens belong to each sequence. The sequences of an agent's episode may be in several passes."""
    clip: float
    clip_high: float | None = None

    def clipped(self, ratio: Tensor) -> Tensor:
        return ratio.clamp(1 - self.clip, 1 + (self.clip_high or self.clip))


def clipped_policy_loss(inputs: PolicyLossInputs) -> tuple[Tensor, Tensor]:
    """Return PPO's pessimistic surrogate (Schulman et al., 2017), and where clipping took effect. Both are [tokens]."""
    ratio = inputs.log_ratio.exp()
    plain = -inputs.advantages * ratio
    clipped = -inputs.advantages * inputs.clipped(ratio)
    return torch.maximum(plain, clipped), clipped > plain


def cispo_loss(inputs: PolicyLossInputs) -> tuple[Tensor, Tensor]:
    """Return CISPO's loss (MiniMax, 2025), and where clipping took effect. Both are [tokens].

    It clips the ratio that weighs a token's gradient, where PPO's surrogate drops the gradient of a clipped token.
    """
    ratio = inputs.log_ratio.detach().exp()
    weight = inputs.clipped(ratio)
    return -weight * inputs.advantages * inputs.log_ratio, weight != ratio


POLICY_LOSSES = {"ppo": clipped_policy_loss, "cispo": cispo_loss}


def token_weights(units: Tensor, is_counted: Tensor) -> Tensor:
    """Return weights under which each unit's counted tokens add up to 1, and the others are 0. All are [tokens].

    `units` gives the index of each token's unit, which is the token itself, its completion or its prompt.
    """
    counted = is_counted.float()
    return counted / torch.bincount(units, counted).clamp(min=1)[units]


def clipped_value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float) -> tuple[Tensor, Tensor]:
    """Return half the pessimistic squared error, and where clipping took effect. All tensors are [tokens]."""
    plain = (values - returns).square()
    clipped = (values.clamp(old_values - clip, old_values + clip) - returns).square()
    return 0.5 * torch.maximum(plain, clipped), clipped > plain


def bradley_terry_loss(chosen: Tensor, rejected: Tensor, margin: float) -> Tensor:
    """Return the negative log-likelihood that the chosen side wins by `margin`. All tensors are [pairs]."""
    return softplus(rejected - chosen + margin)


def dpo_loss(log_ratios: Tensor, beta: float) -> Tensor:
    """Return DPO's loss (Rafailov et al., 2023), [pairs].

    `log_ratios` [pairs, 2] are log(policy / reference), summed over the chosen and the rejected completion.
    """
    return bradley_terry_loss(beta * log_ratios[:, 0], beta * log_ratios[:, 1], margin=0.0)


def pair_accuracy(scores: Tensor) -> Tensor:
    """Return how often the first of `scores` [pairs, 2] is the larger. A tie counts as half."""
    return (torch.sign(scores[:, 0] - scores[:, 1]).mean() + 1) / 2
