"""The presets of small open models, each over a tiny model of its architecture."""

from pathlib import Path

import pytest
import torch
import yaml
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.helpers import checkpoint, read_jsonl

ARCHITECTURES = {"qwen3": "qwen3", "smollm3": "smollm3", "olmo": "olmo2", "llama3": "llama3", "gemma3": "gemma3"}
NEW_TOKENS = 12
"""More than the tiny models' sliding window of 8."""


@pytest.mark.parametrize(("preset", "architecture"), ARCHITECTURES.items(), ids=ARCHITECTURES)
def test_preset_trains_by_ppo_and_its_export_loads_in_peft(command, ppo_job, model, preset, architecture):
    base = model(architecture)
    job = [*ppo_job, f"model={preset}", f"model.name={base}", "logger=none", "max_steps=2", "output_dir=run"]
    command("train", *job, f"sampling.max_new_tokens={NEW_TOKENS}", "sampling.stop_at_eos=false", "data.val_size=0")

    dtype = yaml.safe_load(Path("run/config.yaml").read_text())["model"]["dtype"]
    assert dtype == ("bfloat16" if preset == "smollm3" else "auto")
    first, second = read_jsonl("run/metrics.jsonl")
    for step in (first, second):
        assert step["completion/length"] == NEW_TOKENS
        assert step["policy/first_log_ratio"] < (0.1 if dtype == "bfloat16" else 1e-4)
    assert first["policy/kl"] == pytest.approx(0, abs=1e-4) and abs(second["policy/kl"]) > 1e-4
    updates = [weight for name, weight in checkpoint("run")["state_dict"].items() if "lora_B" in name]
    assert updates and all(weight.any() for weight in updates)

    policy = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), "run/model")
    exported = [weight for name, weight in policy.named_parameters() if "lora_B" in name]
    torch.testing.assert_close(exported, updates, rtol=0, atol=0)
    ids = AutoTokenizer.from_pretrained("run/model")(" the film was good" * 3, return_tensors="pt").input_ids
    trained = policy(ids).logits
    with policy.disable_adapter():
        assert trained.isfinite().all() and not torch.allclose(trained, policy(ids).logits, atol=1e-4)
