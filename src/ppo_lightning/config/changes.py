"""Which differences between a checkpoint's settings and a run's would change the algorithm."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

from ppo_lightning.config.base import flatten

# These change only speed and rounding, or name files whose content is compared in their place.
_FREE_TO_CHANGE = (
    "hardware.*",
    "engine.*",
    "allow_changes",
    "model.name",
    "model.trust_remote_code",
    "data.train",
    "data.val",
    "data.chat_template",
    "critic.name",
    "mix.train",
    "sft.samples",
    "reward_errors.*",
    "reward.*workers",
    "reward.*timeout",
    "reward.*retries",
    "reward.*key_variable",
    "env.*concurrency",
    "env.endpoint.timeout",
    "env.endpoint.retries",
    "env.endpoint.key_variable",
    "optim.max_skipped",
)

ADDED_KEYS: dict[str, Any] = {
    "sampling.top_k": None,
    "sampling.top_p": None,
    "data.filter": None,
    "data.score_map": None,
    "data.chat_template_kwargs": None,
    "data.columns.conversation": None,
    "reward.*any_of": False,
    "reward.*input": "auto",
    "adapter.experts": None,
    "env.kind": "none",
    "ppo.turn_gamma": 1.0,
    "ppo.critic_lam": None,
    "ppo.loss": "ppo",
    "ppo.mask_truncated": False,
    "ppo.resample_rounds": 0,
    "ppo.importance_cap": None,
    "ppo.staleness": 0,
    "data.split_seed": None,
}
"""Patterns for the settings that an earlier release lacked, each with the value that does what that release did."""


def algorithm_changes(saved: Mapping[str, Any], settings: Mapping[str, Any]) -> list[str]:
    """Return the settings that would train differently from the `saved` ones."""
    before, now = flatten(saved), flatten(settings)
    before |= {key: _value_before_it_existed(key) for key in now if key not in before}
    return [
        f"{key}={_shown(now.get(key))} (was {_shown(value)})"
        for key, value in before.items()
        if now.get(key) != value and not any(fnmatchcase(key, pattern) for pattern in _FREE_TO_CHANGE)
    ]


def _value_before_it_existed(key: str) -> Any:
    """An entry that a mapping such as `data.score_map` has gained was null."""
    return next((value for pattern, value in ADDED_KEYS.items() if fnmatchcase(key, pattern)), None)


def _shown(value: Any) -> Any:
    return "null" if value is None else value
