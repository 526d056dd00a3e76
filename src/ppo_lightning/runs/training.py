"""One training run: the Trainer around a stage, and the run folder that it leaves."""

import logging
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Any

from lightning import Callback, Trainer
from lightning.pytorch.callbacks import LambdaCallback

from ppo_lightning.checkpoints.checkpoint import Checkpoint
from ppo_lightning.checkpoints.files import AtomicIO, newest_whole, read_checkpoint
from ppo_lightning.checkpoints.paths import copy_checkpoint
from ppo_lightning.checkpoints.resuming import resumed_config
from ppo_lightning.config.base import with_values
from ppo_lightning.config.run import RunSettings
from ppo_lightning.config.stage_base import StageConfig
from ppo_lightning.config.stage_ppo import PPOConfig
from ppo_lightning.data.order import Order
from ppo_lightning.errors import Unfinished, UserError
from ppo_lightning.hardware.choosing import (
    choose_accelerator,
    choose_precision,
    count_devices,
    trains_in_bf16_by_default,
)
from ppo_lightning.hardware.cluster import Cluster
from ppo_lightning.hardware.strategy import choose_strategy
from ppo_lightning.models.weights import name_with_fingerprint
from ppo_lightning.runs.finishing import finish_run
from ppo_lightning.runs.health import Health
from ppo_lightning.runs.launch import leave_process_group, on_new_ranks
from ppo_lightning.runs.logs import RunLog
from ppo_lightning.runs.over_optimisation import OverOptimisation
from ppo_lightning.runs.preflight import check_before_loading
from ppo_lightning.runs.run_folder import RunFolder
from ppo_lightning.runs.saving import Checkpoints
from ppo_lightning.runs.signals import Signals
from ppo_lightning.runs.terminal import stderr
from ppo_lightning.runs.validation import Validation
from ppo_lightning.stages.datamodule import DataModule
from ppo_lightning.stages.progress import StepBar
from ppo_lightning.stages.spec import StageSpec, module_class, spec_of
from ppo_lightning.stages.storing import StoringStage

log = logging.getLogger(__name__)


def train(config: StageConfig, run: RunSettings, folder: RunFolder) -> dict[str, Any] | None:
    """Train to the end on every rank, and export the model. Return the summary, which only the first rank has."""
    choose_precision(config.hardware)
    cluster = Cluster.around()
    if not cluster.launcher:
        devices = count_devices(config.hardware)
        if devices > 1 or config.hardware.strategy != "auto":
            folder.checkpoints_to_resume(run.resume)  # A refusal need not wait for the ranks to start.
            return on_new_ranks(devices, train, config, run, folder)
    if config.hardware.devices not in (None, cluster.local_ranks):
        raise UserError(f"{cluster.launcher} starts {cluster.local_ranks} ranks a node. Remove hardware.devices.")
    signals = Signals()
    try:
        with folder.claimed() if cluster.rank == 0 else nullcontext():
            return _train(config, run, folder, cluster, signals)
    finally:
        signals.restore()


def _train(
    config: StageConfig, run: RunSettings, folder: RunFolder, cluster: Cluster, signals: Signals
) -> dict[str, Any] | None:
    candidates = folder.checkpoints_to_resume(run.resume)
    resumed = newest_whole(candidates) if candidates else None
    checkpoint = read_checkpoint(resumed) if resumed else None
    first_step = checkpoint.step if checkpoint else 0
    hardware = asdict(config.hardware)  # For the run's config.yaml, before the precision is chosen.
    config, data = _config_and_data(config, checkpoint, cluster)
    del checkpoint
    spec = spec_of(config.stage)
    validation = Validation(spec.goal_of(run.validation, asdict(config)), run.validation, run.sweep.metric)
    module = _module(config, run, folder)
    data.setup("fit")
    steps = count_steps(run, spec, data.order)
    if first_step > steps:
        raise UserError(f"{resumed} is at step {first_step}, past this run's {steps}. Raise max_steps.")
    if resumed:
        log.info("Resuming after step %d of %d", first_step, steps)
    check_before_loading(config, run, data, cluster, folder if first_step < steps else None)

    settings = {"stage": config.stage} | asdict(run) | {"output_dir": str(folder.path)} | asdict(config)
    settings["hardware"] = hardware
    del settings["trust"]  # Trust applies to one command, and is never stored with the run.
    run_log = RunLog(folder, settings, first_step, RunFolder.around(resumed) if resumed else None)
    callbacks: list[Callback] = [signals, validation, StepBar(stderr)]
    if cluster.rank == 0:
        callbacks += [run_log, *_beside_the_log(config, run, folder)]
    if cluster.rank == 0 and resumed:
        callbacks.append(
            LambdaCallback(on_fit_start=lambda *_: _bring_checkpoints(resumed, folder, validation.best_step))
        )
    callbacks.append(Checkpoints(folder, run.checkpoint, validation, resumed))
    trainer = _trainer(config, cluster, steps, callbacks, validates=bool(data.split.val))
    if run.logger.kind != "none":
        log.info("Watch it with: tensorboard --logdir %s", folder.path)

    _fit(trainer, module, data, resumed, signals)
    if signals.received and trainer.global_step < steps:
        command = f"ppo-train resume={folder.path} output_dir={folder.path}"
        log.warning("Stopped after step %d of %d. To resume: %s", trainer.global_step, steps, command)
        raise Unfinished(128 + signals.received)
    signals.restore()
    if cluster.rank != 0:
        return None
    totals = {"steps": trainer.global_step, "seconds": round(run_log.seconds, 1), "world_size": cluster.ranks}
    return finish_run(module, folder, validation, first_step, totals)


