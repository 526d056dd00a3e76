"""Short ways to run the product in a test."""

import gc
import json
import os
import re
import subprocess
import sys
import warnings
from contextlib import redirect_stderr, redirect_stdout
from io import StringIO
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from hydra._internal.hydra import Hydra
from lightning import Callback, Trainer
from torch.distributed import checkpoint as dcp

from ppo_lightning import DataModule, PPOConfig, PPOModule
from ppo_lightning.checkpoints.paths import main_file
from ppo_lightning.commands import train
from ppo_lightning.config.base import with_values
from ppo_lightning.config.groups import DataSettings, SamplingSettings
from ppo_lightning.engines.sampler import builtin_sampler
from ppo_lightning.hardware.budget import Budget
from ppo_lightning.hardware.compute import LOWER_PRECISIONS, Compute
from ppo_lightning.hardware.placement import Placement
from ppo_lightning.models.policy import load_policy
from ppo_lightning.pretrained.source import locate
from ppo_lightning.rewards.building import build_reward
from ppo_lightning.runs.launch import leave_process_group
from ppo_lightning.text.formatter import Formatter
from ppo_lightning.text.sequences import Tokens

ROOT = Path(__file__).parent.parent
REWARDS = Path(__file__).parent / "example_rewards.py"
RAGGED = ["a", "the film was good and very dull"[:26], " the story is very" * 7 + " a cat", "yes no", "it is a dog"]
QUIET = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)

# The libraries' millions of objects would be searched for garbage again and again, in every process of the tests.
gc.freeze()
gc.set_threshold(50_000, 20, 20)

# Hydra composes every config twice, the first time only to look for `hydra.mode`, which no test here sets.
Hydra.get_mode = lambda *_, **__: None


