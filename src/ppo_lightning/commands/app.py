"""What every command shares: Hydra's composition, typed settings, and errors without a traceback."""

import logging
import os
import re
import sys
import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import MISSING, asdict, fields, is_dataclass
from difflib import get_close_matches
from io import TextIOWrapper
from pathlib import Path
from typing import Any, TypeVar

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ppo_lightning.config.base import flatten, parse
from ppo_lightning.config.commands import (
    ChatConfig,
    DialoguesConfig,
    EvaluateConfig,
    ExportConfig,
    GenerateConfig,
    LabelConfig,
)
from ppo_lightning.config.run import RunSettings
from ppo_lightning.config.stages import STAGE_CONFIGS
from ppo_lightning.errors import UserError, first_line
from ppo_lightning.terminal import TerminalHandler, printable, stderr

_PACKAGE = Path(__file__).resolve().parent.parent
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf" / "train.yaml").exists() else _PACKAGE.parent.parent / "conf"

SCHEMAS: dict[str, tuple[type, ...]] = {
    **{stage: (RunSettings, config) for stage, config in STAGE_CONFIGS.items()},
    "chat": (ChatConfig,),
    "evaluate": (EvaluateConfig,),
    "export": (ExportConfig,),
    "generate": (GenerateConfig,),
    "label": (LabelConfig,),
    "dialogues": (DialoguesConfig,),
}

BY_KIND = ("adapter", "critic", "reward")
"""Groups whose keys depend on their kind, and so come from their own files."""
TRAINING_ONLY = ("adapter", "optim", "hardware.activation_checkpointing")
BEYOND_ROWS = tuple(
    f"data.{key}"
    for key in (
        "val",
        "val_size",
        "chat_template",
        "max_length",
        "min_prompt_tokens",
        "max_prompt_tokens",
        "every_turn",
    )
)
"""The settings of `data` that do not concern the reading of rows."""

Values = dict[str, Any]
T = TypeVar("T")


def run_command(name: str, command: Callable[[Values, list[str]], None]) -> None:
    """Compose `conf/<name>.yaml` with the command line, and call `command` with the values and the keys given."""
    register_schemas()
    _quieten_libraries()
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises, and the message is ours to write.

    @hydra.main(config_path=str(CONF), config_name=name, version_base="1.3")
    def task(composed: DictConfig) -> None:
        with _plain_errors(name), _without_empty_folder():  # Inside as well, or Hydra adds a line of its own.
            overrides = OverridesParser.create().parse_overrides(list(HydraConfig.get().overrides.task))
            values: Any = OmegaConf.to_container(composed, resolve=True)
            command(values, [override.key_or_group for override in overrides])

    with _plain_errors(name):
        task()


@contextmanager
def _plain_errors(command: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        is_expected = isinstance(error, UserError | HydraException | OmegaConfBaseException | OSError)
        if os.environ.get("PPO_LIGHTNING_TRACEBACK") or not (is_expected or _is_out_of_memory(error)):
            raise
        if not isinstance(error, BrokenPipeError):
            stderr.print(printable(f"Error: {_explain(error, command)}"))
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(130)


@contextmanager
def _without_empty_folder() -> Iterator[None]:
    """Remove the folder that Hydra made for a run, if nothing came to be in it."""
    try:
        yield
    finally:
        if (folder := Path(HydraConfig.get().runtime.output_dir)) != Path.cwd():
            with suppress(OSError):
                folder.rmdir()


def parse_tool(schema: type[T], values: Values, given: Collection[str], unused: Collection[str] = ()) -> T:
    """Build the config of a command that does not train. What a model's preset says of training is left out."""
    for key in given:
        if any(f"{key}.".startswith(f"{name}.") for name in (*TRAINING_ONLY, *unused)):
            raise UserError(f"{key} does nothing in this command. Remove it.")
    required = {field.name for field in fields(schema) if _default(field) is MISSING}  # type: ignore[arg-type]
    absent = {key for key in required if values.get(key) is None}
    return parse(schema, {key: value for key, value in values.items() if key not in {*TRAINING_ONLY, *absent}})


def take(values: Values, schema: type[T]) -> T:
    """Build `schema` from its own keys, and remove those from `values`."""
    return parse(schema, {field.name: values.pop(field.name) for field in fields(schema)})  # type: ignore[arg-type]


def over_run(trained: Values, values: Values, given: list[str], inherited: Collection[str]) -> Values:
    """Return `values` with the `inherited` keys from a run's settings, and those `given` on the command line on top."""
    merged = values | {key: trained[key] for key in inherited if key in trained and key not in given}
    for group in inherited:
        if group not in trained and not any(key.partition(".")[0] == group for key in given):
            merged[group] = None
    if "data.train" in given:
        merged["data"]["val"] = None
    for *path, name in (key.split(".") for key in given):
        if path and path[0] in inherited:
            target, source = merged, values
            for part in path:
                target, source = target.setdefault(part, {}), source[part]
            target[name] = source[name]
    return merged


def register_schemas() -> None:
    """Give Hydra each schema's keys and defaults. Types are checked afterwards, by the schema itself."""
    store = ConfigStore.instance()
    for name, schemas in SCHEMAS.items():
        store.store(name, _defaults(schemas), group="hydra/schema", package="_global_")
    OmegaConf.register_new_resolver(
        "folder", lambda given, default: str(Path(str(given or default)).expanduser()), replace=True
    )


def _defaults(schemas: tuple[type, ...]) -> Values:
    defaults = {f.name: _default(f) for schema in schemas for f in fields(schema) if f.name not in BY_KIND}
    plain = {key: asdict(value) if is_dataclass(value) else value for key, value in defaults.items()}  # type: ignore[arg-type]
    return {key: None if value is MISSING else value for key, value in plain.items()}


def _default(field: Any) -> Any:
    return field.default if field.default_factory is MISSING else field.default_factory()


def _is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError) or bool(re.search("out of memory|can't allocate memory", str(error)))


