"""Write docs/config.md from the schema. `make docs` runs this, and a test checks that the page is current."""

import ast
import inspect
import json
from dataclasses import MISSING, asdict, fields, is_dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from ppo_lightning.config import commands, engines, envs, groups, ppo, rewards, run, sources, stages, teacher

PAGE = Path(__file__).with_name("config.md")
INTRODUCTION = """# Settings

<!-- `make docs` writes this page from src/ppo_lightning/config. -->

Every command takes Hydra overrides: `group=option` picks a file under `conf/`, and `key.subkey=value` changes one
setting. `--help` lists the options, and `--cfg job` prints the settings without running anything. If a value holds
commas, spaces or braces, quote it once for Hydra and once for the shell: `"data.template='Q: {{ question }}'"`.

The tables give the schema's defaults. A stage, a model's preset or an experiment may change them: `stage=ppo` sets
`adapter=lora`, and `llama7b` and the larger Llama presets set bf16 weights and LoRA. A PPO command that names no data
and no reward runs [a default job](training.md#default-jobs).
"""
COMMANDS = {
    "ppo-preview": commands.PreviewSettings,
    "ppo-evaluate": commands.EvaluateConfig,
    "ppo-generate": commands.GenerateConfig,
    "ppo-score": commands.ScoreConfig,
    "ppo-chat": commands.ChatConfig,
    "ppo-export": commands.ExportConfig,
    "ppo-report": commands.ReportConfig,
    "ppo-label": commands.LabelConfig,
    "ppo-dialogues": commands.DialoguesConfig,
}
SHARED = {
    "model": groups.ModelSettings,
    "data": sources.RunData,
    "sampling": groups.SamplingSettings,
    "optim": groups.OptimSettings,
    "teacher": teacher.TeacherSettings,
    "hardware": groups.HardwareSettings,
    "endpoint": groups.EndpointSettings,
    "rubric": groups.Rubric,
}
INHERITED = tuple(field.name for field in fields(groups.DataSettings) if field.name not in ("train", "val"))
OF_SOURCES = """`ppo-train`, `ppo-preview` and `ppo-evaluate` take sources. A source also takes the other keys of
[data](#data) that say how rows are read and split. `null` there is the value under `data`."""
BY_KIND = {
    "adapter": [groups.NoAdapter, groups.LoraSettings, groups.PromptSettings],
    "critic": [ppo.SharedCritic, ppo.SeparateCritic],
    "reward": [*get_args(rewards.TermSettings), rewards.CombinedReward, rewards.NoReward],
    "engine": [engines.BuiltinSettings, engines.VllmSettings],
    "env": [envs.NoEnvironment, envs.PythonEnvironment, envs.SimulatedUser, envs.AgentSettings],
}


def rows(schema: Any, prefix: str = "", skip: tuple[str, ...] = ()) -> list[str]:
    lines = []
    for field in fields(schema):
        name = field.name
        default = field.default if field.default_factory is MISSING else field.default_factory()
        if name in skip or (not prefix and name in BY_KIND):
            continue
        if is_dataclass(default) and type(default) in (*SHARED.values(), groups.DataSettings):
            usual = asdict(type(default)())
            changed = [f"`{key}={json.dumps(value)}`" for key, value in asdict(default).items() if value != usual[key]]
            lines.append(f"| `{prefix}{name}.*` | {', '.join(changed)} | See [{name}](#{name}). |")
        elif is_dataclass(default):
            lines += rows(type(default), f"{prefix}{name}.")
        else:
            choices = get_args(field.type) if get_origin(field.type) is Literal else ()
            about = meaning(schema, name)
            if len(choices) > 1:
                about += f" One of {', '.join(map(shown, choices))}."
            lines.append(f"| `{prefix}{name}` | {'required' if default is MISSING else shown(default)} | {about} |")
    return lines


def meaning(schema: Any, name: str) -> str:
    owner = next(base for base in schema.__mro__ if name in vars(base).get("__annotations__", ()))
    body = ast.parse(inspect.getsource(owner)).body[0].body
    for line, after in pairwise(body):
        if isinstance(line, ast.AnnAssign) and line.target.id == name and isinstance(after, ast.Expr):
            return " ".join(after.value.value.split())
    return ""


def shown(value: Any) -> str:
    return f"`{value if isinstance(value, str) else json.dumps(value)}`"


def section(title: str, lines: list[str], about: str = "") -> str:
    table = ["| Key | Default | Meaning |", "|---|---|---|", *lines] if lines else []
    return "\n\n".join(filter(None, [title, about, "\n".join(table)])) + "\n"


def page() -> str:
    common = tuple(field.name for field in fields(stages.StageConfig))
    parts = [INTRODUCTION, section("## ppo-train", rows(run.RunSettings) + rows(stages.StageConfig, skip=("stage",)))]
    parts += [section(f"### stage={name}", rows(schema, skip=common)) for name, schema in stages.STAGE_CONFIGS.items()]
    parts += [section(f"## {name}", rows(schema, f"{name}.")) for name, schema in SHARED.items()]
    parts.append(section("## data.sources", rows(sources.SourceSettings, "data.sources.NAME.", INHERITED), OF_SOURCES))
    for group, schemas in BY_KIND.items():
        parts.append(f"## {group}\n")
        for schema in schemas:
            kind = schema.__pydantic_fields__["kind"]
            title = "### " + ", ".join(f"{group}={name}" for name in get_args(kind.annotation))
            parts.append(section(title, rows(schema, f"{group}.", skip=("kind",)), meaning(schema, "kind")))
    return "\n".join(parts + [section(f"## {name}", rows(schema)) for name, schema in COMMANDS.items()])


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
