"""The module of each stage, and the way back from a checkpoint to a model."""

from pathlib import Path
from typing import Any

import torch

from ppo_lightning.config.base import parse
from ppo_lightning.config.stages import STAGE_CONFIGS
from ppo_lightning.data.formatter import Formatter, TextFormat
from ppo_lightning.errors import UserError
from ppo_lightning.files import replacing
from ppo_lightning.models.card import write_card
from ppo_lightning.models.loading import Placement
from ppo_lightning.origins import record_origins
from ppo_lightning.pretrained import locate_model
from ppo_lightning.stages.base import Stage
from ppo_lightning.stages.ppo import PPOModule
from ppo_lightning.stages.reward import RewardModule
from ppo_lightning.stages.setting import stage_placement
from ppo_lightning.stages.sft import SFTModule

STAGES: dict[str, type[Stage[Any]]] = {"sft": SFTModule, "reward": RewardModule, "ppo": PPOModule}


def rebuild(checkpoint: dict[str, Any], base: str | None = None) -> Stage[Any]:
    """Return the checkpoint's module on the CPU, as it was before training. `base` replaces its `model.name`."""
    config = parse(STAGE_CONFIGS[checkpoint["config"]["stage"]], checkpoint["config"])
    config.model.name = base or config.model.name
    module = STAGES[config.stage](config)
    formatter = Formatter(locate_model(config.model).tokenizer(), TextFormat(**checkpoint["text_format"]))
    module.load(stage_placement(config, torch.device("cpu"), "32-true"), formatter)
    if module.fingerprint != checkpoint["fingerprint"]:
        raise UserError(f"{config.model.name} has other weights than this run started from. Set base to those.")
    return module


def export_checkpoint(module: Stage[Any], checkpoint: dict[str, Any], folder: Path, merged: bool | None) -> None:
    """Put the checkpoint's weights into `module`, and write them as a Hugging Face folder with a model card."""
    if module.config.model.quantization and (merged or module.config.stage == "reward"):
        module = _unquantized(module)  # Merged into quantized weights, an adapter would be rounded away.
    module.load_state_dict(checkpoint["state_dict"])
    validation = checkpoint.get("callbacks", {}).get("Validation", {})
    metrics = validation["latest"] if validation.get("latest_step") == checkpoint["global_step"] else {}
    start = locate_model(module.config.model)
    with replacing(folder) as draft:
        module.export(draft, merged)
        record_origins(draft, (start.base, start.adapter))
        write_card(draft, checkpoint["config"], checkpoint["global_step"], metrics)


def _unquantized(module: Stage[Any]) -> Stage[Any]:
    config = module.config
    whole, cpu = STAGES[config.stage](config), torch.device("cpu")
    whole.load(Placement.choose(config.model, config.hardware, cpu, "32-true").quantized(None), module.formatter)
    return whole
