import json
import math
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from ppo_lightning import SFTConfig, SFTModule
from tests.data.test_layouts import turns
from tests.helpers import checkpoint, fit, read_jsonl, sampler_for, write_jsonl

ROWS = [
    {"messages": turns("a cat", "yes", "a dog", "no it is a very dull story")},
    {"messages": turns("the film was good and the story is very dull", "fine")},
]


@pytest.mark.parametrize("max_tokens", [16, 512])
@pytest.mark.parametrize("architecture", ["gpt2", "llama", "bloom"])
def test_loss_equals_that_of_transformers_on_the_same_labels(model, tmp_path, architecture, max_tokens):
    """The plain chat format has an EOS inside the prompt, which must be attended to though it is also the pad."""
    data, hardware = {"train": write_jsonl(tmp_path / "rows.jsonl", ROWS)}, {"max_tokens": max_tokens}
    module = SFTModule(SFTConfig(model={"name": model(architecture)}, data=data, hardware=hardware))
    loss, rows = fit(module, 1).column("train/loss")[0], module.data.split.train
    ids = torch.zeros(2, max(len(row.ids) for row in rows), dtype=torch.long)
    mask, labels = torch.zeros_like(ids), torch.full_like(ids, -100)
    for index, row in enumerate(rows):
        ids[index, : len(row.ids)], mask[index, : len(row.ids)] = torch.tensor(row.ids), 1
        for start, end in row.spans:
            labels[index, start:end] = ids[index, start:end]
    assert (labels == 0).sum() == 3
    own = AutoModelForCausalLM.from_pretrained(model(architecture))(ids, attention_mask=mask, labels=labels).loss
    assert loss == pytest.approx(own.item(), abs=1e-5)


@pytest.mark.parametrize(("adapter", "chat"), [("none", False), ("lora", False), ("none", True)])
def test_model_trained_on_one_pair_ends_where_the_pair_ends(command, model, tmp_path, adapter, chat):
    data = write_jsonl(tmp_path / "pair.jsonl", [{"prompt": "the film was", "completion": " very good"}])
    job = [f"model.name={model(chat=chat)}", f"data.train={data}", f"adapter={adapter}", "optim.lr=1e-2"]
    command("train", "stage=sft", *job, "max_steps=40", "output_dir=run")
    sampler = sampler_for("run", max_new_tokens=10, temperature=0)
    (done,) = sampler.sample([sampler.formatter.prompt_ids("the film was")[0]], [0])
    assert (done.text.strip(), done.finish) == ("very good", "eos")


def test_export_stops_under_plain_generate_with_its_own_chat_template(command, model, tmp_path):
    data = write_jsonl(tmp_path / "rows.jsonl", [{"question": "a cat", "answer": "yes"}])
    command(
        "train",
        "stage=sft",
        f"model.name={model()}",
        f"data.train={data}",
        "optim.lr=1e-2",
        "max_steps=30",
        "output_dir=run",
    )
    tokenizer, lm = (auto.from_pretrained("run/model") for auto in (AutoTokenizer, AutoModelForCausalLM))
    inputs = tokenizer.apply_chat_template(turns("a cat"), add_generation_prompt=True, return_tensors="pt")
    assert tokenizer.decode(lm.generate(**inputs, max_new_tokens=9)[0]) == "Human: a cat\n\nAssistant: yes</s>"


def test_early_stop_exports_the_best_step_and_keeps_the_last(command, model, tmp_path):
    train = write_jsonl(tmp_path / "train.jsonl", [{"prompt": "it is", "completion": " good"}])
    val = write_jsonl(tmp_path / "val.jsonl", [{"prompt": "it is", "completion": " bad dull awful"}])
    job = [f"model.name={model()}", f"data.train={train}", f"data.val={val}", "optim.lr=1e-2", "max_steps=99"]
    command("train", "stage=sft", *job, "validation.every=2", "validation.patience=2", "output_dir=run")
    summary, lines = json.loads(Path("run/summary.json").read_text()), read_jsonl("run/metrics.jsonl")
    best = min((line for line in lines if "val/loss" in line), key=lambda line: line["val/loss"])
    assert summary["model_step"] == best["step"] == checkpoint("run", "best")["global_step"]
    assert summary["steps"] == best["step"] + 4 == checkpoint("run")["global_step"]
    assert summary["after"]["val/perplexity"] == pytest.approx(math.exp(best["val/loss"]), rel=1e-4)
    assert {sample["prompt"] for sample in read_jsonl("run/samples.jsonl")} == {"it is"}
    exported = AutoModelForCausalLM.from_pretrained("run/model").lm_head.weight
    assert torch.equal(exported, checkpoint("run", "best")["state_dict"]["policy.model.transformer.wte.weight"])


@pytest.mark.parametrize("stage", ["sft", "reward"])
def test_supervised_run_with_dropout_resumes_bit_for_bit_across_an_epoch(command, model, stage):
    job = [f"stage={stage}", f"model.name={model()}", "batch_size=5", "dropout=true", "data.max_length=40"]
    command("train", *job, "output_dir=whole", "max_epochs=2")
    command("train", *job, "output_dir=parts", "max_steps=2")
    command("train", *job, "output_dir=parts", "max_epochs=2", "resume=auto")
    weights = [checkpoint(run)["state_dict"] for run in ("parts", "whole")]
    torch.testing.assert_close(*weights, atol=0, rtol=0)


def test_samples_that_leave_no_room_for_a_prompt_are_refused(command, model):
    job = ["stage=sft", f"model.name={model()}", "sampling.max_new_tokens=200"]
    assert "leaves no room for a prompt" in command("train", *job, fails=True).err
