"""A row as it stands in the user's file, and the names by which its fields are reached."""

import re
from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple

from ppo_lightning.errors import UserError

MISSING: Any = object()


class Row(NamedTuple):
    fields: dict[str, Any]
    where: str
    """The file and line, for messages."""

    def error(self, problem: str) -> UserError:
        return UserError(f"{self.where}: {problem}")


@cache
def plain_name(column: str) -> str:
    """Return the form in which `User Input`, `user-input` and `user_input` are one name."""
    return re.sub(r"[\s-]+", "_", column.strip().lower())


def lookup(fields: Any, path: str) -> Any:
    """Return the field at `path`, in any letter case, or MISSING. Dots reach into objects and lists."""
    if isinstance(fields, list):
        fields = {str(index): value for index, value in enumerate(fields)}
    if not isinstance(fields, Mapping):
        return MISSING
    if path in fields:
        return fields[path]
    for name, value in fields.items():
        if plain_name(name) == plain_name(path):
            return value
    head, dot, rest = path.partition(".")
    return lookup(lookup(fields, head), rest) if dot else MISSING
