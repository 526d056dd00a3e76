"""Every name in names.yaml still exists and works, and every default there still holds. New names need no entry."""

import inspect
import json
import pkgutil
import tomllib
from dataclasses import asdict, fields
from itertools import zip_longest
from pathlib import Path

import pytest
import yaml
from lightning import Trainer
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoModelForCausalLM, AutoTokenizer

import ppo_lightning
from ppo_lightning import DataModule, PPOConfig, PPOModule, RewardConfig, SFTConfig
from ppo_lightning.commands.schemas import SCHEMAS
from tests.helpers import RAGGED, ROOT, Recorder, read_jsonl, variety, write_jsonl
from tests.release.names import NAMES, dotted, released_keys

STAGES = {"sft": SFTConfig, "reward": RewardConfig, "ppo": PPOConfig}
REQUIRED = "???"
FREE_DEFAULTS = {"hardware.max_rows", "hardware.activation_checkpointing"}
"""These change only speed and memory, so a later release may choose them otherwise."""
CHOSEN_DEFAULTS = {"ppo.kl.coef"}
"""These are now null, which a stored run fills with its own value, as test_defaults.py checks."""
NEEDED = {
    "function": {"function": "rewards.py:score"},
    "zero_shot": {"label": "films"},
    "sum": {"terms": {"brief": {"kind": "length"}}},
    "mean": {"terms": {"brief": {"kind": "length"}}},
}
"""What a kind of reward needs, where any text in its required keys will not do."""


def assert_holds(values, released):
    """Assert that `values` has every released key, and its released value wherever one is fixed."""
    values, released = dotted(json.loads(json.dumps(values))), dotted(released)
    assert released.keys() - values.keys() == set()
    fixed = {
        key: value
        for key, value in released.items()
        if value != REQUIRED and key not in FREE_DEFAULTS | CHOSEN_DEFAULTS
    }
    assert {key: values[key] for key in fixed} == fixed


def composed(command, name, *overrides):
    """Return the settings that a command line comes to, which are also the keys that it can set."""
    return yaml.safe_load(command(name, *overrides, "--cfg", "job").out)


def test_every_command_has_its_entry_point():
    scripts = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]
    assert all(callable(pkgutil.resolve_name(scripts[name])) for name in NAMES["commands"])


@pytest.mark.parametrize("name", [name for name in NAMES["keys"] if name != "preview"])
def test_schema_keeps_its_keys_and_defaults(name):
    released, values = NAMES["keys"][name], {}
    for schema in SCHEMAS[name]:
        values |= asdict(schema(**{f.name: "given" for f in fields(schema) if released.get(f.name) == REQUIRED}))
    assert_holds(values, released)
    assert_holds(values, {group: {"kind": kind} for group, kind in NAMES["default_kinds"].get(name, {}).items()})


@pytest.mark.parametrize("stage", STAGES)
def test_every_kind_keeps_its_keys_and_defaults(stage):
    for group, kinds in NAMES["kinds_taken"][stage].items():
        for kind in kinds:
            released = NAMES["kinds"][group][kind]
            given = {key: "given" for key, value in released.items() if value == REQUIRED} | NEEDED.get(kind, {})
            values = asdict(STAGES[stage](**{group: {"kind": kind, **given}}))[group]
            assert given.keys() <= values.keys()
            assert_holds(values, {key: value for key, value in released.items() if key not in given})


@pytest.mark.parametrize("stage", STAGES)
def test_released_keys_cover_the_settings_of_a_released_run(stage):
    stored = dotted(yaml.safe_load((ROOT / "tests/format_1" / stage / "config.yaml").read_text()))
    assert stored.keys() < released_keys(stage)


@pytest.mark.parametrize("name", NAMES["keys"])
def test_command_line_keeps_its_keys_and_defaults(command, name):
    values = composed(command, "train", f"stage={name}") if name in STAGES else composed(command, name)
    assert_holds(values, dotted(NAMES["keys"][name]) | NAMES["set_by_presets"].get(name, {}))


@pytest.mark.slow
def test_every_option_of_a_group_can_be_chosen_and_a_kind_brings_its_keys(command):
    # Composing is slow, so each command line takes an option from every group. test_experiments.py runs experiments.
    groups = {group: options for group, options in NAMES["groups"].items() if group not in ("stage", "experiment")}
    for options in zip_longest(*groups.values()):
        chosen = {group: option for group, option in zip(groups, options, strict=True) if option}
        values = composed(command, "train", *(f"{group}={option}" for group, option in chosen.items()))
        for group, option in chosen.items():
            if kind := NAMES["kinds"].get(group, {}).get(option):
                assert_holds(values[group], kind)
        if "model" in chosen:
            assert values["model"]["name"] == NAMES["groups"]["model"][chosen["model"]]


