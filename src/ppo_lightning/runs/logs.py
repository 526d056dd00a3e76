"""The run's logs: `config.yaml`, `metrics.jsonl`, the samples, TensorBoard and Weights & Biases."""

import csv
import json
import re
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from lightning import Callback, Trainer
from lightning.pytorch.loggers import Logger, TensorBoardLogger, WandbLogger
from torch.utils.tensorboard.summary import hparams

from ppo_lightning.config.base import flatten
from ppo_lightning.errors import require_extra
from ppo_lightning.files import append_rows, flush, json_line, replacing
from ppo_lightning.rollout.samples import transcript
from ppo_lightning.rollout.tokens import TokenFigures, token_texts
from ppo_lightning.runs.run_folder import RunFolder
from ppo_lightning.runs.tables import SampleTables
from ppo_lightning.runs.terminal import printable
from ppo_lightning.text.conversations import plain_text

TEXT_EVERY = 10
CSV_SECONDS = 30
SHOWN_SAMPLES = 8
"""How many of a step's samples TensorBoard shows."""
SHOWN_EXTREMES = 2
"""How many of the best and of the worst samples it shows."""
SHOWN_FIELDS = ("prompt", "completion", "reward", "turns", "last_observation")
"""What it shows of a sample, and so what a checkpoint keeps of the starting model's samples."""


class JsonLinesLogger(Logger):
    """Writes a line for each step. Later metrics of the same step, such as validation's, join that line."""

    name = "metrics"
    version = ""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.path = path
        self._line: dict[str, float] = {}
        self._offset = 0

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        is_new = self._line.get("step") != step
        if not step or (is_new and "time/step_s" not in metrics):
            return
        if is_new:
            self._line = {"step": step}
            self._offset = self.path.stat().st_size
        self._line |= metrics
        with self.path.open("rb+") as file:
            file.seek(self._offset)
            file.write(json_line(self._line).encode())

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """Do nothing, since the hyperparameters are in `config.yaml`."""


class CsvLogger(Logger):
    """Writes `metrics.jsonl` as a table, so that a resumed run has one history here too."""

    name = "csv"
    version = ""

    def __init__(self, folder: RunFolder) -> None:
        super().__init__()
        self.folder = folder
        self._written_at = 0.0

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        if time.monotonic() - self._written_at > CSV_SECONDS:
            self.finalize("running")

    def finalize(self, status: str) -> None:
        if rows := [json.loads(line) for line in self.folder.metrics.read_bytes().splitlines()]:
            with replacing(self.folder.csv) as draft, draft.open("w", encoding="utf-8", newline="") as file:
                writer = csv.DictWriter(file, [*dict.fromkeys(name for row in rows for name in row)])
                writer.writeheader()
                writer.writerows(rows)
            self._written_at = time.monotonic()

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """Do nothing, since the hyperparameters are in `config.yaml`."""


