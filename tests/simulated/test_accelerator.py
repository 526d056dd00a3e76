"""Training on a device that is not the CPU: one that raises on mixed devices, and counts launches and waits."""

import pytest
import torch
from transformers import AutoConfig

from tests.helpers import slow

pytestmark = pytest.mark.xdist_group("simulated")


def per_token(on_device, settings, precision="bf16-mixed", **sampling):
    """Return what each further token of completion length adds to the counts of a whole PPO step."""
    short, long = (
        on_device(
            "counts_of_a_step",
            settings | {"sampling": {"max_new_tokens": tokens, "stop_at_eos": False, **sampling}},
            precision,
        )
        for tokens in (8, 16)
    )
    return {key: (long[key] - short[key]) / 8 for key in long}


@pytest.mark.parametrize(
    ("stage", "adapter"),
    [
        *[("sft", "none"), ("reward", "lora"), ("dpo", "lora"), ("ppo", "lora"), ("ppo", "none")],
        *[slow("sft", "lora"), slow("reward", "none"), slow("dpo", "none")],
    ],
)
def test_stage_trains_validates_exports_and_resumes_exactly(on_device, model, stage, adapter, precision):
    settings = {
        "model": {"name": model("llama", num_hidden_layers=1)},
        "adapter": {"kind": adapter},
        "optim": {"lr": 1e-3},
    }
    settings |= {"sampling": {"max_new_tokens": 3}} if stage == "sft" else {}
    is_exact, devices, metrics, validation, on_cpu, fast_paths = on_device(
        "whole_resumed_and_on_the_cpu", stage, settings, precision
    )
    assert is_exact and devices == {"sim"} and validation
    assert all(step["optim/grad_norm"] > 0 for step in metrics)
    assert not [reason for reason in fast_paths.values() if "failed" in str(reason) or "differs" in str(reason)]
    if stage == "ppo":
        assert metrics[0]["policy/kl"] == pytest.approx(0, abs=1e-4) and metrics[0]["policy/clip_fraction"] == 0
    if on_cpu:
        assert metrics[1]["optim/grad_norm"] == pytest.approx(on_cpu[1]["optim/grad_norm"], rel=1e-2)


@pytest.mark.parametrize(
    "more",
    [
        {
            "adapter": {"kind": "prompt"},
            "critic": {"kind": "separate"},
            "ppo": {"rollout_size": 4, "scale_reward": True},
        },
        {"sampling": {"max_new_tokens": 9, "top_p": 0.5}, "ppo": {"rollout_size": 4, "advantage": "grpo"}},
        {"hardware": {"kernels": False, "activation_checkpointing": True}},
        {"teacher": {"context": "{{ score }}"}, "critic": {"kind": "separate", "context": "{{ score }}"}},
        {
            "env": {"factory": "tests.episodes.playing:Chatter", "max_turns": 3},
            "reward": {"kind": "none"},
            "ppo": {"rollout_size": 4, "scale_reward": True},
        },
        {"env": {"agent": "tests.agents.examples:manager", "concurrency": 3}, "reward": {"kind": "none"}},
    ],
    ids=["soft prompt and critic", "top-p and groups", "no kernels", "teacher", "an environment", "an agent"],
)
def test_other_kinds_of_ppo_give_what_the_cpu_gives(on_device, model, more):
    settings = {"model": {"name": model("gemma3")}, **more}
    is_exact, _, metrics, _, on_cpu, _ = on_device("whole_resumed_and_on_the_cpu", "ppo", settings, "32-true")
    assert is_exact and metrics[1]["optim/grad_norm"] == pytest.approx(on_cpu[1]["optim/grad_norm"], rel=1e-2)


@pytest.mark.parametrize("sampling", [{}, {"top_k": 5, "stop": ["never"]}], ids=["plain", "top-k and a stop string"])
def test_a_further_token_adds_at_most_a_quarter_of_a_wait_or_upload(on_device, model, sampling):
    added = per_token(on_device, {"model": {"name": model("llama", num_hidden_layers=1)}}, **sampling)
    assert 0 < added["sync"] + added["upload"] <= 0.25


def test_step_waits_a_few_times_per_update_and_never_once_per_metric(on_device, model):
    settings = {"model": {"name": model("llama", num_hidden_layers=1)}}
    one, two = (
        on_device("counts_of_a_step", settings | {"ppo": {"rollout_size": 4, "epochs": epochs}}, "32-true")
        for epochs in (1, 2)
    )
    assert 0 < two["sync"] - one["sync"] <= 3  # The loss's measures, and the policy's and the critic's gradient norm.
    assert max(one["sync"], one["upload"]) < one["metrics"]


def test_lora_and_full_tuning_add_no_operator_to_the_decoding_of_frozen_weights(on_device, model):
    """Full tuning's float32 weights would otherwise be cast for every token, and only its states still are."""
    lora, one_layer, full = (
        per_token(on_device, {"model": {"name": model("llama", num_hidden_layers=1)}, "adapter": adapter})["launch"]
        for adapter in ({"kind": "lora"}, {"target_modules": ["q_proj"]}, {"kind": "none"})
    )
    assert lora == one_layer and full < 1.1 * lora


@pytest.mark.parametrize("stage", ["sft", "reward", "dpo", "ppo"])
def test_update_attends_without_a_mask_and_without_copies_of_the_keys(on_device, model, stage):
    calls = on_device("attention_in_updates", stage, {"model": {"name": model("llama", num_hidden_layers=1)}})
    assert calls and set(calls) == {(False, False)}


def test_head_of_a_fully_tuned_model_multiplies_in_the_lower_precision(on_device, model):
    settings = {"model": {"name": model("llama", num_hidden_layers=1)}, "adapter": {"kind": "none"}}
    vocabulary = AutoConfig.from_pretrained(model("llama", num_hidden_layers=1)).vocab_size
    assert on_device("dtypes_of_the_heads_products", settings, vocabulary) == {torch.bfloat16}


def test_most_decoded_slots_hold_a_live_row_although_the_host_seldom_looks(on_device, model):
    settings = {"model": {"name": model("llama", num_hidden_layers=1)}, "hardware": {"max_rows": 8}}
    settings |= {"ppo": {"rollout_size": 32}, "sampling": {"max_new_tokens": 48, "lowest_limit": 4}}
    slots, tokens = on_device("decoded_slots_and_tokens", settings, [" the film was" * n for n in (1, 2, 3)])
    assert tokens / slots >= 0.85


@pytest.mark.parametrize(
    "adapter", [{"kind": "lora", "r": 1}, {"r": 1, "target_modules": ["q_proj"]}, {"kind": "none"}], ids=str
)
def test_estimate_of_a_blocks_activations_is_what_autograd_keeps(on_device, model, adapter, precision):
    settings = {"model": {"name": model("llama", hidden_size=128, intermediate_size=344)}, "adapter": adapter}
    kept, estimated = on_device("kept_and_estimated_bytes", settings | {"sft": {"samples": 0}}, precision)
    assert estimated == pytest.approx(kept, rel=0.1)
