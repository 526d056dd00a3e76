"""The problem of two turns from tests/episodes/test_credit.py, played by an agent that rewrites its history."""

import random
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.agents.examples import ask
from tests.episodes.test_credit import (
    ACTIONS,
    CHANCE_OF_A,
    COEF,
    FIRST_REWARDS,
    OBSERVATIONS,
    SECOND_REWARDS,
    distance,
    optimum_of,
)
from tests.helpers import fit, ppo_module, write_jsonl


def forgetful(base_url, api_key, seed):
    """Its second call has only the observation, after a b that marks the call as the second."""
    first = ask(base_url, api_key, "a")["content"]
    observation = "a" if random.Random(seed).random() < CHANCE_OF_A[first] else "b"
    second = ask(base_url, api_key, "b" + observation)["content"]
    return FIRST_REWARDS[first] + SECOND_REWARDS.get((observation, second), 0.0)


@torch.no_grad()
def policy_of(lm):
    """Return the first action's probabilities [3], and the second's after each first and each observation [3, 2, 3]."""
    first = lm(torch.tensor([[1]])).logits[0, -1]
    second = lm(torch.tensor([[2, 1], [2, 2]])).logits[:, -1]
    return first.softmax(0), second.softmax(1).expand(len(ACTIONS), len(OBSERVATIONS), -1)


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_agent_that_rewrites_its_history_converges_to_the_optimum_of_backward_induction(model):
    """The first action's credit has to come from another sequence. The critic cannot see that action's own reward in
    the second call, so lambda is 1."""
    folder, steps = model("gpt2", "ab"), 120
    reference = policy_of(AutoModelForCausalLM.from_pretrained(folder))
    optimum, chances = optimum_of(reference)
    module = ppo_module(
        folder,
        write_jsonl(Path("rows.jsonl"), [{"prompt": "a"}]),
        None,
        data={"chat_template": "{% for m in messages %}{{ m.content }}{% endfor %}"},
        env={"agent": f"{__file__}:forgetful"},
        adapter={"kind": "none"},
        sampling={"max_new_tokens": 1},
        ppo={"rollout_size": 256, "minibatch_size": 128, "lam": 1, "kl": {"coef": COEF}},
        optim={"lr": 2e-3, "decay_steps": steps, "final_lr_share": 0},
        hardware={"max_rows": 256},
    )
    run = fit(module, steps)
    gap = distance(policy_of(module.policy.lm), optimum, chances)
    print(f"total variation from the optimum: {gap:.4f}; the reference's: {distance(optimum, reference, chances):.3f}")
    assert gap < 0.03 and {*run.column("env/sequences")} == {2}
