"""Print sums of two steps, such as 7*5+4, as JSON Lines. No sum is in more than one of the three parts."""

import argparse
import json
import random
from collections.abc import Iterator
from itertools import product
from operator import add, mul, sub
from typing import NamedTuple

OPERATIONS = {"+": add, "-": sub, "*": mul}
PARTS = {"held_out": slice(0, 128), "form": slice(128, 768), "problems": slice(768, 1280)}
WORKED_SHARE = 0.3
"""Of the examples in `form`. The others give the answer alone, which a small model can only guess."""


class Sum(NamedTuple):
    question: str
    working: str
    answer: int


def every_sum() -> Iterator[Sum]:
    """Yield those of three digits from 2 to 9, in which no step is negative."""
    for (a, b, c), first, second in product(product(range(2, 10), repeat=3), "+-*", "+-"):
        between = OPERATIONS[first](a, b)
        if min(between, answer := OPERATIONS[second](between, c)) >= 0:
            yield Sum(f"{a}{first}{b}{second}{c}", f"{a}{first}{b}={between}, {between}{second}{c}={answer}", answer)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=PARTS, help="`form` has completions for SFT, and the others answers for RL")
    part, chance, sums = parser.parse_args().part, random.Random(0), [*every_sum()]
    chance.shuffle(sums)
    for own in sums[PARTS[part]]:
        completion = f" {own.working if chance.random() < WORKED_SHARE else own.answer}"
        rest = {"completion": completion} if part == "form" else {"answer": own.answer}
        print(json.dumps({"prompt": f"Q: {own.question}\nA:", **rest}))


if __name__ == "__main__":
    main()
