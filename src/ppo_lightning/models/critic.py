"""The value head."""

import torch
from torch import Tensor, nn

from ppo_lightning.rl.moments import RunningMoments

BIAS_GAIN = 4.0
"""The bias is one weight with the reward's whole mean to learn, so it moves faster than the others."""


class ValueHead(nn.Module):
    """A linear head that starts at zero, over hidden states standardised by those of the first rollout.

    A language model's states have a few huge, nearly constant features, which would otherwise swamp the rest.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.moments = RunningMoments(width)
        self.weight = nn.Parameter(torch.zeros(width))
        self.bias = nn.Parameter(torch.zeros(()))

    def forward(self, hidden: Tensor) -> Tensor:
        """Return float32 values [tokens] for `hidden` [tokens, width]."""
        features = self.moments(hidden.float())
        # Their length stays at most 1, however far the states drift and however wide the model is.
        features = features * torch.rsqrt(features.square().sum(1, keepdim=True) + features.shape[1] / 4)
        return (features * self.weight).sum(1) + BIAS_GAIN * self.bias
