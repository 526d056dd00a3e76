"""An episode: what the policy wrote after a prompt, and what it earned."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

from ppo_lightning.data.layouts.messages import further_fields
from ppo_lightning.data.record import Record
from ppo_lightning.engines.engine import Generation
from ppo_lightning.rollout.explanation import Explanation
from ppo_lightning.text.conversations import Message, message
from ppo_lightning.text.parsing import Finish, Turn
from ppo_lightning.text.sequences import Tokens

NO_TURN = Tokens([0, 0], ())
"""The sequence of an episode without a turn. It has no targets, and gives every rank and minibatch a pass to make."""


@dataclass
class Opening:
    """The request with which an agent has started a sequence."""

    messages: list[Message]
    tools: list[dict[str, Any]]
    variables: dict[str, Any]
    """The request's own variables for the chat template."""


@dataclass
class Interaction:
    """An episode with an environment, as a conversation."""

    messages: list[Message]
    """The prompt's messages, and then each turn after the observations that it answers."""
    first_turn: int
    """The index of the policy's first message."""
    tools: list[dict[str, Any]]
    last_observation: str = ""
    """The observation after the last turn, which the policy never saw."""
    calls: int = 0
    failed_calls: int = 0
    is_truncated: bool = False
    """Whether a limit ended the episode, and not the environment or the policy."""
    gives_rewards: bool = False
    failure: str = ""
    """How the environment failed, if it did."""
    seconds: float = 0.0
    """The time spent in the environment and its tools."""
    openings: list[Opening] = field(default_factory=list)
    """With an agent, how each of the episode's sequences began."""


@dataclass
class Episode:
    """A prompt with the policy's turns, the observations between them, and their rewards.

    Its tokens are one sequence, unless an agent has rewritten its history or has held several conversations.
    """

    row: str
    """Where the prompt is in the data."""
    group: int
    """The episodes of a rollout that have the same prompt have the same group."""
    sequence_ids: list[list[int]] = field(default_factory=list)
    """Each sequence's prompt, and all that follows it. Tokens are only ever appended."""
    sequence_of_turn: list[int] = field(default_factory=list)
    spans: tuple[tuple[int, int], ...] = ()
    """Each turn, as [start, end) in its sequence. The lists below have an entry for each token of each turn."""
    logprobs: list[float] = field(default_factory=list)
    """The sampler's log-probabilities."""
    entropies: list[float] = field(default_factory=list)
    sampling_masks: list[Sequence[int]] | None = None
    """With top-k or top-p, the ids that each token was sampled from."""
    readouts: list[float] | None = None
    """The critic's values, if the engine has computed them."""
    rewards: list[float] = field(default_factory=list)
    prefix_rewards: list[float] | None = None
    """What causal reward models give the text before each token, up to a scale and an offset."""
    text: str = ""
    """The text of the last turn."""
    finish: Finish | None = None
    """How the last turn ended, or `length` if the episode is truncated."""
    policy_version: int = 0
    """How many steps the policy had taken."""
    interaction: Interaction | None = None
    last_turn: Turn | None = None
    environment: Any = None
    """The user's object, which a reward may ask for. It exists only in the process that has played the episode."""
    explanation: Explanation = field(default_factory=Explanation)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"environment": None}

    def add_turn(self, prompt: Sequence[int], generation: Generation, turn: Turn, sequence: int = 0) -> None:
        """`prompt` begins with all the tokens of `sequence`, unless that is the number of a new sequence."""
        self.sequence_ids[sequence : sequence + 1] = [[*prompt, *generation.tokens]]
        self.sequence_of_turn.append(sequence)
        self.spans += ((len(prompt), len(prompt) + len(generation.tokens)),)
        self.logprobs += generation.logprobs
        self.entropies += generation.entropies
        self.rewards += [0.0] * len(generation.tokens)
        if generation.sampling_masks:
            self.sampling_masks = [*(self.sampling_masks or ()), *generation.sampling_masks]
        if generation.readouts:
            self.readouts = [*(self.readouts or ()), *generation.readouts]
        self.text = turn.text
        self.last_turn = turn
        self.finish = generation.finish
        self.policy_version = generation.policy_version

    @property
    def failure(self) -> str:
        return self.interaction.failure if self.interaction else ""

    def ids_of(self, turn: int) -> list[int]:
        """Return the tokens of the sequence that holds a turn."""
        return self.sequence_ids[self.sequence_of_turn[turn]]

    def opening_of(self, turn: int) -> Opening | None:
        """With an agent, return how the sequence that holds a turn began."""
        openings = self.interaction.openings if self.interaction else []
        return openings[self.sequence_of_turn[turn]] if openings else None

    @property
    def ids(self) -> list[int]:
        """The tokens of the sequence that holds the last turn."""
        return self.ids_of(-1)

    @property
    def turns_by_sequence(self) -> list[list[int]]:
        """The turns of each of `sequences`, which are in the order of their last turns. The last token stays last."""
        turns: list[list[int]] = [[] for _ in self.sequence_ids]
        for turn, sequence in enumerate(self.sequence_of_turn):
            turns[sequence].append(turn)
        return sorted(turns, key=max)

    @property
    def sequences(self) -> list[Tokens]:
        """What the models read. Each token that the policy wrote is a target in exactly one of these."""
        sequences = []
        for turns in self.turns_by_sequence:
            masks = self.sampling_masks and [self.sampling_masks[place] for place in self.places_of(turns)]
            sequences.append(Tokens(self.ids_of(turns[0]), tuple(self.spans[turn] for turn in turns), masks))
        return sequences or [NO_TURN]

    def places_of(self, turns: Sequence[int]) -> list[int]:
        """Return where these turns' tokens are in the lists that have an entry for each token."""
        starts = [*accumulate(self.turn_lengths, initial=0)]
        return [place for turn in turns for place in range(starts[turn], starts[turn + 1])]

    @property
    def turn_ids(self) -> list[list[int]]:
        return [self.ids_of(turn)[start:end] for turn, (start, end) in enumerate(self.spans)]

    @property
    def target_ids(self) -> list[int]:
        """The tokens that the policy wrote, turn by turn."""
        return [id_ for ids in self.turn_ids for id_ in ids]

    @property
    def turn_lengths(self) -> list[int]:
        return [end - start for start, end in self.spans]

    @property
    def completion(self) -> str | list[Message]:
        """The text or, with an environment, the messages after the prompt."""
        return self.interaction.messages[self.interaction.first_turn :] if self.interaction else self.text

    def record(self, prompt: Record) -> Record:
        """Return what a reward scores: the last turn, after all that came before it."""
        after_prompts = (self.ids_of(turns[0])[self.spans[turns[0]][0] :] for turns in self.turns_by_sequence)
        ids = [id_ for own in after_prompts for id_ in own]
        record = prompt._replace(completion=self.text, ids=ids, sampled=self.last_turn, reply_fields={}, rejected=None)
        if self.interaction is None:
            return record
        messages = self.interaction.messages
        *before, last = messages if self.spans else [*messages, message("assistant", "")]
        tools = self.interaction.tools
        return record._replace(
            prompt=before,
            completion=last["content"],
            reply_fields=further_fields(last),
            variables={**prompt.variables, "tools": tools} if tools else prompt.variables,
            first_turn=self.interaction.first_turn,
            environment=self.environment,
        )
