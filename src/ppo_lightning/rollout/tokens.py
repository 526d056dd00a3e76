"""The policy's tokens as text, with the figures by which the Rollouts page colours them."""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any

from torch import Tensor

from ppo_lightning.rollout.rollout import Rollout
from ppo_lightning.text.formatter import Formatter

DECIMALS = 3
INCOMPLETE = "\ufffd"
"""What a tokenizer writes for the bytes of an unfinished character."""
LONGEST_RUN = 16
"""After this many tokens without a whole character at their end, the bytes are taken to be invalid."""

TokenTexts = Callable[[Sequence[int]], list[str]]


class TokenFigures:
    """Holds a rollout's columns, and writes out only the episodes that are asked for, since few are logged."""

    def __init__(self, rollout: Rollout) -> None:
        self.turn_ids = [episode.turn_ids for episode in rollout.episodes]
        columns = rollout.columns
        named: Mapping[str, Tensor | None] = {
            "advantage": columns.get("advantages"),
            "value": columns["values"] + columns.get("prefix_values", 0) if "values" in columns else None,
            "kl": columns["logprobs"] - columns["reference_logprobs"],
            "teacher_kl": columns.get("teacher_kl"),
        }
        lengths = rollout.lengths.tolist()
        self._figures = {
            name: rollout.by_turn(column).split(lengths) for name, column in named.items() if column is not None
        }

    def of(self, row: int, texts: TokenTexts) -> dict[str, list[Any]]:
        """Return a sample's `tokens`: each token's text, the number of tokens in each turn, and each known figure."""
        turns = [texts(ids) for ids in self.turn_ids[row]]
        tokens: dict[str, list[Any]] = {"text": [text for turn in turns for text in turn], "turns": [*map(len, turns)]}
        for name, by_row in self._figures.items():
            if by_row[row].isfinite().all():
                # Adding 0 turns -0.0 into 0.0.
                tokens[name] = (by_row[row].double().numpy().round(DECIMALS) + 0).tolist()
        return tokens


def token_texts(formatter: Formatter) -> TokenTexts:
    """Return a function that gives each token's text. A character of several tokens goes to the last of them."""
    a_word = formatter.encode("a")

    @lru_cache(maxsize=2**17)
    def decode(*ids: int) -> str:
        return formatter.decode(ids, after=a_word)

    def texts(ids: Sequence[int]) -> list[str]:
        pieces = []
        start = written = 0
        for end in range(1, len(ids) + 1):
            text = decode(*ids[start:end])
            is_unfinished = text.endswith(INCOMPLETE) and end < len(ids) and end - start < LONGEST_RUN
            piece = (text.rstrip(INCOMPLETE) if is_unfinished else text)[written:]
            pieces.append(piece)
            start, written = (start, written + len(piece)) if is_unfinished else (end, 0)
        return pieces

    return texts
