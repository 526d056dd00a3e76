"""The module of each stage, and the way back from a checkpoint to a model."""

from pathlib import Path
from typing import Any

import torch

from ppo_lightning.config.base import parse
from ppo_lightning.config.stages import STAGE_CONFIGS
from ppo_lightning.data.formatter import Formatter, TextFormat
from ppo_lightning.errors import UserError
from ppo_lightning.files import replacing
from ppo_lightning.models.weights import name_with_fingerprint
from ppo_lightning.origins import record_origins
from ppo_lightning.runs.card import write_card
from ppo_lightning.stages.base import Stage
from ppo_lightning.stages.placement import export_placement, stage_placement
from ppo_lightning.stages.ppo import PPOModule
from ppo_lightning.stages.reward import RewardModule
from ppo_lightning.stages.sft import SFTModule

STAGES: dict[str, type[Stage[Any]]] = {"sft": SFTModule, "reward": RewardModule, "ppo": PPOModule}


def rebuild(checkpoint: dict[str, Any], base: str | None = None, for_export: bool = False) -> Stage[Any]:
    """Return the checkpoint's module on the CPU, as it was before training. `base` replaces its `model.name`."""
    config = parse(STAGE_CONFIGS[checkpoint["config"]["stage"]], checkpoint["config"])
    config.model.name = base or name_with_fingerprint(config.model, checkpoint["fingerprint"])
    module = STAGES[config.stage](config)
    placement = export_placement(config) if for_export else stage_placement(config, torch.device("cpu"), "32-true")
    module.load(placement, Formatter(module.source.tokenizer(), TextFormat(**checkpoint["text_format"])))
    if module.fingerprint != checkpoint["fingerprint"]:
        raise UserError(f"{config.model.name} has other weights than this run started from. Set base to those.")
    return module


def export_checkpoint(module: Stage[Any], checkpoint: dict[str, Any], folder: Path, merged: bool | None) -> None:
    """Put the checkpoint's weights into `module`, and write them as a Hugging Face folder with a model card."""
    placement = module.placement
    if placement.shards or (placement.quantization and module.config.stage == "reward"):
        module = rebuild(checkpoint, for_export=True)
    module.load_state_dict(checkpoint["state_dict"])
    validation = checkpoint.get("callbacks", {}).get("Validation", {})
    metrics = validation["latest"] if validation.get("latest_step") == checkpoint["global_step"] else {}
    with replacing(folder) as draft:
        module.write_model(draft, merged)
        record_origins(draft, (module.source.base, module.source.adapter))
        write_card(draft, checkpoint["config"], checkpoint["global_step"], metrics)