class RunLog(Callback):
    """Opens the logs once the data, the models and any checkpoint have loaded, so a refused run writes nothing."""

    def __init__(self, folder: RunFolder, config: dict[str, Any], step: int, earlier: RunFolder | None) -> None:
        self.folder = folder
        self.config = config
        self.step = step
        self.earlier = earlier
        self.board: TensorBoardLogger | None = None
        self.wandb: WandbLogger | None = None
        self.tables: SampleTables | None = None
        if config["logger"]["kind"] == "wandb":
            require_extra("wandb", "wandb", "logger=wandb")
        self._wandb_id: str | None = None
        self._first_samples: list[dict[str, Any]] = []
        self._validation_tokens: list[TokenFigures] = []
        self._started = time.monotonic()

    @property
    def seconds(self) -> float:
        """The time that the run has taken, including the time before a resume."""
        return time.monotonic() - self._started

    def on_fit_start(self, trainer: Trainer, module: Any) -> None:
        # What `hardware` leaves to be chosen stays open, since the run may resume on another machine.
        self.config |= asdict(module.resolved_config()) | {"hardware": self.config["hardware"]}
        self.folder.begin(self.config, self.step, self.earlier)
        self.folder.remember_as_trusted()
        self._token_texts = token_texts(module.formatter)
        trainer.loggers = [JsonLinesLogger(self.folder.metrics)]
        kind = self.config["logger"]["kind"]
        if kind != "none":
            if any(self.folder.tensorboard.glob(f"events.out.tfevents.{int(time.time())}.*")):
                time.sleep(1 - time.time() % 1)  # TensorBoard orders a run's files by the second in their names.
            # `purge_step` hides what an interrupted run logged after its last checkpoint.
            self.board = TensorBoardLogger(
                self.folder.tensorboard,
                name="",
                version="",
                default_hp_metric=False,
                purge_step=self.step + bool(self.step),
                flush_secs=5,
            )
            trainer.loggers.append(self.board)
            charts = {
                title: ["Multiline", [f"^{re.escape(x)}$" for x in names]]
                for title, names in module.spec.dashboard.items()
            }
            self.board.experiment.add_custom_scalars({"Overview": charts})
        if kind == "csv":
            trainer.loggers.append(CsvLogger(self.folder))
        elif kind == "wandb":
            project = self.config["logger"]["project"] or "ppo_lightning"
            is_same_folder = self.earlier is not None and self.earlier.path.samefile(self.folder.path)
            self.wandb = WandbLogger(
                self.folder.path.name,
                self.folder.path,
                id=self._wandb_id if is_same_folder else None,
                project=project,
                config=self.config,
                allow_val_change=True,
            )
            trainer.loggers.append(self.wandb)
            self.tables = SampleTables(self.wandb)

    def teardown(self, trainer: Trainer, module: Any, stage: str) -> None:
        if self.wandb:
            self.wandb.experiment.finish()  # Otherwise a sweep's next trial would log into this run.

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        if self.board and trainer.global_step == 0:
            settings = {
                key: value if isinstance(value, int | float) else str(value)
                for key, value in flatten(self.config).items()
            }
            # Lightning's `log_hyperparams` would log the metrics a second time.
            for summary in hparams(settings, module.validation["metrics"]):
                self.board.experiment.file_writer.add_summary(summary)

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, *_: Any) -> None:
        samples = outputs["samples"]
        step = trainer.global_step
        self._write(self.folder.samples, "train", samples, [outputs["tokens"]] if "tokens" in outputs else [], step)
        if step == 1 or step % TEXT_EVERY == 0:
            self._send_tables(step)
            ranked = sorted((x for x in samples if x["reward"] is not None), key=lambda sample: -sample["reward"])
            shown = {
                "train": samples[:SHOWN_SAMPLES],
                "best": ranked[:SHOWN_EXTREMES],
                "worst": ranked[::-1][:SHOWN_EXTREMES],
            }
            for name, chosen in shown.items():
                self._show(f"samples/{name}", [{"policy": sample} for sample in chosen], step)

    def on_validation_batch_end(self, trainer: Trainer, module: Any, outputs: Any, *_: Any) -> None:
        if module.spec.samples_in_training:
            self._validation_tokens.append(outputs["tokens"])

    def on_validation_end(self, trainer: Trainer, module: Any) -> None:
        # A stage that trains on no samples of its own has those of its validations in `samples.jsonl`.
        is_apart = trainer.sanity_checking or module.spec.samples_in_training
        log = self.folder.val_samples if is_apart else self.folder.samples
        self._write(log, "validation", module.validation["samples"], self._validation_tokens, trainer.global_step)
        self._validation_tokens = []
        self._send_tables(trainer.global_step)

        samples = module.validation["samples"][:SHOWN_SAMPLES]
        if trainer.sanity_checking:
            self._first_samples = [{name: x[name] for name in SHOWN_FIELDS if name in x} for x in samples]
        pairs = [{"start": first, "policy": now} for first, now in zip(self._first_samples, samples, strict=False)]
        self._show("samples/validation", pairs, trainer.global_step)

    def on_save_checkpoint(self, trainer: Trainer, *_: Any) -> None:
        """Put the logs on the disk first, so that they never lack a step that a checkpoint has."""
        for log in filter(Path.exists, self.folder.logs):
            flush(log)
        self._send_tables(trainer.global_step)
        if self.board:
            self.board.experiment.flush()

    def state_dict(self) -> dict[str, Any]:
        wandb_id = self.wandb.version if self.wandb else self._wandb_id
        return {"seconds": self.seconds, "first_samples": self._first_samples, "wandb_id": wandb_id}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._started -= state_dict["seconds"]
        self._first_samples = state_dict["first_samples"]
        self._wandb_id = state_dict["wandb_id"]

    def _write(
        self, log: Path, split: str, samples: list[dict[str, Any]], batches: Sequence[TokenFigures], step: int
    ) -> None:
        """Log the first samples. Their `tokens` come last in a line, where the Rollouts page cuts them off unread."""
        lines = [{"step": step, **sample} for sample in samples[: self.config["log_samples"]]]
        tokens = (batch.of(row, self._token_texts) for batch in batches for row in range(len(batch.turn_ids)))
        for line, own in zip(lines, tokens, strict=False):
            line["tokens"] = own
        append_rows(log, lines)
        if self.tables:
            self.tables.add(f"samples/{split}", lines)

    def _send_tables(self, step: int) -> None:
        if self.tables:
            self.tables.send(step)

    def _show(self, tag: str, rows: list[dict[str, dict[str, Any]]], step: int) -> None:
        if self.board and rows:
            self.board.experiment.add_text(tag, _code_block(rows), step)


def _code_block(rows: list[dict[str, dict[str, Any]]]) -> str:
    """Return each prompt over its completions, indented: TensorBoard reads anything else as Markdown and HTML."""
    lines = []
    for row in rows:
        lines.append(("prompt", plain_text(row["policy"]["prompt"])))
        for name, sample in row.items():
            label = name if sample.get("reward") is None else f"{name:6} {sample['reward']:6.2f}"
            is_episode = "turns" in sample
            lines += [(label, ""), *transcript(sample)] if is_episode else [(label, sample["completion"])]
        lines.append(("", ""))
    return "\n".join(f"    {label:14} {printable(text).replace(chr(10), '↵')}" for label, text in lines)
