"""What the three stages share: the optimizer step, reporting, and the content of a checkpoint."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

import torch
from lightning import LightningModule
from torch import Tensor, nn
from torchmetrics import Metric

from ppo_lightning.config.stages import FORMAT_VERSION, StageConfig, algorithm_changes
from ppo_lightning.data.datamodule import DataModule
from ppo_lightning.data.formatter import Formatter
from ppo_lightning.errors import UserError
from ppo_lightning.models.allocator import keep_freed_memory
from ppo_lightning.models.loading import Placement
from ppo_lightning.models.weights import frozen_fingerprint, load_trained_state, trained_state
from ppo_lightning.rl.schedule import lr_share
from ppo_lightning.seeding import derive_seed

Config = TypeVar("Config", bound=StageConfig)


class Stage(LightningModule, Generic[Config]):
    """A stage under manual optimization, whose `global_step` rises once a `training_step`."""

    goal: ClassVar[tuple[str, int]] = ("val/loss", -1)
    """The validation metric that says which step was best, and its sign."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.automatic_optimization = False
        self.is_built = False
        self.is_mid_update = False
        """Whether the weights are part of the way through a step, and so must not be saved."""
        self.validation_metrics: dict[str, float] = {}
        self.samples: list[dict[str, Any]] = []
        """Of the latest training step or validation: dicts of `prompt`, `completion` and whatever else is known."""

    def build(self, placement: Placement, formatter: Formatter) -> None:
        """Load the models that a checkpoint restores. It needs no Trainer."""
        raise NotImplementedError

    def export(self, folder: str | Path, merged: bool | None = None) -> None:
        """Write the model for plain transformers or peft. Merging an adapter ends this module's training."""
        raise NotImplementedError

    @property
    def data(self) -> DataModule:
        return self.trainer.datamodule  # type: ignore[attr-defined]

    def configure_model(self) -> None:
        if not self.is_built:
            self.load(self.choose_placement(), self.data.formatter)

    def choose_placement(self) -> Placement:
        self._check_trainer()
        device, precision = self.trainer.strategy.root_device, self.trainer.precision
        placement = Placement.choose(self.config.model, self.config.hardware, device, precision)
        # Tuned weights are float32, and a reference that is rounded differently would start at a KL above 0.
        is_float32 = self.config.trains_every_weight and self.config.model.dtype == "auto"
        return replace(placement, dtype=torch.float32) if is_float32 else placement

    def load(self, placement: Placement, formatter: Formatter) -> None:
        self.formatter = formatter
        torch.manual_seed(derive_seed(self.config.seed, "weights"))
        self.build(placement, formatter)
        self.fingerprint, self.is_built = frozen_fingerprint(self), True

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
        if self.device.type == "cpu":
            keep_freed_memory()
        self._full_rates = [group["lr"] for group in self.parameter_groups()]
        for group in self.trainer.optimizers[0].param_groups:
            group.update(self._adamw_options())  # A checkpoint has brought its own.
        # The fused optimizer pairs values by their place in memory, which for a weight depends on the machine.
        for weight, state in self.trainer.optimizers[0].state.items():
            for name, value in state.items():
                if value.shape == weight.shape and value.stride() != weight.stride():
                    state[name] = torch.empty_like(weight).copy_(value)

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        """Set what depends on the step alone, so that a resumed run has nothing to restore."""
        optim, self.step = self.config.optim, self.global_step + 1
        share = lr_share(self.global_step, optim.warmup_steps, optim.decay_steps, optim.final_lr_share)
        for group, rate in zip(self.trainer.optimizers[0].param_groups, self._full_rates, strict=True):
            group["lr"] = rate * share
        torch.manual_seed(derive_seed(self.config.seed, "step", self.step))
        self.samples = []

    def apply_gradients(self) -> Tensor:
        """Clip the gradients, take an optimizer step, and return the first group's gradient norm before clipping."""
        optimizer: Any = self.optimizers()
        if scaler := getattr(self.trainer.precision_plugin, "scaler", None):
            scaler.unscale_(optimizer.optimizer)
        limit = self.config.optim.max_grad_norm or float("inf")
        norms = [nn.utils.clip_grad_norm_(group["params"], limit) for group in optimizer.param_groups]
        if not scaler and not all(norm.isfinite() for norm in norms):
            raise UserError(
                f"The gradient at step {self.step} is not finite. "
                "Lower optim.lr, avoid model.dtype=fp16, or bring rewards and scores nearer to size 1."
            )
        self.is_mid_update = True
        if self.global_step < self.step:
            optimizer.step()  # Lightning counts this call, so only a step's first update makes it.
        else:
            self.trainer.strategy.optimizer_step(optimizer.optimizer, lambda: None)
        optimizer.zero_grad()
        return norms[0]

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
        checkpoint["state_dict"] = trained_state(self)
        checkpoint["format_version"] = FORMAT_VERSION
        checkpoint["config"] = self.settings()
        checkpoint["text_format"] = asdict(self.formatter.format)
        checkpoint["fingerprint"] = self.fingerprint

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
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
        load_trained_state(self, state_dict)

    def _adamw_options(self) -> dict[str, Any]:
        optim = self.config.optim
        return {"betas": optim.betas or self.config.default_betas, "weight_decay": optim.weight_decay}

    def _check_trainer(self) -> None:
        trainer, hardware = self.trainer, self.config.hardware
        if not isinstance(getattr(trainer, "datamodule", None), DataModule):
            raise UserError("Pass datamodule=ppo_lightning.DataModule(config) to the Trainer.")
        if trainer.world_size > 1:
            raise UserError("Training runs on one device. Give the Trainer devices=1.")
        actual = {"accelerator": trainer.strategy.root_device.type, "precision": trainer.precision}
        for key, value in actual.items():
            if getattr(hardware, key) not in ("auto", value):
                raise UserError(
                    f"hardware.{key}={getattr(hardware, key)}, but the Trainer has {value}. Make them agree."
                )


def _take(value: Any) -> float:
    """Return a number, or a metric's value, after which the metric starts afresh."""
    if not isinstance(value, Metric):
        return float(value)
    result = float(value.compute())
    value.reset()
    return result
