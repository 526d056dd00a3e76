"""What several samples of each prompt say of a model: pass@k, best-of-N, and whether there is anything to learn.

Arrays are [prompts, samples].
"""

from math import comb, log

import numpy as np

MOSTLY_ALIKE = 0.8


def best_of(n: int, rewards: np.ndarray, measure: np.ndarray | None = None) -> np.ndarray:
    """Return the `measure` of the best-rewarded of `n` samples, or its reward, as the mean over all sets of `n`.

    The result is [prompts, 1], and unbiased. Where rewards are 0 or 1 it is pass@n, as Chen et al. (2021) estimate it.
    """
    samples, order = rewards.shape[1], rewards.argsort(1, kind="stable")
    # A sample is the best of every set that it forms with n - 1 of those below it.
    chances = np.array([comb(below, n - 1) / comb(samples, n) for below in range(samples)])
    return np.take_along_axis(rewards if measure is None else measure, order, 1) @ chances[:, None]


def best_of_kl(n: int) -> float:
    """Return the usual bound on the KL from a model to its best of `n`. Samples that repeat make the true KL less."""
    return log(n) - (n - 1) / n


def is_pass_or_fail(rewards: np.ndarray) -> bool:
    return bool(np.isin(rewards, (0, 1)).all())


def alike(rewards: np.ndarray) -> np.ndarray:
    """Return 1 for each prompt whose samples all score the same, and else 0: [prompts, 1]."""
    return (np.ptp(rewards, axis=1, keepdims=True) == 0).astype(float)


def verdict(rewards: np.ndarray, is_greedy: bool) -> str:
    """Say whether RL has anything to learn from: it needs completions of one prompt that score differently."""
    share, samples = alike(rewards).mean(), rewards.shape[1]
    if is_greedy:
        return "At sampling.temperature=0 a prompt's samples are all the same. Raise it to see what could be learned."
    if share == 1:
        if is_pass_or_fail(rewards) and rewards.all():
            return "There is nothing to learn from: every sample is right already. Give harder prompts."
        same = f"every sample scores {rewards[0, 0]:g}" if np.ptp(rewards) == 0 else "each prompt's samples score alike"
        return (
            f"There is nothing to learn from: {same}. Check the reward on samples.jsonl. Then raise "
            "sampling.max_new_tokens, give partial credit or easier prompts, or run stage=sft first."
        )
    gain = f"The best of {samples} raises the reward from {rewards.mean():.3g} to {rewards.max(1).mean():.3g}."
    if share >= MOSTLY_ALIKE:
        return (
            f"There is little to learn from: on {share:.0%} of the prompts, all {samples} samples score alike. {gain} "
            "A larger ppo.group_size and ppo.resample_rounds find more of the others."
        )
    return f"There is something to learn from: the samples of {1 - share:.0%} of the prompts differ in reward. {gain}"
