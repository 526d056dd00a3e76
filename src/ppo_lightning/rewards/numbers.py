"""`reward=number`: reading a text's final number, in the ways that people write one. Nothing is evaluated."""

import math
import re
import unicodedata
from collections.abc import Sequence

from ppo_lightning.config.rewards import NumberReward
from ppo_lightning.data.record import Record
from ppo_lightning.rewards.latex import answer_part, last_boxed, plain_fractions
from ppo_lightning.rewards.references import ReferenceTerm
from ppo_lightning.rewards.term import column_text

ROUNDING = 1e-4

_PLAIN = r"(?:[0-9]{1,3}(?:,[0-9]{3})+(?![0-9])|[0-9]+)(?:\.[0-9]+)?|(?<![.A-Za-z])\.[0-9]+"
_NUMBER = re.compile(
    rf"""
    (?P<minus>(?<![0-9A-Za-z)%])-[$€£¥]?)?
    (?: (?:(?P<whole>[0-9]+)(?:[ ]\(*|\(+)|\(*) (?P<top>{_PLAIN}) \)*[ ]?/[ ]?\(* (?P<bottom>{_PLAIN}) \)*
      | (?P<plain>(?:{_PLAIN})(?:[eE][-+]?[0-9]+)?) )
    (?P<percent>[ ]?%)?
    """,
    re.VERBOSE,
)
_UNIT_POWER = re.compile(r"(?<=[A-Za-z}])(?:[\u00b2\u00b3]|\^\{?[23]\}?)")
_THOUSANDS = re.compile(r"(?<=[0-9])(?:\{,\}|\\,|[\u00a0\u2009\u202f]| (?=0))(?=[0-9]{3}(?![0-9]))")
"""A plain space counts only before a 0, since `100 200` is more often two numbers."""
_FRACTION_SIGN = re.compile("(?<=[0-9])(?=[\u00bc-\u00be\u2150-\u215e])")


class Number(ReferenceTerm[NumberReward]):
    expects = "number"

    def can_read(self, reference: str) -> bool:
        return final_number(reference) is not None

    def prepare(self, prompts: Sequence[Record]) -> list[str]:
        references = (column_text(record, self.settings.column) for record in prompts)
        formula = next(
            (x for x in (last_boxed(x) or x.rpartition("####")[2] for x in references) if _is_formula(x)), None
        )
        note = f"reads only a formula's last number, as in the answer {formula!r:.60}. For formulas, use reward=math."
        return super().prepare(prompts) + [note] * bool(formula)

    def compare(self, completion: str, reference: str) -> float:
        answer = answer_part(completion)
        given, wanted = final_number(answer), final_number(reference)
        if given is None or wanted is None or _is_formula(last_boxed(answer) or ""):
            return 0.0
        error = abs(given - wanted) / (abs(wanted) or 1)
        tolerance = self.settings.tolerance
        if tolerance is None:
            tolerance = 0.0 if given.is_integer() and wanted.is_integer() else ROUNDING
        return 1.0 if error <= tolerance else self.settings.partial * 0.5 / (1 + error)


def _is_formula(text: str) -> bool:
    return bool(re.search(r"\\(sqrt|pi|times|cdot)\b|\\sqrt|[0-9]\^\{?-?[0-9]", text))


def final_number(text: str) -> float | None:
    """Return the number in the last `\\boxed{}` or, without one, the text's last."""
    return last_number(last_boxed(text) or text)


def last_number(text: str) -> float | None:
    """Read such as `-1,250.5`, `40%`, `3/10`, `((3)/(10))`, `7 1/3` and `7((1)/(3))`."""
    # A full-width comma separates clauses, so it must not become one that separates thousands.
    text = _THOUSANDS.sub(",", _UNIT_POWER.sub("", text.replace("\uff0c", ";").replace("\\!", "")))
    text = unicodedata.normalize("NFKC", _FRACTION_SIGN.sub(" ", text))
    text = plain_fractions(text.translate({0x2212: "-", 0x2044: "/"})).replace("\\%", "%").replace("\\$", "$")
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