def slow(*values):
    """A case of a parametrized test that only `make test-slow` runs."""
    return pytest.param(*values, marks=pytest.mark.slow)


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def read_jsonl(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def code_block(page, language):
    return re.search(f"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)[1]


def write_files_of(page):
    """Write each of a page's Python examples that starts with its file's name."""
    for name, source in re.findall(r"```python\n# (\w+.py)\n(.*?)```", (ROOT / page).read_text(), re.DOTALL):
        Path(name).write_text(source)


def checkpoint(run, name="last"):
    """Return a checkpoint as it is stored. A folder's weights are joined by torch's reader, and not by our own."""
    path = Path(run, "checkpoints", f"{name}.ckpt")
    stored = torch.load(main_file(path), weights_only=True)
    if path.is_dir():
        sharded = {key: torch.empty(x["shape"]) for key, x in stored["shards"].items() if key.startswith("state_dict/")}
        with warnings.catch_warnings(action="ignore"):
            dcp.load(sharded, checkpoint_id=path, no_dist=True)
        stored["state_dict"] |= {key.removeprefix("state_dict/"): weight for key, weight in sharded.items()}
    return stored


def snapshot(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def placement(max_tokens=512, dtype=torch.float32, max_rows=64, precision="32-true", **options):
    compute = Compute(torch.device("cpu"), dtype, LOWER_PRECISIONS.get(precision), **options)
    return Placement(compute, Budget(max_tokens, max_rows))


def reward_of(given):
    return build_reward(given, placement())


def change(module, values):
    """Give a module that has not been built other values for some dotted keys."""
    module.config = with_values(module.config, values)


def autocast(precision):
    return torch.autocast("cpu", torch.bfloat16, enabled=precision == "bf16-mixed")


def formatter_for(model, asks=False, generates=True, **settings):
    source = locate(model)
    return Formatter.choose(
        source.tokenizer(), DataSettings(**settings), source.context(), asks=asks, generates=generates
    )


def sampler_for(model, max_tokens=512, max_rows=64, precision="32-true", adapter=None, how=None, **settings):
    policy = load_policy(
        locate(model), placement(max_tokens, max_rows=max_rows, precision=precision, **how or {}), adapter
    )
    return builtin_sampler(policy, formatter_for(model), SamplingSettings(**settings))


def as_sequences(completions):
    return [Tokens.join(done.prompt, done.tokens, done.sampling_masks) for done in completions]


def watch_embeddings(policy):
    """Return a list that gets the shape of the ids of each later pass."""
    shapes = []
    policy.lm.get_input_embeddings().register_forward_hook(lambda _, ids, __: shapes.append(tuple(ids[0].shape)))
    return shapes


def variety(completions):
    return [len(set(str(text))) / 10 for text in completions]


class Recorder(Callback):
    """Keeps each step's metrics, samples and gradients, and leaves the last step's experience on the module."""

    def __init__(self):
        self.metrics, self.samples, self.gradients = [], [], []

    def on_before_optimizer_step(self, trainer, module, optimizer):
        if gradients := [w.grad.flatten() for w in module.parameters() if w.grad is not None]:
            self.gradients.append(torch.cat(gradients))

    def on_train_batch_end(self, trainer, module, outputs, *_):
        self.metrics.append(outputs["metrics"])
        self.samples.append(module.samples)
        module.experience = outputs.get("experience")

    def column(self, name):
        return [metrics[name] for metrics in self.metrics]


def fit(module, steps, precision="32-true", callbacks=(), ckpt_path=None, **options):
    """Train with a plain Trainer, as a user of the Python interface would."""
    recorder = Recorder()
    options = {"limit_val_batches": 0, "accelerator": "cpu", **QUIET, **options}
    trainer = Trainer(max_steps=steps, precision=precision, callbacks=[recorder, *callbacks], **options)
    trainer.fit(module, datamodule=DataModule(module.config), ckpt_path=ckpt_path)
    return recorder


def ppo_module(model, data, reward=variety, /, **settings):
    groups = {
        "model": {"name": model},
        "data": {"train": data},
        "sampling": {"max_new_tokens": 6},
        "ppo": {"rollout_size": 8},
    }
    merged = {key: groups[key] | value if key in groups else value for key, value in settings.items()}
    return PPOModule(PPOConfig(**groups | merged), reward)


class Result(NamedTuple):
    status: int
    out: str
    err: str


def run_as_rank(rank, port, folder, arguments, launcher):
    places = {
        "torchrun": {"RANK": rank, "LOCAL_RANK": rank, "GROUP_RANK": 0, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2},
        "srun": {"SLURM_PROCID": rank, "SLURM_LOCALID": rank, "SLURM_STEP_NUM_NODES": 1}
        | {"SLURM_NTASKS": 2, "SLURM_STEP_NUM_TASKS": 2},
    }
    for name in (name for place in places.values() for name in place):
        os.environ.pop(name, None)
    os.environ.update({k: str(x) for k, x in places[launcher].items()}, MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    os.chdir(folder)
    torch.set_num_threads(1)
    sys.argv, status = ["ppo-train", *arguments], 0
    with redirect_stdout(StringIO()) as out, redirect_stderr(StringIO()) as err:
        try:
            train.main()
        except SystemExit as stop:
            status = stop.code
        finally:
            leave_process_group()
    return Result(status, out.getvalue(), err.getvalue())


def run_on_simulated_device(name, folder, args, kwargs):
    from tests.simulated import jobs

    os.chdir(folder)
    torch.set_num_threads(1)
    return getattr(jobs, name)(*args, **kwargs)


def run_script(*arguments, before=(), wait=True):
    """Run train.py in a process of its own, under any launcher in `before`."""
    command, env = [sys.executable, *before, ROOT / "train.py", *arguments], os.environ | {"OMP_NUM_THREADS": "1"}
    if not wait:
        return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=env)
    done = subprocess.run(command, capture_output=True, text=True, env=env, timeout=240)
    return Result(done.returncode, done.stdout, done.stderr)


def untimed(run):
    lines = read_jsonl(f"{run}/metrics.jsonl")
    return [{k: v for k, v in line.items() if not k.startswith(("time/", "tokens/per_s", "val/"))} for line in lines]


def weights(run):
    return torch.cat([tensor.flatten().float() for tensor in checkpoint(run)["state_dict"].values()])