def _explain(error: Exception, command: str) -> str:
    if isinstance(error, UserError):
        return str(error)
    if _is_out_of_memory(error):
        return (
            "The device ran out of memory. Lower hardware.max_tokens and hardware.max_rows, or set "
            "hardware.activation_checkpointing=true, adapter=lora or model.quantization=nf4."
        )
    if isinstance(error, OverrideParseException):
        return f"""Cannot read {error.override}. Quote a value with commas or braces twice: "key='value'"."""
    if isinstance(error, MissingConfigException) and error.options is not None:
        group, _, option = str(error.missing_cfg_file).partition("/")
        presets = ", ".join(sorted(path.stem for path in (CONF / group).glob("*.yaml")))
        other = {"model": "model.name", "data": "data.train", "reward": "reward=model reward.name"}.get(group)
        return f"There is no {group}={option}. Choose one of: {presets}." + (
            f" Or set {other}={option}." if other else ""
        )
    if isinstance(error, OSError) and not isinstance(error, HydraException):
        return f"{error}. Check the path, its permissions and the free space."
    if unknown := re.match(r"Could not override '(.+?)'", str(error)):
        return _unknown_key(unknown[1], command)
    return f"{first_line(error)} See --help."


def _unknown_key(key: str, command: str) -> str:
    keys = {name: flatten(_defaults(schemas)) for name, schemas in SCHEMAS.items()}
    if command in ("train", "preview") and (stages := [f"stage={s}" for s in STAGE_CONFIGS if key in keys[s]]):
        return f"{key} is a setting only of {' and '.join(stages)}. Remove it, or change the stage."
    if (group := key.partition(".")[0]) in BY_KIND and group != key:
        files = sorted((CONF / group).glob("*.yaml"))
        kinds = [f"{group}={path.stem}" for path in files if key.split(".")[1] in OmegaConf.load(path)]
        return f"{key} is not a setting of this {group}. " + (f"Set {' or '.join(kinds)}." if kinds else "See --help.")
    close = get_close_matches(key, keys.get(command) or {k: 0 for stage in STAGE_CONFIGS for k in keys[stage]}, n=1)
    return f"{key} is not a setting. " + (f"Did you mean {close[0]}?" if close else "--help lists the settings.")


def _quieten_libraries() -> None:
    """Show our own notes, and of the libraries only their errors and the progress of what is slow."""
    os.environ.setdefault("TQDM_DELAY", "2")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    os.environ.setdefault("DATASETS_VERBOSITY", "error")
    warnings.filterwarnings("ignore", module=r"(lightning|peft|torch|torchmetrics|transformers)(\.|$)")
    for name in (
        "lightning.pytorch.utilities.rank_zero",
        "lightning.fabric.utilities.rank_zero",
        "lightning.pytorch.accelerators.cuda",
        "bitsandbytes",
    ):
        logging.getLogger(name).setLevel(logging.ERROR)
    ours = logging.getLogger("ppo_lightning")
    ours.setLevel(logging.INFO)
    ours.handlers, ours.propagate = [TerminalHandler()], False
