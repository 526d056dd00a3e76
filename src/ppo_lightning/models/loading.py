"""Loading weights onto a device, after checking that they can fit."""

import logging
import mmap
from contextlib import AbstractContextManager, nullcontext
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeVar

import psutil
import torch
from torch import nn
from torch.utils.serialization import config as serialization
from transformers import AutoModel, PreTrainedModel

from ppo_lightning.budget import Budget
from ppo_lightning.config.groups import HardwareSettings, ModelSettings, Quantization
from ppo_lightning.errors import UserError
from ppo_lightning.families import backbone_of
from ppo_lightning.fast_paths import TURNED_OFF, FastPaths
from ppo_lightning.kernels.fused import fuse_layers
from ppo_lightning.kernels.matmul import try_routing
from ppo_lightning.models.quantization import BYTES, keep_trainable, quantization_config
from ppo_lightning.models.sharding import Shards
from ppo_lightning.pretrained import Source
from ppo_lightning.ranks import Ranks

log = logging.getLogger(__name__)

Module = TypeVar("Module", bound=nn.Module)

TRAINING_BYTES = 16
"""For each trained weight: itself, its gradient and AdamW's two averages, in float32."""


LOWER_PRECISIONS = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}
USUAL_ROWS, FEW_ROWS = 64, 16


@dataclass(frozen=True)
class Placement:
    """Where and how a model runs."""

    device: torch.device
    dtype: torch.dtype
    budget: Budget
    quantization: Quantization = None
    autocast_dtype: torch.dtype | None = None
    """That of mixed precision, if the model runs under it."""
    kernels: bool = True
    compile: Literal["auto", True, False] = "auto"
    ranks: Ranks = field(default_factory=Ranks)
    shards: Shards | None = None
    shard_rewards_from: float = 0
    for_export: bool = False
    """Whether the model is only to be filled from a checkpoint and written, and never run."""

    @classmethod
    def choose(
        cls, model: ModelSettings, hardware: HardwareSettings, device: torch.device, precision: str
    ) -> "Placement":
        """Return a placement without autocast, and with the usual budgets for those that the user has not set."""
        if model.dtype != "auto":
            dtype = getattr(torch, model.dtype)
        else:
            dtype = torch.float32 if device.type == "cpu" else LOWER_PRECISIONS.get(precision, torch.float32)
        max_tokens = hardware.max_tokens or (1024 if device.type == "cpu" else 4096)
        budget = Budget(max_tokens, hardware.max_rows or USUAL_ROWS, bool(hardware.activation_checkpointing))
        return cls(device, dtype, budget, model.quantization, kernels=hardware.kernels, compile=hardware.compile)

    def autocast(self, enabled: bool = True) -> torch.autocast:
        """Return the context in which the model runs, whatever the caller's is."""
        enabled = enabled and self.autocast_dtype is not None
        return torch.autocast(self.device.type, self.autocast_dtype, enabled=enabled, cache_enabled=False)

    def quantized(self, quantization: Quantization) -> "Placement":
        """Return the same placement for another model, which has its own quantization or none."""
        return replace(self, quantization=quantization)

    def for_reward(self, source: Source, quantization: Quantization) -> "Placement":
        """Return the placement of a reward's model. A small one is faster whole, and a quantized one must be."""
        is_sharded = (
            self.shards and not quantization and source.meta_model().num_parameters() >= self.shard_rewards_from
        )
        return replace(self, quantization=quantization, autocast_dtype=None, shards=self.shards if is_sharded else None)

    def with_few_rows(self) -> "Placement":
        """Return the placement of a second model that samples. Its KV cache is not in the run's plan."""
        return replace(self, budget=replace(self.budget, max_rows=min(self.budget.max_rows, FEW_ROWS)))

    def shard(self, module: Module) -> Module:
        """Finish the loading of a module that has all its parts."""
        if self.shards:
            self.shards.shard(module)
        return module

    def unsharded(self) -> AbstractContextManager[None]:
        """Return the context for passes without gradients that every rank makes alike."""
        return self.shards.unsharded() if self.shards else nullcontext()

    def unfreeze(self, model: Module) -> Module:
        """Make every weight trainable, in float32. Sharding casts them later, a block at a time."""
        for weight in () if self.shards else model.parameters():
            weight.data = weight.data.float().contiguous()  # The optimizer would copy a transposed one every time.
        return model.requires_grad_()

    @property
    def memory(self) -> int:
        if self.device.type == "cuda":
            return torch.cuda.get_device_properties(self.device).total_memory
        return torch.mps.recommended_max_memory() if self.device.type == "mps" else psutil.virtual_memory().total

    @property
    def device_name(self) -> str:
        return torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else self.device.type


