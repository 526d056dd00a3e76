"""Runs in formats 2 to 7 resume and export. Each step_3.json has the figures of the code that wrote the runs."""

import json
import shutil
from itertools import product
from pathlib import Path

import pytest
import torch

from ppo_lightning.checkpoints.paths import main_file
from tests.helpers import ROOT, checkpoint, read_jsonl

RUNS = ("stale", "agent", "dpo", "reward", "systems")
LATER = [(4, "taught"), (4, "prefixes"), (5, "sharded"), (6, "mixed"), (7, "sequences")]


@pytest.mark.parametrize(("version", "run"), [*product((2, 3), RUNS), *LATER])
def test_run_takes_the_step_that_its_release_would_and_exports(command, version, run):
    stored = ROOT / f"tests/release/format_{version}"
    shutil.copytree(
        ROOT / "tests/release/second_release", ".", ignore=shutil.ignore_patterns(*RUNS), dirs_exist_ok=True
    )
    if run == "prefixes":
        shutil.copytree(ROOT / "tests/release/format_3/reward", "reward")
    if run == "sequences":
        shutil.copy(stored / "own_agent.py", ".")
    shutil.copytree(stored / run, run)
    assert torch.load(main_file(Path(run, "checkpoints/last.ckpt")))["format_version"] == version
    command("export", f"run={run}", "output_dir=export")
    assert Path("export/model.safetensors").exists()
    in_one_process = ["hardware=cpu"] if run == "sharded" else []
    command("train", f"resume={run}", "max_steps=3", "output_dir=more", "trust=true", *in_one_process)
    metrics, expected = read_jsonl("more/metrics.jsonl")[-1], json.loads((stored / "step_3.json").read_text())[run]
    # It divides by the variance of nearly equal returns, so another processor's rounding moves it by 4e-5.
    if (explained := expected["metrics"].pop("critic/explained_variance", None)) is not None:
        assert metrics["critic/explained_variance"] == pytest.approx(explained, abs=2e-4)
    assert {name: metrics[name] for name in expected["metrics"]} == pytest.approx(expected["metrics"], abs=1e-5)
    adapters = [x.flatten() for name, x in checkpoint("more")["state_dict"].items() if "lora_B" in name]
    assert torch.cat(adapters).norm().item() == pytest.approx(expected["lora_B_norm"], rel=1e-4)
