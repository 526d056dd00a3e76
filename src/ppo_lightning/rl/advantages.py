"""From a completion's reward to each token's advantage.

Tensors are flat: the tokens of all completions, end to end, with `lengths` to tell them apart. There is no padding,
and so no mask for a NaN to pass through.
"""

import torch
from torch import Tensor

LOGPROB_ROUNDING = 1e-3
"""Two float32 passes over the same weights differ by less than this in a token's log-probability."""


def without_rounding(log_ratio: Tensor) -> Tensor:
    """Return the tokens' `log_ratio` to the reference, or zeros while the policy still is the reference.

    Otherwise whitening and Adam would amplify mere rounding errors into a full-sized update.
    """
    return log_ratio * (log_ratio.abs() >= LOGPROB_ROUNDING).any()


def with_kl_penalty(rewards: Tensor, log_ratio: Tensor, kl_coef: float) -> Tensor:
    """Return each token's reward minus its KL penalty, given the policy's `log_ratio` to the reference: [tokens]."""
    return rewards - kl_coef * log_ratio


def gae(
    rewards: Tensor, values: Tensor, lengths: Tensor, gamma: float, lam: float, discounts: Tensor | float = 1.0
) -> tuple[Tensor, Tensor]:
    """Return generalised advantage estimates and returns. `rewards`, `values` and both results are [tokens].

    `discounts` [tokens] multiply `gamma` on the way from each token to the next.
    """
    last = lengths.cumsum(0) - 1
    next_values = values.roll(-1).index_fill(0, last, 0.0)
    advantages = rewards + gamma * discounts * next_values - values
    # Each round doubles how far ahead a token's sum reaches. `carry` is the discount over that distance, and 0 where
    # it crosses a completion's end. The rounds follow from the shape alone, so the host never waits for a device.
    carry = (torch.full_like(advantages, gamma * lam) * discounts).index_fill(0, last, 0.0)
    reach = 1
    while reach < len(advantages):
        advantages = advantages + carry * advantages.roll(-reach)
        carry = carry * carry.roll(-reach)
        reach *= 2
    return advantages, advantages + values


def explained_by(feature: Tensor, errors: Tensor, lengths: Tensor) -> Tensor:
    """Return the least-squares prediction of `errors` from `feature`, without the mean. All three are [tokens].

    Each completion's slope is fitted on the other completions, so its prediction does not depend on its own outcome. A
    negative slope can only be noise, and becomes 0. Where `feature` is NaN, the prediction is 0.
    """
    x = centred(feature)
    y = centred(errors.where(~feature.isnan(), torch.nan))
    products = completion_sums(x * y, lengths)
    squares = completion_sums(x * x, lengths)
    of_others = squares.sum() - squares
    slopes = ((products.sum() - products) / of_others).where(of_others > 1e-3 * squares.sum(), 0).clamp(min=0)
    return x * slopes.repeat_interleave(lengths)


def turn_discounts(turn_lengths: Tensor, turn_gamma: float) -> Tensor:
    """Return `turn_gamma` for the last token of each turn, and 1 for the others: [tokens] from [turns]."""
    return torch.ones(int(turn_lengths.sum())).index_fill(0, turn_lengths.cumsum(0) - 1, turn_gamma)


def with_totals(rewards: Tensor, lengths: Tensor, scales: Tensor, totals: Tensor) -> Tensor:
    """Scale `rewards` [tokens] by episode, and set each episode's last reward so that its sum equals `totals`.

    `lengths`, `scales` and `totals` are [episodes]. An episode may have no token.
    """
    last = (lengths.cumsum(0) - 1)[lengths > 0]
    earlier = (rewards * scales.repeat_interleave(lengths)).index_fill(0, last, 0.0)
    return earlier.index_add(0, last, (totals - completion_sums(earlier, lengths))[lengths > 0])


def whiten(values: Tensor) -> Tensor:
    """Return `values` [tokens] with mean 0 and variance 1. A lone value has no spread to measure, and becomes 0."""
    if len(values) < 2:
        return torch.zeros_like(values)
    return centred(values) * torch.rsqrt(values.var() + 1e-8)


def centred(values: Tensor) -> Tensor:
    """Subtract the mean along the last dimension. A NaN is left out of the mean, and becomes 0.

    The maximum is subtracted first, so that equal values give exactly 0 however large they are.
    """
    shifted = values - values.nan_to_num(-torch.inf).amax(-1, keepdim=True)
    return (shifted - shifted.nanmean(-1, keepdim=True)).nan_to_num()


def group_relative(rewards: Tensor, divide_by_deviation: bool) -> Tensor:
    """Return GRPO's advantages: each reward minus its group's mean. Both are [groups, completions]."""
    advantages = centred(rewards)
    if not divide_by_deviation:
        return advantages
    variance = advantages.square().sum(1, keepdim=True) / _others(rewards)
    return advantages / (variance.sqrt() + 1e-4)


def leave_one_out(rewards: Tensor) -> Tensor:
    """Return RLOO's advantages: each reward minus the mean of the rest of its group. Both are [groups, completions]."""
    others = _others(rewards)
    return centred(rewards) * (others + 1) / others


def _others(rewards: Tensor) -> Tensor:
    """Return how many scored completions each one of a group is compared with, and at least 1: [groups, 1]."""
    return ((~rewards.isnan()).sum(1, keepdim=True) - 1).clamp(min=1)


def is_all_alike(rewards: Tensor) -> Tensor:
    """Tell which groups' rewards [groups, completions] are all equal, and so favour no completion: [groups]."""
    return (centred(rewards) == 0).all(1)


def completion_sums(values: Tensor, lengths: Tensor) -> Tensor:
    """Return the sum of `values` [tokens] over each completion, [completions]."""
    return torch.stack([part.sum() for part in values.split(lengths.tolist())])
