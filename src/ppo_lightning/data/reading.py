"""What, beside its settings, decides how a run reads its rows. A checkpoint stores it, so that it cannot change."""

from collections.abc import Mapping
from datetime import date
from typing import Any, NamedTuple

from ppo_lightning.data.folders import SUFFIXES

LATEST_RULES = 2
FIRST_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".txt")


class Reading(NamedTuple):
    rules: int
    """The version of the rules. docs/resuming.md says how they differ."""
    today: str
    """The date that a chat template sees, in ISO form."""

    @classmethod
    def new(cls) -> "Reading":
        return cls(LATEST_RULES, date.today().isoformat())

    @classmethod
    def of(cls, state: Mapping[str, Any]) -> "Reading":
        """Return that of a DataModule's saved state. One from before these were saved has the first rules."""
        return cls(state.get("rules", 1), state.get("today") or cls.new().today)

    @property
    def has_first_rules(self) -> bool:
        return self.rules == 1

    @property
    def suffixes(self) -> tuple[str, ...]:
        """Of the files that are read in a folder."""
        return FIRST_SUFFIXES if self.has_first_rules else SUFFIXES
