"""An episode: what the policy wrote after a prompt, and what it earned."""

from collections.abc import Sequence
from dataclasses import dataclass

from ppo_lightning.generation.engine import Finish
from ppo_lightning.generation.sampler import Completion
from ppo_lightning.sequences import Tokens


@dataclass(frozen=True)
class Episode:
    """Plain data, which can be saved and knows nothing of the engine that made it."""

    ids: list[int]
    """The prompt's tokens, and all that follow."""
    spans: tuple[tuple[int, int], ...]
    """The [start, end) parts of `ids` that the policy wrote. The lists below have an entry for each of their tokens."""
    logprobs: list[float]
    """The sampler's."""
    entropies: list[float]
    kept: list[Sequence[int]] | None
    """With top-k or top-p: the tokens that each was drawn from."""
    rewards: list[float]
    text: str
    finish: Finish
    row: str
    """Where the prompt is in the data."""
    group: int
    """The episodes of a rollout that have the same prompt have the same group."""
    policy_version: int
    """How many steps the policy had taken."""

    @classmethod
    def of(cls, completion: Completion, reward: float, row: str, group: int) -> "Episode":
        """Return the episode of one turn, whose reward lands on its last token."""
        assert completion.finish is not None
        ids, spans, _ = Tokens.join(completion.prompt, completion.tokens)
        drawn = completion.logprobs, completion.entropies, completion.kept
        rewards = [*[0.0] * (len(completion.tokens) - 1), reward]
        ending = completion.text, completion.finish
        return cls(list(ids), spans, *drawn, rewards, *ending, row, group, completion.policy_version)

    @property
    def sequence(self) -> Tokens:
        return Tokens(self.ids, self.spans, self.kept)
