"""Runs of release 0.1.0 go on as they began, also where a new run would read its rows or build its model otherwise."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.helpers import ROOT, checkpoint, read_jsonl

STORED = ROOT / "tests/release/first_release"
STEP_3 = json.loads((STORED / "step_3.json").read_text())


@pytest.fixture(autouse=True)
def runs(isolated):
    shutil.copytree(STORED, ".", dirs_exist_ok=True)


@pytest.mark.parametrize("run", STEP_3)
def test_run_takes_the_step_that_its_release_would_and_exports(command, run):
    command("export", f"run={run}", "output_dir=export")
    assert Path("export/model.safetensors").exists()
    command("train", f"resume={run}", "max_steps=3", "output_dir=more")
    metrics, expected = read_jsonl("more/metrics.jsonl")[-1], STEP_3[run]
    assert {name: metrics[name] for name in expected["metrics"]} == pytest.approx(expected["metrics"], abs=1e-5)
    adapters = [x.flatten() for name, x in checkpoint("more")["state_dict"].items() if "lora_B" in name]
    assert torch.cat(adapters).norm().item() == pytest.approx(expected["lora_B_norm"], rel=1e-4)
    command("train", "resume=more", "max_steps=4", "output_dir=more")


def test_resumed_run_says_that_a_new_one_would_read_otherwise(command):
    resumed = command("train", "resume=sft", "max_steps=3", "output_dir=more").err
    assert "3 rows read" in resumed and "what a new run would read otherwise" in resumed
    assert (
        "4 rows read" in (new := command("preview", "stage=sft", "model.name=chat", "data.train=chats")).out + new.err
    )


def test_embeddings_that_were_trained_tied_open_as_both_sides(command):
    (stored,) = (x for name, x in checkpoint("tied")["state_dict"].items() if "embed_tokens" in name)
    command("export", "run=tied", "output_dir=export")
    export = AutoModelForCausalLM.from_pretrained("export")
    assert export.lm_head.weight.equal(stored) and export.get_input_embeddings().weight.equal(stored)
    command("train", "resume=tied", "max_steps=3", "output_dir=more")
    assert {state["step"].item() for state in checkpoint("more")["optimizer_states"][0]["state"].values()} == {3}


def test_changed_file_of_a_chat_template_is_noticed_on_resume(command):
    Path("mine.jinja").write_text("{% for m in messages %}{{ m.role }}: {{ m.content }}<|end|>{% endfor %}")
    job = "stage=sft", "model.name=chat", "data.train=chats", "data.chat_template=mine.jinja", "output_dir=run"
    command("train", *job, "max_steps=1")
    Path("mine.jinja").write_text(Path("mine.jinja").read_text().replace(": ", " says "))
    assert "chat template" in command("train", *job, "max_steps=2", "resume=auto", fails=True).err
