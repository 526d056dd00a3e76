"""`ppo-export`"""

from ppo_lightning.commands.app import Values, parse_tool, run_command
from ppo_lightning.commands.outputs import new_path
from ppo_lightning.config.commands import ExportConfig
from ppo_lightning.runs.run_folder import RunFolder, find_checkpoints
from ppo_lightning.terminal import printable, stdout


def main() -> None:
    run_command("export", _export)


def _export(values: Values, given: list[str]) -> None:
    config = parse_tool(ExportConfig, values, given)
    path = find_checkpoints(config.run, "run")[0]
    run = RunFolder.around(path)
    if path == RunFolder(config.run).last:
        path = run.checkpoint_of_model()
    folder = new_path(config.output_dir, (run.path if run.config.exists() else path.parent) / "export", "output_dir")

    from ppo_lightning.runs.checkpoints import read_checkpoint
    from ppo_lightning.stages.export import Trained, export_model, rebuild

    checkpoint = read_checkpoint(path)
    merged = checkpoint["config"]["adapter"]["kind"] != "prompt" if config.merged is None else config.merged
    export_model(rebuild(checkpoint, config.base, for_export=True), Trained.of(checkpoint), folder, merged, spent=True)
    stdout.print(printable(f"The model of step {checkpoint['global_step']} is in {folder}"))