def _config_and_data(
    config: StageConfig, checkpoint: Checkpoint | None, cluster: Cluster
) -> tuple[StageConfig, DataModule]:
    """Return the config with its precision chosen, and the data. A resumed run gets both as it had them."""
    # The nodes of a cluster may have different processors, and would then choose differently.
    is_one_node = cluster.ranks == cluster.local_ranks
    if is_one_node and trains_in_bf16_by_default(config, checkpoint.config if checkpoint else None):
        config = with_values(config, {"hardware.precision": "bf16-mixed"})
    if checkpoint is None:
        return config, DataModule(config)
    config = resumed_config(config, checkpoint)
    config = with_values(config, {"model.name": name_with_fingerprint(config.model, checkpoint.fingerprint)})
    data = DataModule(config)
    data.read_as(checkpoint.data)
    return config, data


def _module(config: StageConfig, run: RunSettings, folder: RunFolder) -> StoringStage[Any]:
    is_ppo = isinstance(config, PPOConfig)
    options = {"validation_reward": run.validation.reward, "scratch": folder.scratch} if is_ppo else {}
    return module_class(config.stage)(config, **options)


def _beside_the_log(config: StageConfig, run: RunSettings, folder: RunFolder) -> Iterator[Callback]:
    if isinstance(config, PPOConfig):
        yield Health(config, folder.warnings)
    if run.validation.reward:
        yield OverOptimisation(run.validation.reward, folder.warnings)


def _fit(trainer: Trainer, module: StoringStage[Any], data: DataModule, resumed: Path | None, signals: Signals) -> None:
    try:
        trainer.fit(module, datamodule=data, ckpt_path=resumed)
    except BaseException as error:
        module.teardown("fit")
        if signals.on_this_rank and isinstance(
            error, UserError
        ):  # A scheduler that has sent a signal requeues the job by its exit status.
            log.warning("%s", error)
            raise Unfinished(128 + signals.on_this_rank) from None
        raise
    leave_process_group()


def _trainer(config: StageConfig, cluster: Cluster, steps: int, callbacks: list[Any], validates: bool) -> Trainer:
    accelerator = choose_accelerator(config.hardware)
    layout = cluster.trainer_layout(accelerator)
    return Trainer(
        accelerator=accelerator,
        strategy=choose_strategy(config.hardware, accelerator, cluster.ranks),
        devices=layout.devices,
        num_nodes=layout.nodes,
        precision=choose_precision(config.hardware),  # type: ignore[arg-type]
        max_steps=steps,
        max_epochs=-1,
        callbacks=callbacks,
        plugins=[AtomicIO(), layout.environment],
        logger=False,
        num_sanity_val_steps=-1,
        val_check_interval=1,
        check_val_every_n_epoch=None,
        limit_val_batches=1.0 if validates else 0,
        inference_mode=False,
        deterministic=config.hardware.deterministic,
        enable_model_summary=False,
    )


def count_steps(run: RunSettings, spec: StageSpec[Any], order: Order) -> int:
    if run.max_epochs is not None:
        return min(order.steps(run.max_epochs), run.max_steps or order.steps(run.max_epochs))
    return run.max_steps or spec.default_steps or order.steps(spec.default_epochs or 1)


def _bring_checkpoints(resumed: Path, folder: RunFolder, best_step: int) -> None:
    """Give a run that resumes in a new folder its checkpoints, so that it can be resumed there at once."""
    best = RunFolder.around(resumed).best
    if not folder.last.exists():
        copy_checkpoint(resumed, folder.last)
    if not folder.best.exists() and best.exists() and read_checkpoint(best).step == best_step:
        copy_checkpoint(best, folder.best)
