"""`ppo-evaluate`"""

import logging
from dataclasses import asdict

from ppo_lightning.callbacks.run_folder import RunFolder
from ppo_lightning.commands.app import Values, over_run, parse_tool, run_command
from ppo_lightning.commands.outputs import new_path
from ppo_lightning.config.commands import EvaluateConfig
from ppo_lightning.config.stages import FORMAT_VERSION, STAGE_CONFIGS
from ppo_lightning.errors import UserError
from ppo_lightning.terminal import printable, stdout

log = logging.getLogger(__name__)

INHERITED = ("seed", "model", "data", "sampling", "reward")


def main() -> None:
    run_command("evaluate", _evaluate)


def _evaluate(values: Values, given: list[str]) -> None:
    folder = RunFolder(parse_tool(EvaluateConfig, values, given).run)
    trained = folder.read_config()
    if trained["stage"] == "reward":
        raise UserError(f"{folder.path} is a reward model, whose figures are in summary.json. Give an SFT or PPO run.")
    config = parse_tool(EvaluateConfig, over_run(trained, values, given, INHERITED), given)
    output = new_path(config.output_dir, folder.path / "evaluation", "output_dir")

    from ppo_lightning.commands.devices import inference_placement
    from ppo_lightning.data.source import DataReader
    from ppo_lightning.data.split import read_items, read_split
    from ppo_lightning.evaluation import report
    from ppo_lightning.evaluation.comparison import compare_models
    from ppo_lightning.pretrained import locate, locate_model

    start, run = locate_model(config.model), locate(config.run, "run", config.model.trust_remote_code)
    reader = DataReader.for_prompts(config.data, run, config.sampling.max_new_tokens)
    if config.data.val:
        prompts = read_items(reader, "data.val")
    else:
        split = read_split(reader, trained["seed"], STAGE_CONFIGS[trained["stage"]].most_held_out)
        if not (split.held_out and (prompts := split.val)):
            raise UserError("This run held no prompts out. Set data.val to a file of them.")
    log.info("%s\nEvaluating on %d held-out prompts", reader.accounts[0], len(prompts))
    if config.reward is None:
        log.info("This run has no reward. To compare by one, add reward=function or reward=model.")
    placement = inference_placement(config.model, config.hardware)
    comparison = compare_models(start, run, prompts, reader.formatter, config, placement)
    metrics = comparison.metrics()
    about = {"format_version": FORMAT_VERSION, "prompts": len(prompts), "config": asdict(config)}
    report.write(output, comparison, metrics, about)
    stdout.print(report.table(metrics))
    stdout.print(printable(f"The figures, a plot and the samples side by side are in {output}"))
