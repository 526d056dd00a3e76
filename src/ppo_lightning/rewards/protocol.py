"""What a reward is."""

from collections.abc import Sequence
from typing import Any, Protocol


class Reward(Protocol):
    """Scores a batch of completions, one number each.

    All arguments come by keyword: `prompts`, `completions`, and each column of the data as a list under its own name.
    A reward without `**columns` gets only those that it declares. Prompts and completions are strings, or message
    lists where the data's prompts are.
    """

    def __call__(self, *args: Any, **columns: Any) -> Sequence[float]: ...
