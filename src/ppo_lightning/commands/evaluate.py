"""`ppo-evaluate`"""

import json
import logging
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any

from ppo_lightning.commands.app import Values, over_run, parse_tool, run_command
from ppo_lightning.commands.outputs import new_path
from ppo_lightning.config.commands import EvaluateConfig
from ppo_lightning.config.stages import FORMAT_VERSION, STAGE_CONFIGS
from ppo_lightning.errors import UserError
from ppo_lightning.origins import as_it_was
from ppo_lightning.runs.run_folder import RunFolder
from ppo_lightning.terminal import printable, stdout

if TYPE_CHECKING:
    from ppo_lightning.data.source import DataReader

log = logging.getLogger(__name__)

INHERITED = ("seed", "model", "data", "sampling", "reward", "env")
FEW_PROMPTS = 10


def main() -> None:
    run_command("evaluate", _evaluate)


def _evaluate(values: Values, given: list[str]) -> None:
    folder = RunFolder(parse_tool(EvaluateConfig, values, given).run)
    trained = folder.read_config()

    from ppo_lightning.stages.spec import spec_of

    if not spec_of(trained["stage"]).writes_text:
        raise UserError(f"{folder.path} is a reward model, whose figures are in summary.json. Give an SFT or PPO run.")
    inherited = (*INHERITED, *trained.keys() & {"reward_errors"})
    config = parse_tool(EvaluateConfig, over_run(trained, values, given, inherited), given)
    output = new_path(config.output_dir, folder.path / "evaluation", "output_dir")

    from ppo_lightning.commands.devices import inference_placement
    from ppo_lightning.data.reading import Reading
    from ppo_lightning.data.source import DataReader
    from ppo_lightning.data.split import read_items
    from ppo_lightning.evaluation import report
    from ppo_lightning.evaluation.comparison import compare_models
    from ppo_lightning.pretrained import locate, locate_model
    from ppo_lightning.runs.checkpoints import read_checkpoint

    run = locate(config.run, "run", config.model.trust_remote_code)
    start = locate(as_it_was(locate_model(config.model).top, run.top), trusted=run.trusted)
    data = config.data if config.data.val else replace(config.data, val_size=trained["data"]["val_size"])
    has_env = config.env is not None and config.env.kind != "none"
    reader = DataReader.for_prompts(data, run, config.sampling.max_new_tokens, has_env)
    if folder.last.exists():
        began = Reading.of(read_checkpoint(folder.last)["DataModule"])
        has_other_rows = any(key in given for key in ("data", "data.train", "data.val"))
        reader.reading = began._replace(rules=reader.reading.rules) if has_other_rows else began
    prompts = read_items(reader, "data.val") if data.val else _held_out(reader, folder, trained)
    if "data.val_size" in given:
        prompts = prompts[: config.data.val_size or None]
    log.info("%s\nEvaluating on %d held-out prompts", reader.accounts[0], len(prompts))
    if config.reward is None and not has_env:
        log.info("This run has no reward. To compare by one, add reward=function or reward=model.")
    placement = inference_placement(config.model, config.hardware)
    comparison = compare_models(start, run, prompts, reader.formatter, config, placement, _progress(folder, trained))
    metrics = comparison.metrics()
    about = {"format_version": FORMAT_VERSION, "prompts": len(prompts), "config": asdict(config)}
    report.write(output, comparison, metrics, about)
    stdout.print(report.table(metrics))
    if len(prompts) < FEW_PROMPTS:
        log.warning("Warning: with under %d prompts, the intervals are too narrow. Give more as data.val.", FEW_PROMPTS)
    stdout.print(printable(f"The figures, a plot and the samples side by side are in {output}"))


def _progress(folder: RunFolder, trained: Values) -> tuple[int, int]:
    """Return the step of the run's model, and how many steps the run was to take."""
    summary = json.loads(folder.summary.read_bytes()) if folder.summary.exists() else {}
    steps: int = trained["max_steps"] or summary.get("steps", 0)
    return summary.get("model_step", steps), steps


def _held_out(reader: "DataReader", folder: RunFolder, trained: Values) -> list[Any]:
    """Return the prompts that the run kept out of its training, which only its own rows can tell."""
    from ppo_lightning.data.split import read_split
    from ppo_lightning.runs.checkpoints import read_checkpoint

    split = read_split(reader, trained["seed"], STAGE_CONFIGS[trained["stage"]].most_held_out)
    if trained["data"]["val"] or not (split.held_out and split.val):
        raise UserError("This run held no prompts out of data.train. Set data.val to a file of them.")
    if folder.last.exists() and read_checkpoint(folder.last)["DataModule"]["fingerprint"] != split.fingerprint:
        raise UserError(
            f"data.train={reader.settings.train} has other rows than the run was trained on, so which of them are "
            "held out is not known. Set data.val to the prompts to evaluate on."
        )
    return split.val