@pytest.mark.parametrize("group", NAMES["groups"])
def test_every_option_of_a_group_is_still_there(group):
    assert set(NAMES["groups"][group]) - {path.stem for path in (ROOT / "conf" / group).glob("*.yaml")} == set()


def assert_run_is_complete(job, stage):
    logged = {name for line in read_jsonl("run/metrics.jsonl") for name in line}
    assert {"step", *NAMES["metrics"][job]} - logged == set()
    assert [
        name for name in NAMES["files"]["every_run"] + NAMES["files"][stage] if not Path("run", name).exists()
    ] == []
    assert set(NAMES["summary"]) - json.loads(Path("run/summary.json").read_text()).keys() == set()
    written = dotted(yaml.safe_load(Path("run/config.yaml").read_text()))
    assert dotted(NAMES["keys"][stage]).keys() - written.keys() == set()
    if stage in NAMES["samples"]:
        assert set(NAMES["samples"][stage]) - read_jsonl("run/samples.jsonl")[0].keys() == set()


def test_ppo_run_has_its_metrics_and_files(command, model, prompts):
    text = write_jsonl(Path("text.jsonl"), [{"text": f"the film was good {number}"} for number in range(20)])
    job = [f"model.name={model()}", f"data.train={prompts}", "data.val_size=2", f"mix.train={text}"]
    job += ["reward=sum", "+reward.terms.NAME={kind:length,unit:characters}", "ppo.rollout_size=4"]
    job += ["sampling.max_new_tokens=4", "logger=csv", "resume=auto", "output_dir=run"]
    command("train", *job, "max_steps=1")
    command("train", *job, "max_steps=2")
    command("evaluate", "run=run")
    command("export", "run=run")
    assert_run_is_complete("ppo", "ppo")
    tags = EventAccumulator("run/tensorboard").Reload().Tags()
    assert set(NAMES["metrics"]["ppo"]) - {*tags["scalars"]} == set()
    assert {f"{name}/text_summary" for name in NAMES["tensorboard_text"]} <= {*tags["tensors"]}


@pytest.mark.parametrize(
    ("job", "stage", "row"),
    [
        ("sft", "sft", lambda n: {"completion": " good" * n}),
        ("scores", "reward", lambda n: {"completion": " good" * n, "score": n}),
        ("pairs", "reward", lambda n: {"chosen": " good" * n, "rejected": " bad"}),
    ],
    ids=["sft", "scores", "pairs"],
)
def test_supervised_run_has_its_metrics_and_files(command, model, job, stage, row):
    rows = write_jsonl(Path("rows.jsonl"), [{"prompt": "the film was", **row(n)} for n in (1, 2, 3)])
    data = [f"data.train={rows}", f"data.val={rows}", *["sampling.max_new_tokens=2"] * (stage == "sft")]
    command("train", f"stage={stage}", f"model.name={model()}", *data, "max_steps=1", "output_dir=run")
    assert_run_is_complete(job, stage)


@pytest.mark.parametrize(("name", "released"), NAMES["python"].items(), ids=NAMES["python"])
def test_python_name_takes_its_arguments(name, released):
    target = pkgutil.resolve_name(f"ppo_lightning:{name}")
    assert name.partition(".")[0] in ppo_lightning.__all__
    if released is None:
        return
    signature, optional = inspect.signature(target), released.get("defaults", {})
    positional, every = released["positional"], released["positional"] + released.get("keyword", [])
    assert signature.bind(*positional).arguments == {argument: argument for argument in positional}
    signature.bind(**dict.fromkeys(every))
    signature.bind(**dict.fromkeys(argument for argument in every if argument not in optional))
    assert {argument: signature.parameters[argument].default for argument in optional} == optional


def test_python_names_train_a_loaded_model_and_export_it(model):
    config, recorder = PPOConfig(sampling={"max_new_tokens": 4}, ppo={"rollout_size": 4}), Recorder()
    loaded = {
        "model": AutoModelForCausalLM.from_pretrained(model()),
        "tokenizer": AutoTokenizer.from_pretrained(model()),
    }
    module = PPOModule(config, reward=variety, **loaded)
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    trainer = Trainer(max_steps=1, accelerator="cpu", callbacks=[recorder], **quiet)
    trainer.fit(module, datamodule=DataModule(config, train=RAGGED, val=["a cat"]))
    module.export(folder="export", merged=True)
    assert "reward/mean" in recorder.metrics[0] and {"prompt", "completion", "reward"} <= recorder.samples[0][0].keys()
    assert Path("export/model.safetensors").exists()
