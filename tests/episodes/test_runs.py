"""Whole runs with an environment: training, logs, resuming, and the commands that follow."""

import io
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from lightning import Trainer
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.data import DataLoader

from ppo_lightning import DataModule, PPOConfig, PPOModule
from ppo_lightning.models.head import Head
from tests.episodes import playing
from tests.episodes.playing import FORGETFUL, call
from tests.helpers import QUIET, fit, ppo_module, read_jsonl, run_script, untimed, weights, write_jsonl

CHATTER = f"{playing.__file__}:Chatter"


@pytest.fixture
def job(roomy):
    sizes = "ppo.rollout_size=4", "sampling.max_new_tokens=5", "env.max_turns=3", "data.val_size=3"
    return f"model.name={roomy}", "env=python", f"env.factory={CHATTER}", *sizes


def test_template_that_rewrites_turns_changes_nothing_and_only_the_policys_tokens_are_trained(
    roomy, prompts, monkeypatch
):
    trained_on, logprobs = [], Head.logprobs

    def watched(self, hidden, weight, targets, *rest):
        trained_on.extend(targets.tolist() if torch.is_grad_enabled() else ())
        return logprobs(self, hidden, weight, targets, *rest)

    monkeypatch.setattr(Head, "logprobs", watched)
    settings = {"data": {"chat_template": FORGETFUL}, "sampling": {"max_new_tokens": 20}, "optim": {"lr": 1e-2}}
    module = ppo_module(roomy, prompts, None, env={"factory": CHATTER, "max_turns": 4}, **settings)
    run = fit(module, 2)
    assert max(run.column("policy/first_log_ratio")) < 1e-3 < 1 < min(run.column("env/turns"))
    sequences, formatter = module.experience.sequences, module.formatter
    assert any(formatter.encode(formatter.decode(row.ids)) != row.ids for row in sequences)
    assert any("e" in turn["content"] for sample in module.samples for turn in sample["completion"][:-1:2])
    own = [id_ for row in sequences for id_ in row.target_ids]
    assert sorted(trained_on[-len(own) :]) == sorted(own) and len(trained_on) == sum(run.column("tokens/completion"))
    assert len(module.experience["reference_logprobs"]) == len(own) < sum(len(row.ids) for row in sequences) / 2


def test_run_needs_no_data_or_reward_and_logs_whole_transcripts(command, job):
    command("train", *job, "max_steps=1", "output_dir=run")
    (metrics,), sample = read_jsonl("run/metrics.jsonl"), read_jsonl("run/samples.jsonl")[0]
    names = {
        "env/turns",
        "env/calls",
        "env/failed_calls",
        "env/truncated_share",
        "time/env_s",
        "time/env_wait_s",
        "val/turns",
    }
    assert names <= metrics.keys() and sample["prompt"][0]["content"] in ("yes", "a story")
    assert [turn["role"] for turn in sample["completion"]] == (["assistant", "user"] * len(sample["turns"]))[:-1]
    assert sum(turn["reward"] for turn in sample["turns"]) == pytest.approx(sample["reward"])
    text = (
        EventAccumulator("run/tensorboard").Reload().Tensors("samples/train/text_summary")[0].tensor_proto.string_val[0]
    )
    assert f"(reward {sample['turns'][0]['reward']:.2f}, value 0.00)" in text.decode()

    command("evaluate", "run=run", "env.max_turns=2", "output_dir=compared")
    compared = json.loads(Path("compared/evaluation.json").read_text())["metrics"]
    assert 1 < compared["turns"]["run"]["value"] <= 2 and compared["reward/mean"]["run"]["value"] > 0
    assert read_jsonl("compared/samples.jsonl")[0]["run"]["completion"][0]["role"] == "assistant"


def test_run_resumes_bit_for_bit(command, job):
    command("train", *job, "max_steps=4", "output_dir=whole")
    command("train", *job, "max_steps=2", "output_dir=parts")
    command("train", "resume=parts", "max_steps=4", "output_dir=parts")
    assert weights("parts").equal(weights("whole")) and untimed("parts") == untimed("whole")
    assert read_jsonl("parts/samples.jsonl") == read_jsonl("whole/samples.jsonl")


@pytest.mark.slow
def test_killed_run_resumes_bit_for_bit(job):
    Path("mine.py").write_text(
        "import os\ndef kills(completion, trainer_state):\n"
        "    if trainer_state.global_step == 3 and os.path.exists('armed'):\n"
        "        os.remove('armed'), os.kill(os.getpid(), 9)\n    return 0"
    )
    job = *job, "reward=function", "reward.function=mine.py:kills", "max_steps=6", "checkpoint.every=2", "resume=auto"
    assert run_script(*job, "output_dir=whole").status == 0
    Path("armed").touch()
    assert [run_script(*job, "output_dir=parts").status for _ in range(2)] == [-9, 0]
    assert weights("parts").equal(weights("whole")) and untimed("parts") == untimed("whole")
    assert all(
        read_jsonl(f"parts/{log}") == read_jsonl(f"whole/{log}") for log in ("samples.jsonl", "val_samples.jsonl")
    )


