"""From the `hardware` settings to a device and a precision."""

from dataclasses import replace

import torch

from ppo_lightning.config.groups import HardwareSettings, ModelSettings
from ppo_lightning.errors import UserError
from ppo_lightning.models.loading import Placement


def choose_accelerator(hardware: HardwareSettings) -> str:
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if hardware.accelerator == "auto":
        return next(name for name in present if present[name])
    if not present[hardware.accelerator]:
        raise UserError(
            f"torch {torch.__version__} finds no {hardware.accelerator} device. "
            "Set hardware=cpu, or install a build that does with `make setup TORCH=<requirement>`."
        )
    return hardware.accelerator


def choose_precision(hardware: HardwareSettings) -> str:
    accelerator = choose_accelerator(hardware)
    if hardware.precision == "16-mixed" and accelerator == "cpu":
        raise UserError("hardware.precision=fp16 needs a GPU. Use bf16 or fp32 on a CPU.")
    if hardware.precision != "auto":
        return hardware.precision
    if accelerator != "cuda":
        return "32-true"
    return "bf16-mixed" if torch.cuda.is_bf16_supported(including_emulation=False) else "16-mixed"


def inference_placement(model: ModelSettings, hardware: HardwareSettings) -> Placement:
    """Without training there are no float32 weights to mix with, so a lower precision is simply the weights' dtype."""
    precision = choose_precision(hardware)
    if model.dtype == "auto" and precision == "bf16-mixed":
        model = replace(model, dtype="bfloat16")
    return Placement.choose(model, hardware, torch.device(choose_accelerator(hardware)), precision)
