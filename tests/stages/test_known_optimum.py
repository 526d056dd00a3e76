"""On a problem small enough to enumerate, training must find reference(y) * exp(reward(y) / coef), normalised."""

from itertools import product

import pytest
import torch
from transformers import AutoModelForCausalLM

from ppo_lightning import DPOConfig, DPOModule
from tests.helpers import fit, ppo_module, slow, write_jsonl

COEF, LENGTH = 0.5, 3
ENDED = [(*tokens, 0) for n in range(LENGTH) for tokens in product((1, 2), repeat=n)]
COMPLETIONS = ENDED + list(product((1, 2), repeat=LENGTH))
TEXTS = ["".join(" ab"[token] for token in y).strip() for y in COMPLETIONS]


def reward(completions):
    return [1.5 * ("ab" in text) + 0.5 * text.endswith("a") for text in completions]


@torch.no_grad()
def distribution(lm):
    logprobs = [lm(torch.tensor([[1, *y]])).logits[0].log_softmax(1)[range(len(y)), y].sum() for y in COMPLETIONS]
    return torch.stack(logprobs).exp()


def distance(p, q):
    return (p - q).abs().sum().item() / 2


@pytest.fixture
def problem(model):
    """Return a model, the reward of each completion, and the optimum."""
    # Without a BOS, a rotary model cannot tell "a" from "aa", and so cannot express the optimum.
    folder, rewards = model("gpt2", "ab"), torch.tensor(reward(TEXTS))
    reference = distribution(AutoModelForCausalLM.from_pretrained(folder))
    optimum, timid = ((reference.log() + rewards / coef).softmax(0) for coef in (COEF, 2 * COEF))
    assert reference.sum() == pytest.approx(1)
    assert min(distance(optimum, reference), distance(optimum, timid)) > 0.15
    return folder, rewards, optimum


def assert_within(limit, module, optimum):
    gap = distance(distribution(module.policy.lm), optimum)
    print(f"total variation from the optimum: {gap:.4f}")
    assert gap < limit


METHODS = {
    "ppo": {},
    "rloo": {"advantage": "rloo"},
    "grpo": {
        "advantage": "grpo",
        "divide_by_deviation": False,
        "group_size": 32,
        "kl": {"coef": COEF, "term": "reward"},
    },
    "stale": {"staleness": 1},
}


@pytest.mark.parametrize(
    ("method", "adapter", "limit"),
    [
        ("ppo", "none", 0.02),
        slow("ppo", "lora", 0.02),
        slow("rloo", "lora", 0.02),
        slow("grpo", "lora", 0.05),
        slow("stale", "none", 0.05),
    ],
)
def test_rl_converges_to_the_optimum_of_the_kl_penalised_objective(problem, tmp_path, method, adapter, limit):
    (folder, _, optimum), steps = problem, 100
    module = ppo_module(
        folder,
        write_jsonl(tmp_path / "prompt.jsonl", [{"prompt": "a"}]),
        reward,
        adapter={"kind": adapter},
        sampling={"max_new_tokens": LENGTH},
        ppo={"rollout_size": 128, "minibatch_size": 64, "kl": {"coef": COEF}} | METHODS[method],
        optim={"lr": 2e-3, "decay_steps": steps, "final_lr_share": 0},
        hardware={"max_rows": 128},
    )
    fit(module, steps)
    assert_within(limit, module, optimum)


@pytest.mark.slow
def test_dpo_on_exact_preferences_converges_to_the_same_optimum(problem, tmp_path):
    """Each completion meets two others 50 times, and wins as often as Bradley-Terry says, to the nearest pair."""
    (folder, rewards, optimum), steps, pairs = problem, 150, []
    for first, gap in product(range(len(TEXTS)), (1, 4)):
        second = (first + gap) % len(TEXTS)
        wins = round(50 * torch.sigmoid(rewards[first] - rewards[second]).item())
        pairs += [(first, second)] * wins + [(second, first)] * (50 - wins)
    rows = [{"prompt": "a", "chosen": TEXTS[chosen], "rejected": TEXTS[rejected]} for chosen, rejected in pairs]
    config = DPOConfig(
        model={"name": folder},
        adapter={"kind": "none"},
        # As in sampling, a completion of full length has no EOS.
        data={"train": write_jsonl(tmp_path / "pairs.jsonl", rows), "val_size": 0, "max_length": 1 + LENGTH},
        batch_size=len(rows) // 3,
        dpo={"beta": COEF},
        optim={"lr": 2e-3, "decay_steps": steps, "final_lr_share": 0},
    )
    fit(module := DPOModule(config), steps)
    assert_within(0.05, module, optimum)
