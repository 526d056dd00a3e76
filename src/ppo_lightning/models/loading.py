"""Loading weights onto a device, after checking that they can fit."""

from dataclasses import dataclass, replace
from typing import Any

import psutil
import torch
from transformers import PreTrainedModel
from transformers.activations import NewGELUActivation

from ppo_lightning.config.groups import HardwareSettings, ModelSettings, Quantization
from ppo_lightning.errors import UserError
from ppo_lightning.models.matmul import route_linear_layers
from ppo_lightning.models.quantization import BYTES, keep_trainable, quantization_config
from ppo_lightning.pretrained import Source

TRAINING_BYTES = 16
"""For each trained weight: itself, its gradient and AdamW's two averages, in float32."""


@dataclass(frozen=True)
class Placement:
    """Where and how a model runs."""

    device: torch.device
    dtype: torch.dtype
    max_tokens: int
    quantization: Quantization = None

    @classmethod
    def choose(
        cls, model: ModelSettings, hardware: HardwareSettings, device: torch.device, precision: str
    ) -> "Placement":
        if model.dtype != "auto":
            dtype = getattr(torch, model.dtype)
        elif device.type == "cpu":
            dtype = torch.float32
        else:
            dtype = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}.get(precision, torch.float32)
        return cls(device, dtype, hardware.max_tokens or (512 if device.type == "cpu" else 4096), model.quantization)

    def quantized(self, quantization: Quantization) -> "Placement":
        """Return the same placement for another model, which has its own quantization or none."""
        return replace(self, quantization=quantization)

    @property
    def memory(self) -> int:
        if self.device.type == "cuda":
            return torch.cuda.get_device_properties(self.device).total_memory
        return psutil.virtual_memory().total


def load_weights(
    auto_class: Any, source: Source, placement: Placement, tuned: bool = False, **options: Any
) -> tuple[PreTrainedModel, set[str]]:
    """Return the base model of `source` in eval mode, and the names of the weights that its files did not fill."""
    with source.loading(), torch.device("meta"):
        outline = auto_class.from_config(source.config(), trust_remote_code=source.trusted)
    _check_fits(outline.num_parameters(), source, placement, tuned)
    if placement.quantization:
        options["quantization_config"] = quantization_config(placement.quantization, outline, placement.dtype)
    with source.loading():
        model, report = auto_class.from_pretrained(
            source.base,
            dtype=placement.dtype,
            device_map=placement.device,
            trust_remote_code=source.trusted,
            output_loading_info=True,
            **options,
        )
    _fuse_gelu(model)
    keep_trainable(model)
    route_linear_layers(model)
    return model.eval(), {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}


def _fuse_gelu(model: PreTrainedModel) -> None:
    """Replace GPT-2's activation, which is written out in eight operations, with the same function in one."""
    for name, module in list(model.named_modules()):
        if isinstance(module, NewGELUActivation):
            model.set_submodule(name, torch.nn.GELU(approximate="tanh"))


def _check_fits(weights: int, source: Source, placement: Placement, tuned: bool) -> None:
    """Refuse before the download what cannot fit even without activations."""
    needed = weights * (TRAINING_BYTES if tuned else BYTES.get(str(placement.quantization), placement.dtype.itemsize))
    if needed > placement.memory:
        cures = ["adapter=lora"] * tuned + ["model.dtype=bfloat16"] * (placement.dtype.itemsize > 2)
        cures += ["model.quantization=nf4"] * (placement.quantization != "nf4")
        raise UserError(
            f"{source.key}={source.top} has {weights / 1e9:.1f} billion weights and needs at least "
            f"{needed / 1e9:.0f} GB, but this {placement.device.type} has {placement.memory / 1e9:.0f} GB. "
            f"Use {', '.join([*cures, 'a smaller model'])} or a device with more memory."
        )
