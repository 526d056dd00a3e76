"""`ppo-train`"""

from pathlib import Path

from hydra.core.hydra_config import HydraConfig

from ppo_lightning.callbacks.run_folder import RunFolder
from ppo_lightning.commands.app import Values, run_command, take
from ppo_lightning.config.base import parse
from ppo_lightning.config.paths import make_paths_absolute
from ppo_lightning.config.run import RunSettings
from ppo_lightning.config.stages import STAGE_CONFIGS, StageConfig


def main() -> None:
    run_command("train", _train)


def stage_config(values: Values, given: list[str]) -> StageConfig:
    if "data.train" in given and "data.val" not in given:
        values["data"]["val"] = None  # A preset's validation file belongs to its own training file.
    return parse(STAGE_CONFIGS[values["stage"]], values)


def _train(values: Values, given: list[str]) -> None:
    run = take(values, RunSettings)
    config = stage_config(values, given)
    make_paths_absolute(config)

    from ppo_lightning.commands.training import train  # Only now, since torch takes seconds to import.

    folder = Path(HydraConfig.get().runtime.output_dir)
    train(config, run, RunFolder(folder.relative_to(Path.cwd()) if folder.is_relative_to(Path.cwd()) else folder))
