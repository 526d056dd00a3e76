"""A stored run keeps the defaults that it began with, and a new one gets today's."""

import shutil

import pytest

from tests.helpers import ROOT, fit, ppo_module, read_jsonl

EARLIER = {"optim": {"lr": 3e-4}, "ppo": {"kl": {"coef": 0.03}}}


def rates_and_coefficients(metrics):
    return [(line["optim/lr"], line["policy/kl_coef"]) for line in metrics]


def test_new_run_has_a_falling_rate_unless_it_is_given_one(model, prompts):
    usual, given = (fit(ppo_module(model(), prompts, **x), 2).metrics for x in ({}, EARLIER))
    assert rates_and_coefficients(usual) == [(pytest.approx(1e-3), 0.04), (pytest.approx(1e-3 * 0.991), 0.04)]
    fit(module := ppo_module(model(), prompts), 1)
    module.export("adapter")
    assert fit(ppo_module("adapter", prompts), 2).column("optim/lr") == pytest.approx([3e-4, 3e-4 * 0.991])
    assert rates_and_coefficients(given) == [(3e-4, 0.03)] * 2


def test_python_program_resumes_with_the_earlier_defaults(model, prompts):
    fit(module := ppo_module(model(), prompts, **EARLIER), 1)
    module.trainer.save_checkpoint("earlier.ckpt", weights_only=False)
    resumed = fit(ppo_module(model(), prompts), 3, ckpt_path="earlier.ckpt")
    assert rates_and_coefficients(resumed.metrics) == [(3e-4, 0.03)] * 2


def test_first_command_of_a_released_run_goes_on_with_its_settings_unless_it_names_others(command):
    shutil.copytree(ROOT / "tests/release/first_release", ".", dirs_exist_ok=True)
    job = [
        "model.name=chat",
        "adapter.r=1",
        "data.train=begun.jsonl",
        "data.val_size=0",
        "reward=length",
        "logger=none",
    ]
    job += ["sampling.max_new_tokens=4", "ppo.rollout_size=4", "output_dir=ppo", "resume=auto"]
    for steps in (3, 4):
        command("train", *job, f"max_steps={steps}")
    assert rates_and_coefficients(read_jsonl("ppo/metrics.jsonl")) == [(0.01, 0.03)] * 4
    assert "ppo.kl.coef=0.04 (was 0.03)" in command("train", *job, "ppo.kl.coef=0.04", fails=True).err
