"""Episodes as the logs, the metrics and the commands show them."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any

from ppo_lightning.data.record import Record
from ppo_lightning.rollout.episode import Episode
from ppo_lightning.text.conversations import REASONING_KEYS, Message, message
from ppo_lightning.text.tools import written_out


def as_sample(prompt: Record, episode: Episode, values: Sequence[float] | None = None) -> dict[str, Any]:
    """Return an episode in the form that is logged, which docs/rollouts.md lists. Every command's samples start here.

    `values` are the critic's, for each of the policy's tokens.
    """
    sample: dict[str, Any] = {"prompt": prompt.prompt, "completion": episode.completion, "finish": episode.finish}
    optional = vars(episode.explanation) | {"failure": episode.failure, "source": prompt.source}
    if interaction := episode.interaction:
        sample["prompt"] = interaction.messages[: interaction.first_turn]
        sample["turns"] = _turn_figures(episode, values)
        optional["sequences"] = _sequences(episode) if len(interaction.openings) > 1 else []
        optional["last_observation"] = interaction.last_observation
    else:
        optional["limit"] = "sampling.max_new_tokens" if episode.finish == "length" else ""
        optional["message"] = _parsed_message(episode)
    return sample | {name: value for name, value in optional.items() if value}


def _turn_figures(episode: Episode, values: Sequence[float] | None) -> list[dict[str, float]]:
    """A turn's value is the critic's value at its first token."""
    turns = []
    for start, end in pairwise(accumulate(episode.turn_lengths, initial=0)):
        reward = {"reward": sum(episode.rewards[start:end])}
        turns.append(reward | {"value": values[start]} if values else reward)
    return turns


def _sequences(episode: Episode) -> list[dict[str, Any]]:
    """Return each of an agent's sequences, in the order in which they began, with its first prompt and its turns."""
    assert episode.interaction is not None
    pairs = zip(episode.interaction.openings, sorted(episode.turns_by_sequence), strict=True)
    return [{"prompt": opening.messages, "turns": turns} for opening, turns in pairs]


def _parsed_message(episode: Episode) -> Message | None:
    """Return a single turn as a message, if it has calls or reasoning that its text alone does not mark."""
    parsed = episode.last_turn.as_message() if episode.last_turn else None
    return None if parsed == message("assistant", episode.text) else parsed


def interaction_measures(episodes: Sequence[Episode]) -> dict[str, list[float]]:
    """Return what is measured of each episode in an environment, or {} without one. NaN marks a missing number."""
    interactions = [episode.interaction for episode in episodes if episode.interaction]
    if not interactions:
        return {}
    numbers = [episode.explanation.info_numbers for episode in episodes]
    names = dict.fromkeys(name for own in numbers for name in own)
    is_agent = any(interaction.openings for interaction in interactions)
    return {
        "turns": [len(episode.spans) for episode in episodes],
        **({"sequences": [len(episode.sequence_ids) for episode in episodes]} if is_agent else {}),
        "calls": [interaction.calls for interaction in interactions],
        "failed_calls": [interaction.failed_calls for interaction in interactions],
        "truncated_share": [float(interaction.is_truncated) for interaction in interactions],
        **{f"info/{name}": [own.get(name, math.nan) for own in numbers] for name in names},
    }


def transcript(sample: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Yield who speaks and what they say, for each message of an episode from `as_sample`."""
    turns = iter(sample["turns"])
    for turn in sample["completion"]:
        figures = next(turns) if turn["role"] == "assistant" else {}
        said = ", ".join(f"{name} {value:.2f}" for name, value in figures.items())
        thoughts = "".join(f"<think>{turn[name]}</think>" for name in REASONING_KEYS if name in turn)
        yield turn["role"], thoughts + written_out(turn) + (f"  ({said})" if said else "")
    if "last_observation" in sample:
        yield "(end)", sample["last_observation"]
