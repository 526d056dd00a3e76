"""Correcting for a sampler that is not the policy which is trained. Tensors are [tokens]."""

from torch import Tensor


def importance_weights(logprobs: Tensor, sampler_logprobs: Tensor, cap: float) -> Tensor:
    """Return the trainer's probability of each token over the sampler's, but at most `cap`.

    Without a cap, a weighted gradient has the mean that the trainer's own samples would give. The cap trades a little
    of that for a bound on its variance.
    """
    return (logprobs - sampler_logprobs).exp().clamp(max=cap)


def effective_share(weights: Tensor) -> Tensor:
    """Return the effective sample size as a share of the tokens: 1 for equal weights, and near 0 if a few have all."""
    return weights.mean().square() / weights.square().mean()
