"""The model card: how an exported model was trained."""

from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

import yaml

METHODS = {
    "sft": "A language model trained by supervised fine-tuning",
    "reward": "A reward model trained on scores or preference pairs",
    "ppo": "A language model trained by {method} against a reward, with a KL penalty towards its starting model",
}


def write_card(folder: Path, config: Mapping[str, Any], steps: int, metrics: Mapping[str, float]) -> None:
    is_adapter = (folder / "adapter_config.json").exists()
    header = {"library_name": "peft" if is_adapter else "transformers", "tags": ["ppo-lightning", config["stage"]]}
    if not ((base := Path(config["model"]["name"])).is_absolute() or base.exists()):
        header["base_model"] = config["model"]["name"]
    tuned = "an adapter, to be loaded over its base model" if is_adapter else "the whole model"
    advantage = config.get("ppo", {}).get("advantage", "gae")
    method = METHODS[config["stage"]].format(method="PPO" if advantage == "gae" else advantage.upper())
    table = "".join(f"| `{name}` | {value:.4g} |\n" for name, value in metrics.items())
    # An indented block stays text whatever the settings hold.
    settings = "".join(f"    {line}\n" for line in yaml.safe_dump(_shareable(config), sort_keys=False).splitlines())
    text = (
        f"---\n{yaml.safe_dump(header)}---\n\n# Model card\n\n"
        f"{method}, for {steps} steps, with ppo_lightning {version('ppo-lightning')}. "
        f"This folder holds {tuned}.\n\n"
        + (f"## Validation\n\n| Metric | Value |\n|---|---|\n{table}\n" if metrics else "")
        + f"## Settings\n\nThe starting model is `model.name`, and the data `data.train`.\n\n{settings}"
    )
    (folder / "README.md").write_text(text, encoding="utf-8")


def _shareable(value: Any) -> Any:
    """Return settings with only the last part of each absolute path, since a card is made to be published."""
    if isinstance(value, Mapping):
        return {key: _shareable(inner) for key, inner in value.items()}
    return Path(value).name if isinstance(value, str) and Path(value).is_absolute() else value
