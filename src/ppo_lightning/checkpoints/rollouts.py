"""How a checkpoint holds the rollout that was sampled for the next step."""

import json
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

from ppo_lightning.data.examples import Prompt
from ppo_lightning.rewards.scores import Scores
from ppo_lightning.rollout.episode import Episode, Interaction, Opening
from ppo_lightning.rollout.explanation import Explanation
from ppo_lightning.rollout.rollout import Rollout
from ppo_lightning.rollout.source import SampledEpisodes
from ppo_lightning.text.parsing import Turn


def stored_rollout(pending: SampledEpisodes | Rollout) -> dict[str, Any]:
    """Return tensors and plain values. A prompt is stored as its index among the training prompts."""
    # A message may hold values of any type from its row, so JSON's `default` converts them to plain ones.
    episodes = json.dumps([_stored_episode(episode) for episode in pending.episodes], default=_plain)
    stored = {"prompts": [prompt.index for prompt in pending.prompts], "episodes": episodes}
    if isinstance(pending, Rollout):
        scores = pending.scores._replace(spans=[], prefixes=[])._asdict()
        del scores["reasons"]
        return stored | {"scores": scores, "first_rewards": pending.first_rewards}
    return stored | {"scores": None, "first_rewards": None}


def restored_rollout(stored: dict[str, Any], train: Sequence[Prompt]) -> SampledEpisodes | Rollout:
    prompts = [train[index] for index in stored["prompts"]]
    episodes = [_restored_episode(values) for values in json.loads(stored["episodes"])]
    if stored["scores"] is None:
        return SampledEpisodes(prompts, episodes)
    return Rollout(prompts, episodes, Scores(**stored["scores"]), stored["first_rewards"])


def _stored_episode(episode: Episode) -> dict[str, Any]:
    last_turn = episode.last_turn and episode.last_turn._asdict()
    return asdict(replace(episode, environment=None)) | {"last_turn": last_turn}


def _restored_episode(values: dict[str, Any]) -> Episode:
    episode = Episode(**values)
    episode.spans = tuple((start, end) for start, end in episode.spans)
    if interaction := values["interaction"]:
        openings = [Opening(**opening) for opening in interaction["openings"]]
        episode.interaction = Interaction(**interaction | {"openings": openings})
    episode.explanation = Explanation(**values["explanation"])
    episode.last_turn = Turn(**values["last_turn"]) if episode.last_turn else None
    return episode


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
