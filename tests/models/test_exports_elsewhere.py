"""An export is the same model wherever people take it."""

import io
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from ppo_lightning.checkpoints.portable import make_portable
from tests import tiny
from tests.architectures import TEXT
from tests.data.reading import THINKING, user
from tests.helpers import formatter_for, read_jsonl

PROBE = """
import sys
sys.modules["kernels"] = None  # This optional package needs a newer huggingface_hub than transformers 4 allows.
import torch, transformers as hf
results = {}
for folder in sys.argv[2:]:
    tokenizer = hf.AutoTokenizer.from_pretrained(folder)
    text = tokenizer.apply_chat_template([{"role": "user", "content": " the film was good" * 4}], tokenize=False)
    inputs = tokenizer(text, return_tensors="pt")
    model = hf.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    for layer in model.modules():
        if "XIELU" in type(layer).__name__:  # transformers 4 keeps this activation's own weights in bf16.
            layer.bfloat16().float()
    results[folder] = dict(inputs), model(**inputs, use_cache=False).logits.detach()
torch.save(results, sys.argv[1])
"""


def file(folder, name):
    return json.loads(Path(folder, name).read_text())


def test_export_has_the_keys_and_files_that_earlier_loaders_read(command, ppo_job, model):
    tokenizer = tiny.tokenizer("<s> $A", tiny.CHATML)
    tokenizer.add_special_tokens({"extra_special_tokens": ["<|start|>"]})
    tiny.save("base", "llama3", tokenizer)
    for name in ("tokenizer.model", "LICENSE.txt", "secrets.env"):
        Path("base", name).write_text(name)
    command("train", *ppo_job, "model.name=base", "max_steps=1", "logger=none", "output_dir=run")
    command("export", "run=run", "output_dir=export")

    config, settings = file("export", "config.json"), file("export", "tokenizer_config.json")
    assert config["rope_theta"] == 500 and config["rope_scaling"]["factor"] == 8
    assert AutoConfig.from_pretrained("export").rope_parameters == AutoConfig.from_pretrained("base").rope_parameters
    assert settings["chat_template"] == tiny.CHATML and settings["additional_special_tokens"] == ["<|start|>"]
    assert "extra_special_tokens" not in settings and settings["add_bos_token"]
    assert AutoTokenizer.from_pretrained("export")("a<|start|>") == tokenizer("a<|start|>")
    for folder in ("export", "run/model"):
        assert [Path(folder, x).exists() for x in ("tokenizer.model", "LICENSE.txt", "secrets.env")] == [1, 1, 0]
        assert {path.stat().st_mode for path in Path(folder).iterdir()} == {Path("run/config.yaml").stat().st_mode}
    modelfile = Path("export/Modelfile").read_text()
    assert r"""{{ else }}{{ "<|start|>user\n" }}{{ end }}""" in modelfile and 'stop """<|end|>"""' in modelfile


def test_export_needs_no_variables_for_its_chat_template(command, ppo_job):
    Path("thinking.jinja").write_text(THINKING)
    job = *ppo_job, "data.chat_template=thinking.jinja", "data.chat_template_kwargs.enable_thinking=false"
    command("train", *job, "max_steps=1", "logger=none", "output_dir=run")

    def prompt(**variables):
        tokenizer = AutoTokenizer.from_pretrained("run/model")
        return tokenizer.apply_chat_template([user("a")], tokenize=False, add_generation_prompt=True, **variables)

    assert prompt() == "<|start|>user\na<|end|>\n<|start|>assistant\n<think></think>"
    assert prompt(enable_thinking=True).endswith("assistant\n")


def test_runs_model_is_sampled_as_the_run_did(command, ppo_job, monkeypatch):
    job = *ppo_job, "sampling.top_k=2", "sampling.max_new_tokens=1", "sampling.temperature=5"
    command("train", *job, "max_steps=1", "logger=none", "output_dir=run")
    Path("one.txt").write_text("a cat\n")
    command("generate", "run=run", "data.train=one.txt", "samples=30", "output=run.jsonl")
    assert len({row["generated"] for row in read_jsonl("run.jsonl")}) <= 2
    command("generate", "run=run", "data.train=one.txt", "sampling.temperature=0", "output=greedy.jsonl")
    monkeypatch.setattr(sys, "stdin", io.StringIO("a cat\n" * 30))
    replies = command("chat", "run=run", "chat_template=false").out.splitlines()
    assert len({*replies}) <= 2

    command("export", "run=run")
    export, inputs = AutoModelForCausalLM.from_pretrained("run/export"), torch.tensor([[5, 6]] * 30)
    assert len(export.generate(inputs, max_new_tokens=1)[:, -1].unique()) == 2
    assert export.generation_config.temperature == 5 and "PARAMETER top_k 2" in Path("run/export/Modelfile").read_text()


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_export_has_the_same_tokens_and_logits_in_transformers_4_57():
    packages = ["transformers==4.57.*", "huggingface_hub<1", "tokenizers<=0.23.0"]
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target=old", *packages], check=True)
    known = {path.name for path in Path("old/transformers/models").iterdir()}
    decoders = [*(name for name in tiny.ARCHITECTURES if name not in tiny.ENCODERS), *TEXT]
    folders = []
    for name in decoders:
        tiny.save(name, name, tiny.tokenizer("<s> $A", tiny.CHATML, pad="<pad>"))
        config = file(name, "config.json")
        # A base that is no family's default shows a loader that falls back on one.
        ropes = config.get("rope_parameters") or {}
        for rope in [ropes] if "rope_theta" in ropes else filter(None, ropes.values()):
            rope["rope_theta"] = 70.0 if name != "olmo3" and rope is ropes.get("sliding_attention") else 30.0
        Path(name, "config.json").write_text(json.dumps(config))
        if config["model_type"].removesuffix("_text") in known:
            shutil.copytree(name, f"{name}_export")
            make_portable(Path(f"{name}_export"), formatter_for(name), name)
            folders.append(name)
    exports, old = [f"{name}_export" for name in folders], os.environ | {"PYTHONPATH": "old"}
    subprocess.run([sys.executable, "-c", PROBE, "old.pt", *exports], env=old, check=True)
    subprocess.run([sys.executable, "-c", PROBE, "new.pt", *folders, *exports], check=True)
    before, now = torch.load("old.pt"), torch.load("new.pt")
    different = []
    for name, export in zip(folders, exports, strict=True):
        torch.testing.assert_close(now[export], now[name], rtol=0, atol=0, msg=name)
        torch.testing.assert_close(before[export][0], now[name][0], msg=name)
        if not torch.allclose(before[export][1], now[name][1], atol=1e-4):
            different.append(name)
    assert len(folders) > 40 and different == []
