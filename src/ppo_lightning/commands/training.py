"""One training run: the Trainer around a stage, and the run folder that it leaves."""

import logging
import shutil
from dataclasses import asdict
from pathlib import Path
from typing import Any

from lightning import Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment

from ppo_lightning.callbacks.checkpoints import AtomicIO, Checkpoints, read_checkpoint
from ppo_lightning.callbacks.logs import RunLog
from ppo_lightning.callbacks.progress import ProgressBar, before_and_after
from ppo_lightning.callbacks.run_folder import RunFolder
from ppo_lightning.callbacks.validation import Validation
from ppo_lightning.commands.devices import choose_accelerator, choose_precision
from ppo_lightning.config.run import RunSettings
from ppo_lightning.config.stages import FORMAT_VERSION, StageConfig
from ppo_lightning.data.datamodule import DataModule
from ppo_lightning.data.formatter import TextFormat
from ppo_lightning.data.order import Order
from ppo_lightning.errors import UserError
from ppo_lightning.files import write_json
from ppo_lightning.stages.registry import STAGES, export_checkpoint
from ppo_lightning.terminal import printable, stdout

log = logging.getLogger(__name__)

DEFAULT_PPO_STEPS = 100
DEFAULT_EPOCHS = {"sft": 3, "reward": 1}


def train(config: StageConfig, run: RunSettings, folder: RunFolder) -> dict[str, Any]:
    """Train to the end, export the model, and return the summary."""
    resumed = folder.checkpoint_to_resume(run.resume)
    precision = choose_precision(config.hardware)
    module, data = STAGES[config.stage](config), DataModule(config)
    data.setup("fit")
    if run.validation.patience and not data.split.val:
        raise UserError("validation.patience needs something to validate on. Raise data.val_size, or remove it.")
    if config.stage != "reward":
        _warn_of_another_format(config, data.formatter.format)
    elif not data.split.val:
        log.warning("Without validation, no mean and deviation are recorded. In PPO, set ppo.scale_reward=true.")
    steps = count_steps(run, config.stage, data.order)
    first_step = _resume_step(resumed, config, steps) if resumed else 0
    validation = Validation(run.validation.every, run.validation.patience)
    settings = {"stage": config.stage} | asdict(run) | {"output_dir": str(folder.path)} | asdict(config)
    run_log = RunLog(folder, settings, first_step, RunFolder.around(resumed) if resumed else None)
    trainer = Trainer(
        accelerator=choose_accelerator(config.hardware),
        devices=config.hardware.devices,
        precision=precision,  # type: ignore[arg-type]
        max_steps=steps,
        max_epochs=-1,
        callbacks=[validation, run_log, ProgressBar(), Checkpoints(folder, run.checkpoint.every, validation)],
        plugins=[AtomicIO(), LightningEnvironment()],
        logger=False,
        num_sanity_val_steps=-1,
        val_check_interval=1,
        check_val_every_n_epoch=None,
        limit_val_batches=1.0 if data.split.val else 0,
        inference_mode=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    if run.logger.kind != "none":
        log.info("Watch it with: tensorboard --logdir %s", folder.path)
    trainer.fit(module, datamodule=data, ckpt_path=resumed)
    if resumed:
        _bring_checkpoints(resumed, folder, validation.best_step)
    # PPO's reward means little without its KL, so its best step is not chosen by reward alone.
    exports_best = config.stage != "ppo" and validation.best_step and folder.best.exists()
    checkpoint = read_checkpoint(folder.best if exports_best else folder.last)
    if kept := folder.set_model_aside(checkpoint["global_step"]):
        log.info("The earlier model is kept as %s. Adapters that were trained over it need that folder.", kept)
    export_checkpoint(module, checkpoint, folder.model, merged=None)
    summary = {
        "format_version": FORMAT_VERSION,
        "stage": config.stage,
        "steps": trainer.global_step,
        "seconds": round(run_log.seconds, 1),
        "world_size": trainer.world_size,
        "model_step": checkpoint["global_step"],
        "before": validation.before,
        "after": validation.best if exports_best else validation.latest,
    }
    write_json(folder.summary, summary)
    if summary["after"]:
        stdout.print(before_and_after(summary["before"], summary["after"]))
    stdout.print(printable(f"The model of step {summary['model_step']} of {summary['steps']} is in {folder.model}"))
    return summary


def count_steps(run: RunSettings, stage: str, order: Order) -> int:
    if run.max_epochs is not None:
        return min(order.steps(run.max_epochs), run.max_steps or order.steps(run.max_epochs))
    return run.max_steps or (DEFAULT_PPO_STEPS if stage == "ppo" else order.steps(DEFAULT_EPOCHS[stage]))


def _warn_of_another_format(config: StageConfig, now: TextFormat) -> None:
    if not (earlier := RunFolder(config.model.name).last).is_file():
        return
    before = TextFormat(**read_checkpoint(earlier)["text_format"])
    changes = [f"data.chat_template={str(before.chat).lower()}"] * (before.chat != now.chat)
    changes += ["a data.template"] * bool(before.template and not now.template)
    if changes:
        log.warning(
            "%s was trained with %s, and this run formats its prompts otherwise. Set the same, unless that is meant.",
            config.model.name,
            " and ".join(changes),
        )


def _resume_step(path: Path, config: StageConfig, steps: int) -> int:
    checkpoint = read_checkpoint(path)
    if (stage := checkpoint["config"]["stage"]) != config.stage:
        raise UserError(f"{path} is of stage={stage}. To start stage={config.stage} from that run, use model.name.")
    if (step := checkpoint["global_step"]) > steps:
        raise UserError(f"{path} is at step {step}, past this run's {steps}. Raise max_steps.")
    log.info("Resuming after step %d of %d", step, steps)
    return step


def _bring_checkpoints(resumed: Path, folder: RunFolder, best_step: int) -> None:
    """Give a run that went on in a new folder the checkpoints that it did not surpass."""
    best = RunFolder.around(resumed).best
    folder.checkpoints.mkdir(exist_ok=True)
    if not folder.last.exists():
        shutil.copyfile(resumed, folder.last)
    if not folder.best.exists() and best.exists() and read_checkpoint(best)["global_step"] == best_step:
        shutil.copyfile(best, folder.best)
