"""Bringing stored data up to the current format. No other package knows what an earlier format looked like.

Releases 0.1.0 and 0.2.0 both wrote format 1, and the second added fields to it. Format 2 changed which rows a data
fingerprint covers. Format 3 keys the optimizer's state by name, and names the critic's weights as the module does.
Format 4 adds a teacher, prefix rewards, and the share of the learning rate that keeps a step's KL in bounds.
Format 5 lets a checkpoint be a folder, and lists under `shards` the tensors that the ranks have written into it.
Format 6 adds the fingerprint and the format of each of `data.sources`.
Format 7 lets an episode of a stored rollout have several sequences, and stores the episode's explanation.
This module does not import torch, so that a command can read a run's settings quickly.
"""

import json
import math
from collections.abc import Mapping
from datetime import date
from typing import Any

from ppo_lightning.config.rewards import DEFAULT_TIMEOUT_S
from ppo_lightning.errors import UserError

FORMAT_VERSION = 7
"""The format of run folders and checkpoints that this release writes."""

Stored = dict[str, Any]

_CRITIC_NAMES = {"policy.value_head.": "critic.head.", "policy.critic.model.": "critic.model."}
_TURN_FIELDS = "text content reasoning calls has_broken_call is_text_enough finish stop is_reply".split()  # noqa: SIM905


def require_known_format(version: int, where: object) -> None:
    if version > FORMAT_VERSION:
        raise UserError(f"{where} has format {version}, and this release reads up to {FORMAT_VERSION}. Upgrade it.")


def migrate_settings(settings: Stored, version: int) -> None:
    """Change a run's settings in place, so that they mean today what they meant when they were stored."""
    if version == 1:
        _drop_unsafe_defaults(settings)
        settings.get("validation", {}).setdefault("reward", None)
        if settings["stage"] == "reward" and settings["hardware"].get("max_rows") == 64:
            settings["hardware"]["max_rows"] = None  # It was the default, and does nothing in this stage.
    if version <= 3 and settings["stage"] == "ppo" and settings["ppo"].get("advantage", "gae") == "gae":
        settings["ppo"]["prefix_rewards"] = False


def migrate_checkpoint(stored: Stored) -> None:
    """Change a checkpoint in place, since Lightning goes on to read its own entries from the same dict."""
    version = stored["format_version"]
    require_known_format(version, "The checkpoint")
    migrate_settings(stored["config"], version)
    if version == 1:
        _from_format_1(stored)
    if version <= 2:
        _from_format_2(stored, version)
    if version <= 3 and stored["config"]["stage"] == "ppo":
        stored |= {"teacher_fingerprint": None, "contexts": {}, "lr_share": 1.0}
    if version <= 4:
        stored["shards"] = {}
    if version <= 5:
        stored["data"]["sources"] = {}
    if version <= 6 and stored.get("next_rollout"):
        _from_format_6(stored["next_rollout"])
    stored["format_version"] = FORMAT_VERSION


def _drop_unsafe_defaults(settings: Stored) -> None:
    """Replace two defaults that format 1 stored, which would now be read as the user's explicit choices."""
    for key, group in settings.items():
        if isinstance(group, dict):
            _drop_unsafe_defaults(group)
            if key == "endpoint" and group.get("key_variable") == "OPENAI_API_KEY":
                group["key_variable"] = None
            if key == "reward_errors" and group.get("timeout_s") is None:
                group["timeout_s"] = DEFAULT_TIMEOUT_S


def _from_format_1(stored: Stored) -> None:
    """Fill in the fields that only release 0.2.0 wrote, or that neither wrote."""
    stored.setdefault("budget", None)
    stored.setdefault("has_scored", True)
    data = stored["DataModule"]
    data["split_version"] = data.pop("rules", 1)
    data["today"] = data.get("today") or date.today().isoformat()
    callbacks = stored.get("callbacks", {})
    callbacks.get("Validation", {}).setdefault("true_reward", None)
    callbacks.get("RunLog", {}).setdefault("wandb_id", None)
    if scores := stored.get("next_draw", {}).get("scores"):
        # A completion without a score was stored as 0, and texts that a reward model truncated were not counted.
        is_judged = scores.pop("is_judged")
        for name in ("total", "standardised"):
            scores[name] = scores[name].where(is_judged, math.nan)
        scores.setdefault("cut", 0)


