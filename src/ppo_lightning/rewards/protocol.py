"""What a reward is."""

from collections.abc import Awaitable, Iterable
from typing import Any, Protocol


class Reward(Protocol):
    """Scores a batch of completions, one number each, or None for one that it does not judge. It may be async.

    All arguments come by keyword: `prompts`, `completions`, and each column of the data as a list under its own name.
    A reward without `**columns` gets only those that it declares. Prompts and completions are strings, or message
    lists where the data's prompts are.
    """

    def __call__(self, *args: Any, **columns: Any) -> Iterable[float | None] | Awaitable[Iterable[float | None]]: ...
