"""What the three stages share: how a stage meets Lightning, from loading to reporting and checkpoints."""

import logging
from collections.abc import Mapping
from copy import copy
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Generic, Self, TypeVar

import torch
from lightning import LightningModule
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torchmetrics import Metric

from ppo_lightning.config.changes import algorithm_changes
from ppo_lightning.config.stages import FORMAT_VERSION, StageConfig
from ppo_lightning.data.datamodule import DataModule
from ppo_lightning.data.formatter import Formatter
from ppo_lightning.errors import UserError
from ppo_lightning.files import replacing
from ppo_lightning.kernels.allocator import keep_freed_memory
from ppo_lightning.models.loading import Placement
from ppo_lightning.models.quantization import is_quantized
from ppo_lightning.models.weights import fingerprint_of, load_trained_state, trained_state
from ppo_lightning.pretrained import Source, locate_model
from ppo_lightning.seeding import derive_seed
from ppo_lightning.stages.placement import export_placement, placement_under
from ppo_lightning.stages.strategy import ShardedStrategy
from ppo_lightning.stages.updater import Updater

log = logging.getLogger(__name__)

Config = TypeVar("Config", bound=StageConfig)


class Stage(LightningModule, Generic[Config]):
    """A stage under manual optimization, whose `global_step` rises once a `training_step`."""

    config_class: ClassVar[type[StageConfig]]
    goal: ClassVar[tuple[str, int]] = ("val/loss", -1)
    """The validation metric that says which step was best, and its sign."""
    merges_by_default: ClassVar[bool] = False

    def __init__(self, config: Config) -> None:
        super().__init__()
        if not isinstance(config, self.config_class):
            raise UserError(
                f"{type(self).__name__} got a {type(config).__name__}. Pass {self.config_class.__name__}(...)."
            )
        self.config: Config = config
        self.automatic_optimization = False
        self.is_built = False
        self.is_mid_update = False
        """Whether the weights are part of the way through a step, and so must not be saved."""
        self.validation_metrics: dict[str, float] = {}
        self.samples: list[dict[str, Any]] = []
        """Of the latest training step or validation: dicts of `prompt`, `completion` and whatever else is known."""
        for note in config.idle_settings():
            log.warning("%s", note)

    def build(self, placement: Placement, formatter: Formatter) -> None:
        """Load the models that a checkpoint restores. It needs no Trainer."""
        raise NotImplementedError

    def write_model(self, folder: Path, merged: bool | None) -> None:
        """Write the model as a Hugging Face folder. Merging an adapter uses this module up."""
        raise NotImplementedError

    def export(self, folder: str | Path, merged: bool | None = None) -> None:
        """Write the model into a new folder, for plain transformers or peft. Training can go on afterwards."""
        if not self.is_built:
            raise UserError("The module has no model yet. Call Trainer.fit before export.")
        if self.ranks.index > 0:
            return
        if (path := Path(folder).expanduser().resolve()).is_file() or any(path.glob("*")):
            raise UserError(f"{folder} exists, and export never overwrites. Give a new folder.")
        is_lora = self.config.adapter.kind == "lora"
        if merged is None and is_lora:
            # An adapter finds its base by name, and a loaded model need not be what the files of that name hold.
            loaded = self.source.model
            merged = self.merges_by_default or (loaded is not None and not is_quantized(loaded))
        with replacing(path) as draft:
            (self._spare() if merged and is_lora else self).write_model(draft, merged)

    def _spare(self) -> Self:
        """Return this module with a second model, unquantized and on the CPU, that has the same trained weights."""
        spare = copy(self)
        spare._modules = dict(self._modules)
        with torch.random.fork_rng(devices=[]):
            spare.load(export_placement(self.config), self.formatter)
        if spare.fingerprint != self.fingerprint:
            raise UserError("The starting model has changed since training began. Restore it, or set merged=False.")
        spare.load_state_dict(trained_state(self))
        return spare

    @property
    def data(self) -> DataModule:
        return self.trainer.datamodule  # type: ignore[attr-defined]

    @cached_property
    def source(self) -> Source:
        return locate_model(self.config.model)

    def use_loaded(self, model: Any, tokenizer: Any) -> None:
        if isinstance(model, str | Path):
            raise UserError(f"model= takes a loaded model. Give the config model={{'name': '{model}'}} in its place.")
        if model is not None and self.config.model.quantization:
            raise UserError("model.quantization acts while weights are read. Set model.name in place of model=.")
        if model is not None:
            self.source = Source.of(model, tokenizer)
        elif tokenizer is not None:
            raise UserError("tokenizer= goes with a loaded model. Pass model= as well, or neither.")

    def configure_callbacks(self) -> list[Any]:
        """Refuse what Lightning is about to refuse, but with the cure. It calls this before its own checks."""
        if self.trainer.accumulate_grad_batches != 1 or self.trainer.gradient_clip_val:
            raise UserError(
                "A step takes its own optimizer steps, so the Trainer cannot accumulate or clip gradients. "
                "Set ppo.minibatch_size or batch_size, hardware.max_tokens and optim.max_grad_norm in the config."
            )
        return []

    def setup(self, stage: str) -> None:
        if isinstance(strategy := self.trainer.strategy, DDPStrategy):
            # Every rank loads the same weights, and a pass may leave some of them out.
            strategy._ddp_kwargs |= {"find_unused_parameters": True, "broadcast_buffers": False, "init_sync": False}

    def configure_model(self) -> None:
        if not self.is_built:
            self.load(placement_under(self.trainer, self.config, self.source), self.data.formatter)

    def load(self, placement: Placement, formatter: Formatter) -> None:
        self.placement, self.ranks, self.formatter = placement, placement.ranks, formatter
        self.updater = Updater(self, self.config.optim, self.ranks)
        torch.manual_seed(derive_seed(self.config.seed, "weights"))
        self.build(placement, formatter)
        self.fingerprint, self.is_built = fingerprint_of(self.source), True

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameter_groups(), **self._adamw_options(), fused=True)

    def settings(self) -> dict[str, Any]:
        """Return the config as plain values, with the optimizer's defaults filled in."""
        values = asdict(self.config)
        values["optim"] |= {"lr": self.parameter_groups()[0]["lr"], **self._adamw_options()}
        return values

    def parameter_groups(self) -> list[dict[str, Any]]:
        """Return the trainable weights with their full learning rates. Each group's gradient is clipped alone."""
        raise NotImplementedError

    def group(self, module: nn.Module, lr: float) -> dict[str, Any]:
        if not (weights := [weight for weight in module.parameters() if weight.requires_grad]):
            raise UserError("The model has no weight to train. Check adapter.target_modules, or set adapter=none.")
        return {"params": weights, "lr": lr}

    def on_train_start(self) -> None:
        if len({*self.ranks.gather((self.global_step, self.data.split.fingerprint, self.fingerprint))}) > 1:
            raise UserError("The ranks see different data, weights or checkpoints. Put them on a shared file system.")
        if self.placement.device.type == "cpu":
            keep_freed_memory()
        self._full_rates = [group["lr"] for group in self.parameter_groups()]
        for group in self.trainer.optimizers[0].param_groups:
            group.update(self._adamw_options())  # A checkpoint has brought its own.
        for state in self.trainer.optimizers[0].state.values():
            state |= {name: value.clone() for name, value in state.items()}  # Until now, a view of the checkpoint.

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        """Set what depends on the step alone, so that a resumed run has nothing to restore."""
        self.step = self.global_step + 1
        self.updater.begin_step(self._full_rates)
        torch.manual_seed(derive_seed(self.config.seed, "step", self.step, self.ranks.index))
        self.samples = []

    def finish_step(self, metrics: Mapping[str, Any]) -> dict[str, Any]:
        """Report a training step, and return what `training_step` hands to callbacks."""
        self.is_mid_update = False
        return {"metrics": self.report({**metrics, "optim/lr": self.trainer.optimizers[0].param_groups[0]["lr"]})}

    def report(self, metrics: Mapping[str, Any]) -> dict[str, float]:
        """Send metrics to callbacks and loggers under the step that has just ended, counted from 1."""
        values = {name: _take(value) for name, value in metrics.items()}
        values = {name: value for name, value in values.items() if abs(value) < float("inf")}
        self.log_dict(values, logger=False, batch_size=1)
        for logger in self.loggers:
            logger.log_metrics(values, step=self.global_step)
        return values

    def on_validation_start(self) -> None:
        self.samples = []

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        state = trained_state(self)
        if isinstance(strategy := self.trainer.strategy, ShardedStrategy):
            state = {name: strategy.on_first_rank(tensor) for name, tensor in state.items()}
        checkpoint["state_dict"] = state
        checkpoint["skipped_in_a_row"] = self.updater.skipped_in_a_row
        checkpoint["format_version"] = FORMAT_VERSION
        checkpoint["config"] = self.settings()
        checkpoint["text_format"] = asdict(self.formatter.format)
        checkpoint["fingerprint"] = self.fingerprint

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.updater.skipped_in_a_row = checkpoint["skipped_in_a_row"]
        changes = algorithm_changes(checkpoint["config"], self.settings())
        if checkpoint["fingerprint"] != self.fingerprint:
            changes.append(f"the frozen weights of model.name={self.config.model.name}")
        if changes and not self.config.allow_changes:
            raise UserError(
                f"These differ from the checkpoint: {'; '.join(changes)}. "
                "Give the settings in the run's config.yaml, or set allow_changes=true."
            )

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        """Load a checkpoint's weights, which are all the trained ones and no others."""
        left_out = ("policy.critic.", "policy.value_head.") if self.placement.for_export else ()
        load_trained_state(self, {name: x for name, x in state_dict.items() if not name.startswith(left_out)})

    def _adamw_options(self) -> dict[str, Any]:
        optim = self.config.optim
        return {"betas": optim.betas or self.config.default_betas, "weight_decay": optim.weight_decay}


def _take(value: Any) -> float:
    """Return a number, or a metric's value, after which the metric starts afresh."""
    if not isinstance(value, Metric):
        return float(value)
    result = float(value.compute())
    value.reset()
    return result
