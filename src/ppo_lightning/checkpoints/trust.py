"""What a run stores is data. Its code runs, and its servers are reached, only if this user has trained it or says so.

As Jupyter does for notebooks, a signature of each of the user's own runs is kept in their data folder. Nothing in a run
folder can therefore make it trusted, and a run stays trusted when it is moved.
"""

import json
import logging
import re
from collections.abc import Collection, Mapping
from hashlib import blake2b
from pathlib import Path
from typing import Any

from platformdirs import user_data_path

from ppo_lightning.config.base import flatten
from ppo_lightning.errors import UserError

log = logging.getLogger(__name__)

_GRANTING_KEY = re.compile(
    r"(?s)(?!data\.(?!sources\.[^.]+\.reward\.)).*\.(function|factory|tools|trust_remote_code|url|key_variable)"
    r"|env\.(agent|command|cwd)"
)
"""Under `data`, only a source's reward can grant anything. The other keys there may have any name that a user likes."""
_NAMING_CODE = ("*.py", "config.json", "adapter_config.json", "tokenizer_config.json")
"""The files of a model that decide which code `trust_remote_code` runs."""

Settings = Mapping[str, Any]


def remember_run(stored: Settings, exported: Path | None = None) -> None:
    """Sign a run's settings. `exported` is its model's folder, whose code the signature covers too."""
    if grants(stored):
        _remember(_signature(stored, exported))


def remember_checkpoints(config: Settings) -> None:
    """Sign a checkpoint's settings, since it may leave its run folder. Sign the model's alone too, for an export."""
    remember_run(config)
    remember_run({"model": config["model"]})


def require_trust(
    path: Path, stored: Settings, used: Settings, given: Collection[str] = (), exported: Path | None = None
) -> None:
    """Refuse the code and servers that `used` inherits from someone else's run. The user has set the keys `given`."""
    of_run = grants(stored)
    inherited = {
        key: value
        for key, value in grants(used).items()
        if of_run.get(key) == value and not any(f"{key}.".startswith(f"{own}.") for own in given)
    }
    if inherited and not _signature(stored, exported).exists():
        raise _refusal(path, inherited)


def require_trust_in_model(path: Path, config: Settings) -> None:
    model = {"model": config["model"]}
    if grants(model) and not _signature(model).exists():
        raise _refusal(path, grants(model) | {"model.name": config["model"]["name"]})


def grants(settings: Settings) -> dict[str, Any]:
    """Return the settings that run code, reach a server, or send it a key."""
    flat = flatten(settings)
    found = {key: value for key, value in flat.items() if value and _GRANTING_KEY.fullmatch(key)}
    return found | ({"logger.kind": "wandb"} if flat.get("logger.kind") == "wandb" else {})


def _refusal(path: Path, refused: Settings) -> UserError:
    listed = "".join(f"\n  {key}={value}" for key, value in refused.items())
    return UserError(
        f"{path} is not known as a run that you have trained, and it names code to run or servers to reach:{listed}\n"
        "Read them, and add trust=true if you trust them."
    )


def _signature(stored: Settings, exported: Path | None = None) -> Path:
    """Return the file whose existence says that a run with these settings is the user's own."""
    names = {key: value for key, value in flatten(stored).items() if key.endswith(".name") or key == "output_dir"}
    digest = blake2b(json.dumps([grants(stored), names], sort_keys=True, default=str).encode(), digest_size=32)
    if exported and "model.trust_remote_code" in grants(stored):
        for path in sorted(path for pattern in _NAMING_CODE for path in exported.rglob(pattern)):
            digest.update(blake2b(path.name.encode() + path.read_bytes()).digest())
    return user_data_path("ppo_lightning") / "own_runs" / digest.hexdigest()


def _remember(signature: Path) -> None:
    try:
        signature.parent.mkdir(parents=True, exist_ok=True)
        signature.touch()
    except OSError as error:
        log.warning("Cannot write in %s (%s), so this run will need trust=true.", signature.parent, error.strerror)
