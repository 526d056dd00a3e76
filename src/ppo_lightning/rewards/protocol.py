"""What a reward is."""

from typing import Any, Protocol


class Reward(Protocol):
    """Scores a batch of completions, one number each, or None for one that it does not judge. It may be async.

    All arguments come by keyword: `prompts`, `completions`, and each column of the data as a list under its own name.
    A reward without `**columns` gets only those that it declares. Prompts and completions are strings, or message
    lists where the data's prompts are.

    A function of one row, which takes `completion`, and those written for verl or OpenRLHF work too. A score may be a
    dict. docs/rewards.md has each form.
    """

    def __call__(self, *args: Any, **columns: Any) -> Any: ...