def _from_format_2(stored: Stored, version: int) -> None:
    stored["data"] = stored.pop("DataModule") | {"is_read_differently": version == 1}
    stored["state_dict"] = {_renamed(name): tensor for name, tensor in stored["state_dict"].items()}
    if stored.get("optimizer_states"):
        (optimizer,) = stored["optimizer_states"]
        stored["optimizer_states"] = [_keyed_by_name(optimizer, [*stored["state_dict"]])]
    if stored["config"]["stage"] == "ppo":
        stored["next_rollout"] = _next_rollout(stored.pop("next_draw", {}))


def _renamed(name: str) -> str:
    for old, new in _CRITIC_NAMES.items():
        if name.startswith(old):
            return new + name.removeprefix(old)
    return name


def _keyed_by_name(optimizer: Stored, stored_names: list[str]) -> Stored:
    """The optimizer numbered the policy's weights, then the value head's, and then a separate critic's."""

    def group_of(name: str) -> int:
        return {"critic.head": 1, "critic.model": 2}.get(".".join(name.split(".")[:2]), 0)

    weights = sum(len(group["params"]) for group in optimizer["param_groups"])
    names = sorted(stored_names[:weights], key=group_of)  # The buffers came after the weights.
    return optimizer_by_name(optimizer, names)


def optimizer_by_name(optimizer: Mapping[str, Any], names: list[str]) -> Stored:
    """Return an optimizer's `state_dict` with the weights' `names` in place of their indices."""
    return {
        "state": {names[number]: state for number, state in optimizer["state"].items()},
        "param_groups": [
            group | {"params": [names[number] for number in group["params"]]} for group in optimizer["param_groups"]
        ],
    }


def _next_rollout(draw: Stored) -> Stored | None:
    if "episodes" not in draw:
        return None
    episodes = json.loads(draw["episodes"])
    for episode in episodes:
        episode["sampling_masks"] = episode.pop("kept")
        if episode.get("last_turn"):
            episode["last_turn"] = dict(zip(_TURN_FIELDS, episode["last_turn"], strict=True))
    return {
        "prompts": draw["rows"] if "rows" in draw else [row for row, *_ in draw["starts"]],
        "episodes": json.dumps(episodes),
        "scores": draw.get("scores"),
        "first_rewards": draw.get("first_rewards"),
    }


def _from_format_6(rollout: Stored) -> None:
    episodes = json.loads(rollout["episodes"])
    for episode in episodes:
        episode["sequence_ids"] = [episode.pop("ids")]
        episode["sequence_of_turn"] = [0] * len(episode["spans"])
        episode["explanation"] = {}
        if episode["interaction"]:
            episode["interaction"]["openings"] = []
    rollout["episodes"] = json.dumps(episodes)


def stored_name_for_each(own: Mapping[str, Any], stored: Mapping[str, Any]) -> dict[str, str]:
    """Map each of a model's `own` trained weights to its stored name. A weight that is not in the result is new.

    Release 0.1.0 put LoRA on a multimodal model's towers, where it stayed at zero, and left it off some text layers. It
    also kept embeddings tied through the merging of an adapter that had changed only one side of them.
    """
    extra = stored.keys() - own.keys()
    missing = own.keys() - stored.keys()
    same = {name: name for name in own if name in stored}
    is_idle = all(".lora_" in name and (".lora_B." not in name or _is_zero(stored[name])) for name in extra)
    if extra and is_idle and all(".lora_" in name for name in missing):
        return same
    embeddings = [name for name in stored if name.endswith(("embed_tokens.weight", "wte.weight", "embeddings.weight"))]
    if not extra and embeddings and len(missing) == 1 and min(missing).endswith("lm_head.weight"):
        return same | {min(missing): embeddings[0]}
    if wrong := extra | missing:
        raise misfit(wrong)
    return same


def _is_zero(stored: Any) -> bool:
    return hasattr(stored, "any") and not stored.any()  # A tensor in shards is from a later release.


def misfit(names: set[str]) -> UserError:
    return UserError(
        f"The checkpoint does not fit the model: {len(names)} tensors, such as {min(names)}, are missing, extra or "
        "of another shape. Use the model and adapter settings in the run's config.yaml."
    )
