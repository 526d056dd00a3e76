"""Several rows of tokens in one pass without padding, in which a beginning that they share is computed once."""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from ppo_lightning.sequences import in_sharing_order


class Tree:
    """The tree of the rows' tokens, laid out depth first. A token sees itself and its ancestors."""

    def __init__(self, rows: Sequence[Sequence[int]], device: torch.device) -> None:
        self.ids: list[int] = []
        self.positions: list[int] = []
        self.places: list[list[int]] = [[] for _ in rows]
        """Where each row's tokens stand in `ids`."""
        self.branches: list[tuple[int, int]] = []
        """For each row that adds tokens, in order: how many it shares with earlier ones, and how many it adds."""
        self.device, self._paths, path = device, list[int](), list[int]()
        for row, shared in in_sharing_order(rows):
            added = len(rows[row]) - shared
            self.places[row] = path = [*path[:shared], *range(len(self.ids), len(self.ids) + added)]
            self.ids += rows[row][shared:]
            self.positions += range(shared, shared + added)
            if added:
                self.branches.append((shared, added))
                self._paths += path

    @cached_property
    def paths(self) -> Tensor:
        """The places of the tokens that each branch sees, end to end."""
        return torch.tensor(self._paths, device=self.device)

    @cached_property
    def mask(self) -> Tensor | None:
        """[1, 1, tokens, tokens], true where the first token sees the second. A single branch needs none."""
        if len(self.branches) == 1:
            return None
        lengths = [shared + added for shared, added in self.branches]
        last = torch.cat([path[-1].expand(len(path)) for path in self.paths.split(lengths)])
        places = torch.arange(len(self.ids), device=self.device)
        last_descendant = places.scatter_reduce(0, self.paths, last, "amax")
        return ((places <= places[:, None]) & (places[:, None] <= last_descendant))[None, None]

    @cached_property
    def branch_masks(self) -> list[Tensor | None]:
        """Each branch's part of `mask`, [1, 1, added, shared + added], or None where that is plainly causal."""
        return [
            torch.ones(1, 1, added, shared + added, dtype=torch.bool, device=self.device).tril(shared)
            if shared
            else None
            for shared, added in self.branches
        ]
