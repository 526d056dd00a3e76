"""The tool of `experiment=calculator_*`."""

import operator
import re

OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul}


def calculator(expression: str) -> str:
    """Add, subtract or multiply two whole numbers."""
    found = re.fullmatch(r"\s*(\d{1,9})\s*([-+*])\s*(\d{1,9})\s*", str(expression))
    if not found:
        raise ValueError("write it like 12 * 3")
    return str(OPERATIONS[found[2]](int(found[1]), int(found[3])))
