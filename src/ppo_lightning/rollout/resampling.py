"""Replacing the groups that have nothing to teach, which DAPO (Yu et al., 2025) calls dynamic sampling."""

from collections.abc import Callable

from ppo_lightning.rl.advantages import is_all_alike
from ppo_lightning.rollout.collector import Played


def resampled(played: Played, group_size: int, rounds: int, play_others: Callable[[int, int], Played]) -> Played:
    """Return `played` with other groups for those whose rewards are all equal. The last round's stay as they are.

    `play_others` is given the round, from 0, and how many groups it must play.
    """
    for round_ in range(rounds):
        is_alike = is_all_alike(played.scores.total.view(-1, group_size))
        if not is_alike.any():
            break
        rows = is_alike.repeat_interleave(group_size).nonzero().flatten().tolist()
        played = played.replaced(rows, play_others(round_, len(rows) // group_size))
    return played
