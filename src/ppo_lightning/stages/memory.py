"""How much memory a run will need on each device, from the models' configs alone."""

from dataclasses import dataclass
from math import ceil

import psutil
from torch import nn
from transformers.pytorch_utils import Conv1D

from ppo_lightning.blocks import blocks
from ppo_lightning.config.groups import AdapterSettings, LoraSettings, NoAdapter, PromptSettings
from ppo_lightning.config.ppo import SeparateCritic
from ppo_lightning.config.rewards import CombinedReward, ModelTerm
from ppo_lightning.config.stages import PPOConfig, RewardConfig, StageConfig
from ppo_lightning.kernels.attention import KEPT_LENGTHS
from ppo_lightning.models.adapters import default_rank
from ppo_lightning.models.head import KEPT_LOGITS, chunk_size
from ppo_lightning.models.loading import TRAINING_BYTES, Placement
from ppo_lightning.models.quantization import BYTES
from ppo_lightning.pretrained import Source, locate, locate_model

CUDA_CONTEXT = 1e9
LIBRARY_BUFFERS = 0.15e9


class Shape:
    """The sizes of a model that decide its memory."""

    def __init__(self, source: Source) -> None:
        meta_model = source.meta_model()
        config, self.weights = meta_model.config.get_text_config(), meta_model.num_parameters()
        self.vocabulary, self.width = meta_model.get_input_embeddings().weight.shape
        self.layers = [
            {name: part.weight.shape for name, part in block.named_modules() if isinstance(part, nn.Linear | Conv1D)}
            for block in blocks(meta_model).values()
        ] or [{}]
        self.in_blocks = sum(weight.numel() for block in blocks(meta_model).values() for weight in block.parameters())
        self.heads = heads = getattr(config, "num_attention_heads", 1)
        self.cache_width = 2 * self.width * (getattr(config, "num_key_value_heads", None) or heads) // heads

    def trained(self, adapter: AdapterSettings) -> int:
        if not isinstance(adapter, LoraSettings):
            return adapter.length * self.width if isinstance(adapter, PromptSettings) else self.weights
        ends = tuple(f".{name}" for name in adapter.target_modules or ()) or ""
        top = self.layers[-(adapter.layers or 0) :]
        sides = sum(sum(shape) for layer in top for name, shape in layer.items() if f".{name}".endswith(ends))
        return sides * (adapter.r or default_rank(self.width))

    def frozen_bytes(self, itemsize: int, quantization: str | None) -> float:
        return self.in_blocks * BYTES.get(str(quantization), itemsize) + (self.weights - self.in_blocks) * itemsize

    def activations(self, adapter: AdapterSettings, checkpointed: bool, attended: int) -> int:
        """Return how many values a token leaves for the backward pass: about each linear layer's input and output.

        `attended` is for how many tokens it keeps attention weights.
        """
        depth = min(getattr(adapter, "layers", None) or len(self.layers), len(self.layers))
        a_block = sum(map(sum, self.layers[-1].values())) + self.heads * attended
        return depth * self.width + a_block if checkpointed else depth * a_block


@dataclass
class MemoryEstimate:
    parts: dict[str, float]
    available: float
    checkpoint: float
    """The size of one on disk."""

    @property
    def total(self) -> float:
        return sum(self.parts.values())

    def __str__(self) -> str:
        parts = ", ".join(f"{name} {size / 1e9:.1f}" for name, size in self.parts.items() if size >= 5e7)
        return f"Memory: about {self.total / 1e9:.1f} of {self.available / 1e9:.1f} GB on each device ({parts})"


