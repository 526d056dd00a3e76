"""`reward=number`: reading a text's last number, in the ways that people write one. Nothing is evaluated."""

import math
import re
import unicodedata

from ppo_lightning.config.rewards import NumberReward
from ppo_lightning.data.layouts import Record
from ppo_lightning.rewards.part import Part, column_text

_PLAIN = r"(?:[0-9]{1,3}(?:,[0-9]{3})+(?![0-9])|[0-9]+)(?:\.[0-9]+)?|\.[0-9]+"
_NUMBER = re.compile(
    rf"""
    (?P<minus>(?<![0-9A-Za-z)%])-[$€£¥]?)?
    (?: (?:(?P<whole>[0-9]+)(?:[ ]\(*|\(+)|\(*) (?P<top>{_PLAIN}) \)*[ ]?/[ ]?\(* (?P<bottom>{_PLAIN}) \)*
      | (?P<plain>(?:{_PLAIN})(?:[eE][-+]?[0-9]+)?) )
    (?P<percent>[ ]?%)?
    """,
    re.VERBOSE,
)
_LATEX_FRACTION = re.compile(r"\\[dt]?frac\{([0-9.]+)\}\{([0-9.]+)\}")
_FRACTION_SIGN = re.compile("(?<=[0-9])(?=[\u00bc-\u00be\u2150-\u215e])")


class Number(Part[NumberReward]):
    def score(self, record: Record) -> float:
        given, wanted = last_number(record.completion), last_number(column_text(record, self.settings.column))
        if wanted is None:
            raise record.row.error(f"{self.settings.column} holds no number to compare with. Mend or remove the row.")
        if given is None:
            return 0.0
        error = abs(given - wanted) / (abs(wanted) or 1)
        return 1.0 if error <= self.settings.tolerance else self.settings.partial * 0.5 / (1 + error)


def last_number(text: str) -> float | None:
    """Read such as `-1,250.5`, `40%`, `3/10`, `((3)/(10))`, `7 1/3` and `7((1)/(3))`."""
    # A full-width comma separates clauses, so it must not become one that separates thousands.
    text = unicodedata.normalize("NFKC", _FRACTION_SIGN.sub(" ", text.replace("\uff0c", ";")))
    text = _LATEX_FRACTION.sub(r"(\1/\2)", text).translate({0x2212: "-", 0x2044: "/"}).replace("\\%", "%")
    if not (matches := list(_NUMBER.finditer(text))):
        return None
    found = matches[-1]
    whole, top, bottom, plain = (
        float((found[part] or "0").replace(",", "")) for part in ("whole", "top", "bottom", "plain")
    )
    if found["bottom"] and not bottom:
        return None
    value = (plain if found["plain"] else whole + top / bottom) / (100 if found["percent"] else 1)
    return (-value if found["minus"] else value) if math.isfinite(value) else None
