"""Running statistics for standardising rewards and the critic's input."""

import torch
from torch import Tensor, nn


class RunningMoments(nn.Module):
    """The mean and standard deviation of everything seen so far. They are buffers, so checkpoints hold them."""

    count: Tensor
    mean: Tensor
    variance: Tensor

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.register_buffer("count", torch.zeros((), dtype=torch.long))
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("variance", torch.zeros(shape))

    def update(self, batch: Tensor) -> None:
        """Add `batch`, which is [rows, *shape], to the statistics."""
        if not len(batch):
            return
        self.count += len(batch)
        share = len(batch) / self.count
        shift = batch.mean(0) - self.mean
        self.variance.lerp_(batch.var(0, correction=0), share).add_(share * (1 - share) * shift.square())
        self.mean += share * shift

    def forward(self, batch: Tensor) -> Tensor:
        """Return `batch` standardised. A feature that has never varied is only centred."""
        return (batch - self.mean) / self.divisor

    @property
    def divisor(self) -> Tensor:
        deviation = self.variance.sqrt()
        return deviation.where(deviation > 1e-5 * self.mean.abs() + 1e-8, 1.0)
