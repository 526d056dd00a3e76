"""What every kind of reward is inside the project."""

from collections.abc import Sequence
from typing import Any, Generic, TypeVar

from ppo_lightning.data.layouts import Record
from ppo_lightning.data.rows import MISSING, lookup
from ppo_lightning.models.loading import Placement

Settings = TypeVar("Settings")


class RewardTerm(Generic[Settings]):
    """Scores records, each with its completion filled in. Override `score` or, to work in batches, `__call__`."""

    mean = 0.0
    std = 1.0
    """PPO learns from (score - mean) / std."""

    def __init__(self, settings: Settings, placement: Placement) -> None:
        self.settings = settings

    def __call__(self, records: Sequence[Record]) -> Sequence[Any]:
        return [self.score(record) for record in records]

    def score(self, record: Record) -> float:
        raise NotImplementedError

    def check(self, record: Record) -> None:
        """Refuse, before training starts, a prompt's row that could not be scored."""
        if column := getattr(self.settings, "column", None) or getattr(self.settings, "label_column", None):
            column_text(record, column)


def column_text(record: Record, column: str) -> str:
    """Return a field of the record's row as text, with a list's items joined by spaces."""
    value = lookup(record.row.fields, column)
    if value is MISSING or value is None or value != value:
        found = ", ".join(record.row.fields)
        raise record.row.error(
            f"the reward needs a value in {column} (found: {found}). Give one, or name another column."
        )
    return " ".join(map(str, value)) if isinstance(value, list) else str(value)