def test_model_that_sft_has_taught_a_call_uses_its_tool_in_ppo_and_in_a_chat(command, roomy, monkeypatch):
    calls = [{"type": "function", "function": {"name": "add", "arguments": '{"a": 2, "b": 3}'}}]
    turns = [{"role": "assistant", "content": None, "tool_calls": calls}, {"role": "tool", "content": "5"}]
    messages = [{"role": "user", "content": "a"}, *turns, {"role": "assistant", "content": "is 5"}]
    Path("chat.jinja").write_text(playing.with_tools("<tool_call>{{ c | tojson }}</tool_call>"))
    rows = write_jsonl(Path("calls.jsonl"), [{"messages": messages, "tools": [{"name": "add"}]}])
    sft = "stage=sft", f"model.name={roomy}", f"data.train={rows}", "data.chat_template=chat.jinja", "sft.samples=0"
    command("train", *sft, "data.val_size=0", "max_steps=100", "optim.lr=1e-2", "logger=none", "output_dir=sft")
    rows = write_jsonl(Path("sums.jsonl"), [{"prompt": "a", "answer": "5"}])
    ppo = "model.name=sft", f"data.train={rows}", "env=python", f"env.tools=[{playing.__file__}:add]", "max_steps=1"
    sampling = "sampling.max_new_tokens=80", "sampling.temperature=0.1", "ppo.rollout_size=2"
    command("train", *ppo, *sampling, "reward=number", "reward.column=answer", "output_dir=run")
    (metrics,) = read_jsonl("run/metrics.jsonl")
    assert [metrics[name] for name in ("reward/mean", "env/calls", "env/failed_calls", "env/turns")] == [1, 1, 0, 2]
    monkeypatch.setattr(sys, "stdin", io.StringIO("a\n"))
    assert (
        command("chat", "run=run", "sampling.temperature=0").out == f"assistant: {call()}\ntool: 5\nassistant: is 5\n"
    )


def test_environment_that_is_passed_in_python_needs_no_prompts(roomy):
    config = PPOConfig(model={"name": roomy}, env={}, sampling={"max_new_tokens": 2}, ppo={"rollout_size": 2})
    module, rows = PPOModule(config, env=playing.Chatter), [{"episode": number} for number in range(4)]
    trainer = Trainer(max_steps=1, limit_val_batches=0, accelerator="cpu", **QUIET)
    trainer.fit(module, datamodule=DataModule(config, rows))
    (predicted,) = trainer.predict(module, DataLoader(rows, batch_size=4, collate_fn=list))
    assert {sample["prompt"][0]["content"] for sample in [*module.samples, *predicted]} <= {"yes", "a story"}
    assert len(predicted) == 4


def test_chat_plays_an_environments_episode_for_a_row(command, roomy, monkeypatch):
    Path("mine.py").write_text(
        "class E:\n def reset(self, n): return f'say {n}'\n def step(self, a): return 'bye', 2, True"
    )
    monkeypatch.setattr(sys, "stdin", io.StringIO('hello\n{"n": 4}\n'))
    said = command("chat", f"model.name={roomy}", "env=python", "env.factory=mine.py:E", "sampling.max_new_tokens=2")
    assert "takes `n`" in said.err and said.out.startswith("user: say 4\nassistant: ")
    assert said.out.endswith("(reward 2.00)\n(end): bye\n")


def test_simulated_user_at_an_endpoint_sees_the_other_side_and_may_say_farewell(roomy, server):
    server.answer = lambda request: "more" if len(request["messages"]) < 6 else "thanks, BYE"
    rows = write_jsonl(Path("rows.jsonl"), [{"prompt": "hi", "mood": "cross"}])
    user = {"name": "person", "endpoint": {"url": server.url}, "instruction": "Be {{ mood }}.", "farewell": "BYE"}
    module = ppo_module(
        roomy, rows, lambda completion: len(completion), env={"kind": "user", **user}, ppo={"rollout_size": 2}
    )
    run = fit(module, 1)
    assert [run.column(name) for name in ("reward/mean", "env/turns", "env/truncated_share")] == [[3], [2], [0]]
    seen = [(turn["role"], turn["content"]) for turn in server.requests[-1]["messages"]]
    assert seen[0] == ("system", "Be cross.") and seen[2::2] == [("assistant", "hi"), ("assistant", "more")]


def test_simulated_user_is_by_default_the_starting_model_and_follows_the_seed(roomy, prompts):
    def samples():
        env = {"kind": "user", "max_turns": 3, "max_new_tokens": 4}
        return fit(ppo_module(roomy, prompts, env=env, ppo={"rollout_size": 4}), 1).samples[0]

    first = [sample["completion"] for sample in samples()]
    assert (
        first == [sample["completion"] for sample in samples()] and len({turns[1]["content"] for turns in first}) == 4
    )


@pytest.mark.slow
def test_game_from_gem_trains_unchanged(roomy, tmp_path, monkeypatch):
    # GEM pins older releases of what this project also uses, so it gets a folder of its own, after all others.
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", "--target", tmp_path / "gem", "gem-llm==0.1.0"], check=True
    )
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path / "gem")])
    env = {"factory": "gem.envs.game_env.guess_the_number:GuessTheNumberEnv"}
    run = fit(ppo_module(roomy, "sample:episodes.csv", None, env=env, ppo={"rollout_size": 4}), 1)
    sample = run.samples[0][0]
    assert "Guess The Number" in sample["prompt"][0]["content"] and "valid guess" in sample["last_observation"]
    assert run.column("reward/mean")[0] < 0 and run.column("optim/updates") == [1]
