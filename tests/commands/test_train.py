"""`ppo-train` and the run folder."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml
from peft import AutoPeftModelForCausalLM
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoModelForCausalLM, AutoTokenizer

from ppo_lightning import PPOConfig
from ppo_lightning.checkpoints.files import AtomicIO
from ppo_lightning.files import remove
from ppo_lightning.runs.run_folder import RunFolder
from tests.helpers import REWARDS, ROOT, checkpoint, read_jsonl, snapshot, untimed

REQUIRED = {"reward/mean", "policy/kl", "policy/first_log_ratio", "tokens/prompt", "tokens/completion", "time/step_s"}


def test_front_door_leaves_a_whole_run_folder_and_a_quiet_terminal(ppo_job):
    arguments = [sys.executable, ROOT / "train.py", *ppo_job, "max_steps=3"]
    done = subprocess.run(
        arguments, capture_output=True, text=True, check=True, env=os.environ | {"OMP_NUM_THREADS": "1"}
    )
    (run,) = Path("outputs").glob("*/*")
    assert {path.name for path in run.iterdir()} == {
        *("config.yaml", "metrics.jsonl", "samples.jsonl", "val_samples.jsonl", "summary.json"),
        *("tensorboard", "checkpoints", "model"),
    }
    metrics, summary = read_jsonl(run / "metrics.jsonl"), json.loads((run / "summary.json").read_text())
    assert [line["step"] for line in metrics] == [1, 2, 3]
    assert all(line.keys() >= REQUIRED for line in metrics)
    assert all(row.keys() >= {"step", "prompt", "completion", "reward"} for row in read_jsonl(run / "samples.jsonl"))
    assert (summary["format_version"], summary["steps"], summary["world_size"]) == (7, 3, 1)
    assert summary["before"]["val/kl"] == pytest.approx(0, abs=1e-4)
    assert summary["after"]["val/reward"] == metrics[-1]["val/reward"]
    assert "before" in done.stdout and str(run / "model") in done.stdout
    assert "reward" in done.stderr and "KL" in done.stderr
    beside_the_plan = re.sub(r"This ppo run:\n(  .*\n)+", "", done.stderr)
    assert len(beside_the_plan.splitlines()) <= 13 and "arning" not in beside_the_plan


def test_tensorboard_has_every_metric_and_the_samples_side_by_side(command, ppo_job):
    command("train", *ppo_job, "output_dir=run", "max_steps=2")
    events = EventAccumulator("run/tensorboard").Reload()
    last = read_jsonl("run/metrics.jsonl")[-1]
    assert {name: events.Scalars(name)[-1].value for name in last if name != "step"} == pytest.approx(
        {name: value for name, value in last.items() if name != "step"}
    )
    assert [event.step for event in events.Scalars("val/reward")] == [0, 2]
    text = events.Tensors("samples/validation/text_summary")[-1].tensor_proto.string_val[0].decode()
    assert all(word in text for word in ("prompt", "start", "policy"))
    assert events.Tensors("samples/train/text_summary")


@pytest.mark.parametrize(("adapter", "auto"), [("none", AutoModelForCausalLM), ("lora", AutoPeftModelForCausalLM)])
def test_model_folder_loads_without_the_project_and_is_the_last_policy(command, ppo_job, model, adapter, auto):
    command("train", *ppo_job, f"adapter={adapter}", "output_dir=run", "max_steps=2", "optim.lr=1e-2")
    exported, ids = (
        auto.from_pretrained("run/model"),
        AutoTokenizer.from_pretrained("run/model")("a cat", return_tensors="pt"),
    )
    assert not torch.allclose(exported(**ids).logits, AutoModelForCausalLM.from_pretrained(model())(**ids).logits)
    saved = {k.removeprefix("policy.model."): v for k, v in checkpoint("run")["state_dict"].items() if ".model." in k}
    assert saved and all(torch.equal(exported.state_dict()[name], weight) for name, weight in saved.items())


@pytest.mark.parametrize("stop", ["null", "1e-9"])
def test_saves_count_rollouts_and_not_optimizer_calls(command, ppo_job, monkeypatch, stop, precision):
    saves, save = [], AtomicIO.save_checkpoint

    def record(self, checkpoint, path, **options):
        saves.append((Path(path).name, checkpoint["global_step"]))
        save(self, checkpoint, path, **options)

    monkeypatch.setattr(AtomicIO, "save_checkpoint", record)
    settings = ["max_steps=5", "ppo.epochs=4", "checkpoint.every=2", f"ppo.kl.stop={stop}", "optim.lr=1e-2"]
    command("train", *ppo_job, *settings, f"hardware.precision={precision}", "output_dir=run")
    assert [step for name, step in saves if name == "last.ckpt"] == [2, 4, 5]
    assert [line["optim/updates"] for line in read_jsonl("run/metrics.jsonl")] == [4 if stop == "null" else 1] * 5


@pytest.mark.parametrize("adapter", ["none", "lora"])
def test_resumed_run_equals_an_unbroken_one_bit_for_bit(command, ppo_job, adapter):
    job = [*ppo_job, f"adapter={adapter}", "ppo.kl.target=1", "ppo.kl.horizon=8", "ppo.scale_reward=true"]
    job += ["ppo.epochs=2", "ppo.minibatch_size=2", "optim.warmup_steps=2", "optim.decay_steps=6"]
    command("train", *job, "output_dir=whole", "max_steps=6")
    for steps in (3, 6, 6):
        command("train", *job, "output_dir=parts", "resume=auto", f"max_steps={steps}")
    torch.testing.assert_close(checkpoint("parts")["state_dict"], checkpoint("whole")["state_dict"], atol=0, rtol=0)
    assert untimed("parts") == untimed("whole")
    assert read_jsonl("parts/samples.jsonl") == read_jsonl("whole/samples.jsonl")


def test_resuming_into_another_folder_leaves_the_first_untouched(command, ppo_job):
    command("train", *ppo_job, "output_dir=first", "max_steps=2")
    before = snapshot("first")
    command("train", *ppo_job, "output_dir=second", "resume=first", "max_steps=3")
    assert snapshot("first") == before
    assert [line["step"] for line in read_jsonl("second/metrics.jsonl")] == [1, 2, 3]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([], "already holds a run"),
        (["resume=auto", "max_steps=3", "ppo.clip=0.3"], "ppo.clip=0.3 (was 0.2)"),
        (["resume=auto", "max_steps=3", "model.name=./absent"], "is not a folder"),
        (["resume=auto", "max_steps=1"], "Raise max_steps"),
    ],
)
def test_refused_command_leaves_an_earlier_run_untouched(command, ppo_job, overrides, message):
    command("train", *ppo_job, "output_dir=run", "max_steps=2")
    before = snapshot("run")
    assert message in command("train", *ppo_job, "output_dir=run", *overrides, fails=True).err
    assert snapshot("run") == before


def test_reward_that_fails_later_leaves_the_steps_before_it_saved(command, ppo_job):
    result = command("train", *ppo_job, f"reward.function={REWARDS}:FailsLater", "output_dir=run", fails=True)
    assert "prompts.jsonl, line" in result.err and "returned nan" in result.err
    assert checkpoint("run")["global_step"] == len(read_jsonl("run/metrics.jsonl")) == 2


def test_adapter_checkpoint_holds_no_frozen_weights(command, ppo_job):
    command("train", *ppo_job, "output_dir=run", "max_steps=1")
    names = checkpoint("run")["state_dict"]
    assert all("lora_" in name or name.startswith(("critic.head.", "reward_moments.")) for name in names)


def test_max_epochs_counts_passes_over_the_prompts(command, ppo_job):
    command("train", *ppo_job, "output_dir=run", "max_epochs=4", "data.val_size=0", "logger=none")
    prompts = [sample["prompt"] for sample in read_jsonl("run/samples.jsonl")]
    assert len(prompts) == 20
    assert all(len(set(prompts[start : start + 5])) == 5 for start in range(0, 20, 5))
    assert not Path("run/tensorboard").exists()


@pytest.mark.parametrize("preset", ["llama7b", "llama13b", "llama33b", "llama65b"])
def test_large_presets_train_a_tiny_llama_with_lora_over_bf16(command, ppo_job, model, preset):
    command(
        "train",
        *ppo_job,
        "stage=ppo",
        f"model={preset}",
        f"model.name={model('llama')}",
        "output_dir=run",
        "max_steps=2",
    )
    config = yaml.safe_load(Path("run/config.yaml").read_text())
    assert (config["adapter"]["kind"], config["model"]["dtype"]) == ("lora", "bfloat16")
    assert config["optim"]["lr"] > 0 and 3e-5 < PPOConfig().learning_rate(width=4096) < 1e-4
    assert all(weight.abs().sum() > 0 for name, weight in checkpoint("run")["state_dict"].items() if "lora_B" in name)


def test_resume_alone_takes_the_runs_own_settings(command, ppo_job):
    command("train", *ppo_job, "output_dir=whole", "max_steps=3", "ppo.lam=0.5")
    command("train", *ppo_job, "output_dir=first", "max_steps=2", "ppo.lam=0.5")
    command("train", "resume=first", "output_dir=first", "max_steps=3")
    assert untimed("first") == untimed("whole")
    command("train", "stage=sft", ppo_job[0], "output_dir=sft", "max_steps=1")
    command("train", "resume=sft", "output_dir=more", "max_steps=2")
    assert checkpoint("more")["config"] == checkpoint("sft")["config"]


def test_allowed_changes_take_effect(command, ppo_job):
    job = [*ppo_job, "output_dir=run", "resume=auto", "ppo.kl.target=1"]
    command("train", *job, "max_steps=1")
    command("train", *job, "max_steps=2", "allow_changes=true", "optim.weight_decay=0.5", "ppo.kl.coef=0.5")
    assert checkpoint("run")["optimizer_states"][0]["param_groups"][0]["weight_decay"] == 0.5
    assert read_jsonl("run/metrics.jsonl")[1]["policy/kl_coef"] == 0.5


def test_folder_that_another_program_or_run_is_using_is_left_alone(command, ppo_job):
    Path("theirs/checkpoints").mkdir(parents=True)
    for name in ("config.yaml", "metrics.jsonl", "checkpoints/epoch9.pt"):
        Path("theirs", name).write_text("theirs")
    before = snapshot("theirs")
    assert "resume=auto" not in command("train", *ppo_job, "output_dir=theirs", "resume=auto", fails=True).err
    assert snapshot("theirs") == before
    with RunFolder("busy").claimed():
        assert "Another run is using busy" in command("train", *ppo_job, "output_dir=busy", fails=True).err


@pytest.mark.parametrize("lost", [["last.ckpt"], ["last.ckpt", "best.ckpt"]])
def test_run_that_was_killed_before_a_save_resumes_from_what_it_has(command, ppo_job, lost):
    for run in ("whole", "killed"):
        command("train", *ppo_job, f"output_dir={run}", "max_steps=2", "validation.every=1")
    for path in ("model", "summary.json", *(f"checkpoints/{name}" for name in lost)):
        remove(Path("killed", path))
    before, job = snapshot("killed"), [*ppo_job, "output_dir=killed", "max_steps=2", "resume=auto"]
    command("train", *job, f"reward.function={REWARDS}:typo", fails=True)
    assert snapshot("killed") == before
    command("train", *job)
    assert untimed("killed") == untimed("whole")


def test_setting_without_effect_is_pointed_out_and_a_stop_can_be_a_line_break(command, ppo_job):
    result = command("train", *ppo_job, "ppo.kl.stop=0.1", r"sampling.stop=\n", "max_steps=1", "output_dir=run")
    assert "ppo.kl.stop acts from a step's second update on" in result.err
    assert checkpoint("run")["config"]["sampling"]["stop"] == ["\n"]


def test_deterministic_kernels_can_be_asked_for(command, ppo_job):
    try:
        command("train", *ppo_job, "hardware.deterministic=true", "max_steps=1", "output_dir=run")
        assert torch.are_deterministic_algorithms_enabled()
    finally:
        torch.use_deterministic_algorithms(False)
