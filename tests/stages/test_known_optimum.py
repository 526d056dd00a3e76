"""On a problem small enough to enumerate, PPO must find reference(y) * exp(reward(y) / coef), normalised."""

from itertools import product

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.helpers import fit, ppo_module, slow, write_jsonl

COEF, LENGTH = 0.5, 3
ENDED = [(*tokens, 0) for n in range(LENGTH) for tokens in product((1, 2), repeat=n)]
COMPLETIONS = ENDED + list(product((1, 2), repeat=LENGTH))


def reward(completions):
    return [1.5 * ("ab" in text) + 0.5 * text.endswith("a") for text in completions]


@torch.no_grad()
def distribution(lm):
    logprobs = [lm(torch.tensor([[1, *y]])).logits[0].log_softmax(1)[range(len(y)), y].sum() for y in COMPLETIONS]
    return torch.stack(logprobs).exp()


def distance(p, q):
    return (p - q).abs().sum().item() / 2


@pytest.mark.parametrize(("adapter", "advantage"), [("none", "gae"), slow("lora", "gae"), slow("lora", "rloo")])
def test_ppo_converges_to_the_optimum_of_the_kl_penalised_objective(model, tmp_path, adapter, advantage):
    # Without a BOS, a rotary model cannot tell "a" from "aa", and so cannot express the optimum.
    folder, steps = model("gpt2", "ab"), 100
    reference = distribution(AutoModelForCausalLM.from_pretrained(folder))
    rewards = torch.tensor(reward(["".join(" ab"[token] for token in y).strip() for y in COMPLETIONS]))
    optimum, timid = ((reference.log() + rewards / coef).softmax(0) for coef in (COEF, 2 * COEF))
    assert reference.sum() == pytest.approx(1)
    assert min(distance(optimum, reference), distance(optimum, timid)) > 0.15

    module = ppo_module(
        folder,
        write_jsonl(tmp_path / "prompt.jsonl", [{"prompt": "a"}]),
        reward,
        adapter={"kind": adapter},
        sampling={"max_new_tokens": LENGTH},
        ppo={"advantage": advantage, "rollout_size": 128, "minibatch_size": 64, "kl": {"coef": COEF}},
        optim={"lr": 2e-3, "decay_steps": steps, "final_lr_share": 0},
        hardware={"max_rows": 128},
    )
    fit(module, steps)
    gap = distance(distribution(module.policy.lm), optimum)
    print(f"total variation from the optimum: {gap:.4f}; the reference's: {distance(optimum, reference):.3f}")
    assert gap < 0.05
