"""What one cell of a row holds: a text, a conversation, a score or nothing."""

import math
import re
import unicodedata
from typing import Any

from ppo_lightning.config.groups import Roles
from ppo_lightning.data.conversations import SPEAKER_KEYS, Message, Text, first_field, message, read_messages
from ppo_lightning.data.rows import MISSING, Row

WRITTEN_OUT_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|from|content)["']\s*:""")
DECIMAL_COMMA = re.compile(r"-?(0,\d+|\d+,(?!\d{3}$)\d+)")
"""Not one that could as well separate thousands."""


def is_blank(value: Any) -> bool:
    """NaN counts, since pandas writes an empty cell as that."""
    return not value.strip() if isinstance(value, str) else value is None or value is MISSING or value != value


def read_text(value: Any, column: str, part: str, roles: Roles, row: Row) -> Text:
    if isinstance(value, str):
        if WRITTEN_OUT_MESSAGES.match(value):
            raise row.error(f"{column} holds a list of messages written out as text. Save the data as JSON Lines.")
        return value
    if not isinstance(value, list | dict):
        return "" if is_blank(value) else str(value)
    turns = value if isinstance(value, list) else [value]
    if turns and first_field(turns[0], *SPEAKER_KEYS) is None:
        inner = next(iter(value), "NAME") if isinstance(value, dict) else 0
        raise row.error(
            f"{column} holds neither text nor messages. Reach into it, as with data.columns.{part}={column}.{inner}, "
            'or, if pandas wrote the file, save it with orient="records".'
        )
    return read_messages(turns, roles, row)


def read_score(value: Any, row: Row) -> float | None:
    """Return the score, or None if the cell is empty."""
    if is_blank(value):
        return None
    number = value
    if isinstance(value, str):
        number = unicodedata.normalize("NFKC", value).replace("\N{MINUS SIGN}", "-").strip().lower()
        number = number.replace(",", ".") if DECIMAL_COMMA.fullmatch(number) else number
        number = {"true": 1, "false": 0}.get(number, number)
    try:
        score = float(number)
    except (TypeError, ValueError, OverflowError):
        score = math.nan
    if not math.isfinite(score):
        raise row.error(f"the score {value!r} is not a plain number. Write it like 1234.5, or leave it empty.")
    return score


def read_history(value: Any, row: Row) -> list[Message]:
    """Return Alpaca's `[question, answer]` pairs as messages."""
    if value in (None, "[]"):
        return []
    if not isinstance(value, list) or any(not isinstance(pair, list) or len(pair) != 2 for pair in value):
        raise row.error("history is not a list of [question, answer] pairs. Mend it.")
    return [message(role, str(text)) for pair in value for role, text in zip(("user", "assistant"), pair, strict=True)]