def estimate_memory(
    config: StageConfig, source: Source, placement: Placement, longest: int, ranks: int = 1, local_ranks: int = 1
) -> MemoryEstimate:
    """`longest` is the most tokens in a row, and `local_ranks` how many of the `ranks` run on this machine."""
    hardware, shape, size = config.hardware, Shape(source), placement.dtype.itemsize
    is_sharded, is_cpu = hardware.strategy == "fsdp", placement.device.type == "cpu"
    share = (0 if hardware.cpu_offload and not is_cpu else 1 / ranks) if is_sharded else 1
    learners = {"policy" if not isinstance(config, RewardConfig) else "model": (shape, config.adapter)}
    if isinstance(config, PPOConfig) and isinstance(critic := config.critic, SeparateCritic):
        own = Shape(locate(critic.name, "critic.name", source.trusted)) if critic.name else shape
        learners["critic"] = own, LoraSettings() if isinstance(config.adapter, PromptSettings) else config.adapter
    is_full = config.trains_every_weight
    trained = sum(own.trained(how) for own, how in learners.values() if is_full or not isinstance(how, NoAdapter))
    parts = {
        name: share * (4 * own.weights if is_full else own.frozen_bytes(size, placement.quantization))
        for name, (own, _) in learners.items()
    }
    # DDP reduces gradients through a second copy of them.
    parts["optimizer"] = share * trained * (TRAINING_BYTES - 4 * is_full + 4 * (ranks > 1 and not is_sharded))

    rows = ceil((config.minibatch_size if isinstance(config, PPOConfig) else config.rows_a_step) / ranks)
    tokens = max(longest, min(placement.max_tokens, rows * longest))
    keeps_weights = is_cpu and (is_full or size == 4) and longest >= KEPT_LENGTHS[0]
    attended = min(longest, KEPT_LENGTHS[-1]) * 2 // 3 if keeps_weights else 0
    values = sum(own.activations(how, hardware.activation_checkpointing, attended) for own, how in learners.values())
    working = {"activations": tokens * values * (4 if is_full and is_cpu else size if is_cpu else max(size, 2))}
    if not isinstance(config, RewardConfig):
        logits = min(tokens * shape.vocabulary, KEPT_LOGITS) + 2 * chunk_size(is_cpu) * shape.vocabulary
        working["activations"] += 4 * logits + 4 * is_full * shape.vocabulary * shape.width
    if isinstance(config, PPOConfig):
        parts["reference"] = share * is_full * shape.weights * size
        parts["reward"] = _reward_bytes(config, size, share)
        decoded = min(hardware.max_rows, ceil(config.ppo.rollout_size / ranks))
        working["KV cache"] = decoded * longest * len(shape.layers) * shape.cache_width * (4 if is_full else size)
        if is_sharded and gathers_to_sample(config, source, placement, local_ranks):
            working["gathered policy"] = working.pop("KV cache") + shape.weights * (4 if is_full else size)
    largest = max(working, key=lambda name: working[name])  # Sampling and updating take turns.
    parts[largest] = working[largest]
    if is_sharded:
        gathered = shape.weights - shape.in_blocks + 3 * shape.in_blocks / len(shape.layers)
        parts["gathered weights"] = gathered * (12 if is_full else size)
    parts["libraries"] = psutil.Process().memory_info().rss + LIBRARY_BUFFERS if is_cpu else CUDA_CONTEXT
    return MemoryEstimate(parts, _own_memory(placement, local_ranks), 12 * trained)


def gathers_to_sample(config: StageConfig, source: Source, placement: Placement, local_ranks: int) -> bool:
    if config.hardware.gather_to_sample != "auto":
        return config.hardware.gather_to_sample
    size = 4 if config.trains_every_weight else placement.dtype.itemsize
    return source.meta_model().num_parameters() * size < _own_memory(placement, local_ranks) / 4


def cures(config: StageConfig, estimate: MemoryEstimate) -> list[str]:
    """Return the settings that would lower the estimate."""
    hardware, is_sharded = config.hardware, config.hardware.strategy == "fsdp"
    helps = {
        "adapter=lora": config.trains_every_weight,
        "a lower hardware.max_tokens": "activations" in estimate.parts,
        "hardware.activation_checkpointing=true": not hardware.activation_checkpointing,
        "a lower hardware.max_rows": "KV cache" in estimate.parts,
        "hardware.gather_to_sample=false": "gathered policy" in estimate.parts,
        "model.quantization=nf4": not is_sharded and config.model.quantization != "nf4",
        "hardware=fsdp over several GPUs": not is_sharded,
        "hardware.cpu_offload=true": is_sharded and not hardware.cpu_offload,
    }
    return [cure for cure in helps if helps[cure]]


def _own_memory(placement: Placement, local_ranks: int) -> float:
    return placement.memory / (local_ranks if placement.device.type == "cpu" else 1)


def _reward_bytes(config: PPOConfig, itemsize: int, share: float) -> float:
    total, reward = 0.0, config.reward
    for term in reward.terms.values() if isinstance(reward, CombinedReward) else [reward]:
        if isinstance(term, ModelTerm) and not getattr(getattr(term, "endpoint", None), "url", None):
            shape = Shape(locate_model(term, "reward"))
            is_large = shape.weights >= config.hardware.shard_rewards_from and not term.quantization
            total += shape.frozen_bytes(itemsize, term.quantization) * (share if is_large else 1)
    return total
