"""The model card: how an exported model was trained."""

from collections.abc import Iterator, Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

import yaml

from ppo_lightning.config.paths import CODE_KEYS, PATH_KEYS, public_name
from ppo_lightning.models.scorer import HEAD_FILE


def write_card(folder: Path, method: str, config: Mapping[str, Any], steps: int, metrics: Mapping[str, float]) -> None:
    """`method` says what the model is, as the start of a sentence."""
    is_adapter = (folder / "adapter_config.json").exists()
    header = {"library_name": "peft" if is_adapter else "transformers", "tags": ["ppo-lightning", config["stage"]]}
    base = Path(config["model"]["name"])
    if not (base.is_absolute() or base.exists()):
        header["base_model"] = config["model"]["name"]
    tuned = "an adapter, to be loaded over its base model" if is_adapter else "the whole model"
    table = "".join(f"| `{name}` | {value:.4g} |\n" for name, value in metrics.items())
    # An indented block stays text whatever the settings hold.
    settings = "".join(f"    {line}\n" for line in yaml.safe_dump(_shareable(config), sort_keys=False).splitlines())
    data = "data.sources" if config.get("data", {}).get("sources") else "data.train"
    text = (
        f"---\n{yaml.safe_dump(header)}---\n\n# Model card\n\n"
        f"{method}, for {steps} steps, with ppo_lightning {version('ppo-lightning')}. "
        f"This folder holds {tuned}.\n\n"
        + "".join(f"{hint}\n\n" for hint in _hints(folder, config))
        + (f"## Validation\n\n| Metric | Value |\n|---|---|\n{table}\n" if metrics else "")
        + f"## Settings\n\nThe starting model is `model.name`, and the data `{data}`.\n\n{settings}"
    )
    (folder / "README.md").write_text(text, encoding="utf-8")


def _hints(folder: Path, config: Mapping[str, Any]) -> Iterator[str]:
    """Yield hints for someone who loads the folder with plain transformers."""
    if (folder / "adapter_config.json").exists() and (folder / "generation_config.json").exists():
        yield (
            "transformers takes an adapter's generation settings from its base. To stop at every token that training "
            "stopped at, give `generate` the `GenerationConfig.from_pretrained` of this folder."
        )
    if (folder / HEAD_FILE).exists():
        yield f"Load it with `AutoModel`. The head that turns its last hidden state into a score is in `{HEAD_FILE}`."
    if stops := config.get("sampling", {}).get("stop"):
        yield f"Its completions ended at {len(stops)} stop strings. Give `generate` the `sampling.stop` below."
    if (folder / "Modelfile").exists():
        yield "For Ollama, run `ollama create NAME` in this folder."


def _shareable(value: Any, key: str = "") -> Any:
    """Return settings without local folders, addresses and other models' prompts, since a card is for publishing."""
    is_prompt = key in ("instruction", "context") and isinstance(value, str) and public_name(value) == value
    if value and (is_prompt or key in ("url", "extra_body", "command")):
        return "(not shown)"
    if isinstance(value, Mapping):
        return {name: _shareable(inner, name) for name, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_shareable(inner, key) for inner in value]
    return public_name(value) if isinstance(value, str) and key in (*PATH_KEYS, *CODE_KEYS, "instruction") else value
