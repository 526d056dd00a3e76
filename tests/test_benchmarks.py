"""The benchmarks' code at toy size. Nothing here asserts a speed."""

import os
import re
import subprocess
import sys
from pkgutil import resolve_name

import pytest
import torch

from tests.helpers import ROOT


def run(script, *arguments):
    command, env = [sys.executable, ROOT / "benchmarks" / script, *arguments], os.environ | {"OMP_NUM_THREADS": "1"}
    return subprocess.run(command, capture_output=True, text=True, env=env)


def test_everything_that_the_ablation_patches_exists(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    from ablation import SWITCHES

    for switch in SWITCHES.values():
        for target in switch.patches:
            resolve_name(f"ppo_lightning.{target}")


def test_everything_that_is_timed_as_logging_exists(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    from rollouts import TIMED

    assert all(callable(resolve_name(f"ppo_lightning.{name}")) for names in TIMED.values() for name in names)


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_gpu_check_passes_at_toy_size_on_a_cpu():
    done = run("gpu_check.py", "--toy")
    assert done.returncode == 0 and done.stdout.count(" passed: ") == 11, done.stdout + done.stderr
    assert done.stdout.startswith("7b (")


@pytest.mark.slow
def test_gpu_check_runs_only_the_chosen_check_and_without_the_packages_of_commands_and_data(tmp_path, monkeypatch):
    absent = "hydra", "omegaconf", "datasets", "pyarrow", "xxhash", "tensorboard", "werkzeug"
    (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.modules.update(dict.fromkeys({absent}))")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    done = run("gpu_check.py", "--toy", "--only", "bf16")
    assert done.returncode == 0 and re.fullmatch(r"bf16 \(\d+ s\) passed: .*\n", done.stdout), done.stdout


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU is present")
def test_gpu_check_fails_without_a_gpu():
    done = run("gpu_check.py")
    assert done.returncode == 1 and "finds no GPU" in done.stderr


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_checkpoint_benchmark_measures_each_kind_of_work():
    done = run("checkpoints.py", "toy", "toy", "--adapter=lora", "--ranks=2")
    assert all(f"| {work} |" in done.stdout for work in ("Saving", "Exporting merged", "Resuming")), done.stderr


@pytest.mark.slow
def test_agent_benchmark_plays_the_same_tokens_both_ways_at_temperature_0(model):
    folder = model("gpt2", chat=True, max_position_embeddings=1024)
    done = run("agents.py", folder, "--rollouts=1", "--episodes=2", "--temperature=0")
    with_tools, as_agent = re.findall(r"(\d+) tokens", done.stdout)
    assert with_tools == as_agent != "0"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["table", "plans"])
def test_table_of_memory_is_current(name):
    assert (table := run("memory.py", name).stdout) and table in (ROOT / "docs/hardware.md").read_text()
