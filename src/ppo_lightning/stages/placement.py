"""What a stage needs of its Trainer, and the placement that follows from it."""

from dataclasses import asdict, replace

import torch
from lightning import Trainer
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy

from ppo_lightning.config.base import flatten
from ppo_lightning.config.stage_base import StageConfig
from ppo_lightning.errors import UserError
from ppo_lightning.models.loading import LOWER_PRECISIONS, Placement
from ppo_lightning.models.sharding import Shards
from ppo_lightning.pretrained import Source
from ppo_lightning.ranks import Ranks
from ppo_lightning.stages.datamodule import DataModule
from ppo_lightning.stages.memory import MemoryModel, Workload
from ppo_lightning.stages.strategy import ShardedStrategy


def stage_placement(config: StageConfig, device: torch.device, precision: str) -> Placement:
    placement = Placement.choose(config.model, config.hardware, device, precision)
    # Tuned weights are float32, and a reference that is rounded differently would start at a KL above 0.
    is_float32 = config.trains_every_weight and config.model.dtype == "auto"
    dtype = torch.float32 if is_float32 else placement.dtype
    return replace(placement, dtype=dtype, autocast_dtype=LOWER_PRECISIONS.get(precision))


def export_placement(config: StageConfig) -> Placement:
    # Merged into quantized weights, an adapter would be rounded away.
    return replace(stage_placement(config, torch.device("cpu"), "32-true"), for_export=True).quantized(None)


def placement_under(trainer: Trainer, config: StageConfig, source: Source, workload: Workload) -> Placement:
    """Return the placement on the Trainer's device, with the budget that fits it."""
    ranks, strategy, hardware = Ranks(trainer.world_size, trainer.global_rank), trainer.strategy, config.hardware
    placement = stage_placement(config, strategy.root_device, trainer.precision)
    memory = MemoryModel(config, source, placement, workload, ranks.count, trainer.num_devices)
    placement = replace(placement, ranks=ranks, budget=memory.plan())
    placement.budget.agree(ranks)
    if not isinstance(strategy, ShardedStrategy):
        return placement
    gathers = all(ranks.gather(memory.gathers_to_sample))
    shards = Shards(strategy.device_mesh["data_parallel"], ranks, hardware.cpu_offload, gathers)
    return replace(placement, shards=shards, shard_rewards_from=hardware.shard_rewards_from)


def check_trainer(trainer: Trainer, config: StageConfig) -> None:
    strategy = trainer.strategy
    if not isinstance(data := getattr(trainer, "datamodule", None), DataModule):
        raise UserError("Pass datamodule=ppo_lightning.DataModule(config) to the Trainer.")
    own, other = flatten(asdict(config)), flatten(asdict(data.config))
    if keys := [key for key in own if key in other and own[key] != other[key]]:
        raise UserError(f"The module and the DataModule differ in {', '.join(keys)}. Give both the same config.")
    if not isinstance(strategy, SingleDeviceStrategy | DDPStrategy | ShardedStrategy):
        raise UserError(
            f"Under {type(strategy).__name__}, ranks that sample different lengths would hang. "
            'Use strategy="ddp", or `ppo-train hardware=fsdp`.'
        )
    if isinstance(strategy, DDPStrategy) and strategy._start_method != "popen":
        raise UserError(
            "Under ddp_spawn, ddp_fork and ddp_notebook, the trained model would end with the processes that hold it. "
            'Use strategy="ddp" in a script, or devices=1.'
        )
    if trainer.precision not in ("32-true", "bf16-mixed", "16-mixed"):
        raise UserError(
            f"With precision={trainer.precision}, the trained weights would not be float32, and small updates would "
            'be rounded away. Use "bf16-mixed", with model.dtype for the frozen weights.'
        )
    actual = {
        "accelerator": strategy.root_device.type,
        "precision": trainer.precision,
        "devices": trainer.num_devices,
        "deterministic": config.hardware.deterministic and torch.are_deterministic_algorithms_enabled(),
        "strategy": "ddp"
        if isinstance(strategy, DDPStrategy)
        else "fsdp"
        if isinstance(strategy, ShardedStrategy)
        else "one device",
    }
    for key, value in actual.items():
        if (wanted := getattr(config.hardware, key)) not in ("auto", None, value):
            raise UserError(f"hardware.{key}={wanted}, but the Trainer has {value}. Make them agree.")