def load_weights(
    auto_class: Any, source: Source, placement: Placement, tuned: bool = False, merges: bool = False, **options: Any
) -> tuple[PreTrainedModel, set[str]]:
    """Return the base model of `source` in eval mode, and the names of the weights that its files did not fill.

    A model that is to be sharded stays a view of its files until then, unless the caller `merges` an adapter into it.
    """
    unrounded = replace(placement, dtype=torch.float32) if tuned else placement
    if source.model is not None:
        model, new_weights = _copy(source, unrounded, auto_class), set[str]()
    else:
        model, new_weights = _read(auto_class, source, unrounded, tuned, merges and bool(source.adapter), options)
    for weight in model.parameters():
        weight.frozen_dtype = placement.dtype
    keep_trainable(model)
    if placement.device.type == "cuda":
        # cuDNN's attention builds a graph for each new shape, and under a mask has given NaN gradients.
        torch.backends.cuda.enable_cudnn_sdp(False)
    model.fast_paths = backbone_of(model).fast_paths = _apply_kernels(model, placement, stays_frozen=not tuned)
    return model.eval(), new_weights


def _apply_kernels(model: PreTrainedModel, placement: Placement, stays_frozen: bool) -> FastPaths:
    if not placement.kernels:
        return {"fused_layers": TURNED_OFF, "cpu_matmul": TURNED_OFF}
    transpose = stays_frozen and not (placement.shards or placement.for_export)
    routing = try_routing(model, transpose) if placement.device.type == "cpu" else "it is for CPUs"
    return {"fused_layers": fuse_layers(model), "cpu_matmul": routing}


def _read(
    auto_class: Any, source: Source, placement: Placement, tuned: bool, merges: bool, options: dict[str, Any]
) -> tuple[PreTrainedModel, set[str]]:
    meta_model = source.meta_model(auto_class)
    _check_fits(meta_model.num_parameters(), source, placement, tuned and not placement.for_export)
    if placement.quantization:
        options["quantization_config"] = quantization_config(placement.quantization, meta_model, placement.dtype)
    if placement.shards and merges:
        log.info("Merging %s needs the whole model in host memory. To avoid that, ppo-export it first.", source.top)
    # Weights change in place, which under a shared mapping would change their file.
    privately = serialization.patch("load.mmap_flags", getattr(mmap, "MAP_PRIVATE", None))  # type: ignore[attr-defined]
    with source.loading(), privately:
        model, report = auto_class.from_pretrained(
            source.base,
            dtype="auto" if placement.shards and not merges else placement.dtype,
            device_map="cpu" if placement.shards else placement.device,
            trust_remote_code=source.trusted,
            output_loading_info=True,
            **options,
        )
    return model, {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}


def _copy(source: Source, placement: Placement, auto_class: Any) -> PreTrainedModel:
    """Return a copy of the user's loaded model, which training thereby leaves as it is."""
    original = backbone_of(source.model) if auto_class is AutoModel else source.model
    # Each weight goes straight to its place, or a copy for the CPU would first be made on the original's GPU.
    copies = {
        id(weight): nn.Parameter(weight.data.to(placement.device, placement.dtype, copy=True), weight.requires_grad)
        for weight in original.parameters()
        if type(weight) is nn.Parameter and weight.is_floating_point()
    }
    model = deepcopy(original, copies).to(placement.device)
    model.name_or_path = source.base  # An adapter names its base by this.
    return model


def _check_fits(weights: int, source: Source, placement: Placement, tuned: bool) -> None:
    """Refuse before the download what cannot fit even without activations."""
    needed = weights * (TRAINING_BYTES if tuned else BYTES.get(str(placement.quantization), placement.dtype.itemsize))
    if placement.shards and placement.device.type == "cuda":
        needed = 0 if placement.shards.offloads else needed / placement.ranks.count
    if needed > placement.memory:
        cures = ["adapter=lora"] * tuned + ["model.dtype=bfloat16"] * (placement.dtype.itemsize > 2)
        cures += ["model.quantization=nf4"] * (placement.quantization != "nf4")
        raise UserError(
            f"{source.key}={source.top} has {weights / 1e9:.1f} billion weights and needs at least "
            f"{needed / 1e9:.0f} GB, but this {placement.device.type} has {placement.memory / 1e9:.0f} GB. "
            f"Use {', '.join([*cures, 'a smaller model'])}, or hardware=fsdp over more GPUs."
        )
