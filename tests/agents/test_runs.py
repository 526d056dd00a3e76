"""Agents in whole runs: credit, every estimator, teachers, servers, resuming, and the other commands."""

import io
import json
import shutil
import sys
from pathlib import Path

import pytest
import torch

from ppo_lightning import PPOConfig, PPOModule
from ppo_lightning.errors import UserError
from tests.agents import examples
from tests.agents.examples import ask, manager
from tests.agents.test_failures import has_ended
from tests.helpers import fit, read_jsonl, run_script, untimed, weights, write_jsonl


def agent_module(folder, agent, rows=("a cat", "the film"), reward=None, **settings):
    groups = {
        "model": {"name": folder},
        "data": {"train": write_jsonl(Path("rows.jsonl"), [{"prompt": prompt} for prompt in rows])},
        "sampling": {"max_new_tokens": 3},
        "ppo": {"rollout_size": 4},
        "env": {"kind": "agent"},
    }
    config = PPOConfig(**groups | {key: groups.get(key, {}) | value for key, value in settings.items()})
    return PPOModule(config, reward, agent=agent)


def interleaved(base_url, api_key):
    """Its turns have 1, 2 and 3 tokens, and the second is a sub-agent's."""
    first = ask(base_url, api_key, "a", max_tokens=1)
    ask(base_url, api_key, "b", max_tokens=2)
    ask(base_url, api_key, "a", first, "c", max_tokens=3)
    return 8


def test_gae_runs_across_the_calls_in_their_order(roomy):
    ppo = {"rollout_size": 2, "lam": 1, "turn_gamma": 0.5, "kl": {"coef": 0}}
    module = agent_module(roomy, interleaved, sampling={"stop_at_eos": False}, ppo=ppo)
    run = fit(module, 1)
    assert [sequence.targets for sequence in module.experience.sequences] == [2, 4, 2, 4]
    assert module.experience["returns"].tolist() == 2 * [4, 4, 2, 8, 8, 8]
    logged = [run.metrics[0][name] for name in ("env/turns", "env/sequences", "tokens/completion", "reward/mean")]
    assert logged == [3, 2, 12, 8] and run.metrics[0]["policy/first_log_ratio"] < 1e-4


def test_logged_tokens_and_values_follow_the_calls(command, roomy, prompts):
    job = f"model.name={roomy}", f"data.train={prompts}", "env=agent", f"env.agent={__file__}:interleaved"
    sampling = "sampling.stop_at_eos=false", "ppo.rollout_size=2"
    command("train", *job, *sampling, "reward=none", "max_steps=2", "output_dir=run")
    sample = read_jsonl("run/samples.jsonl")[-1]
    tokens = sample["tokens"]
    assert tokens["turns"] == [1, 2, 3] and [turn["reward"] for turn in sample["turns"]] == [0, 0, 8]
    assert [tokens["value"][place] for place in (0, 1, 3)] == [round(turn["value"], 3) for turn in sample["turns"]]
    assert len({*tokens["value"]}) > 3 and [each["turns"] for each in sample["sequences"]] == [[0, 2], [1]]


@pytest.mark.parametrize(("advantage", "expected"), [("rloo", [3, 0, -3]), ("grpo", [2, 0, -2])])
def test_episode_counts_once_in_its_baseline_and_in_the_loss(roomy, advantage, expected):
    calls = iter([5, 3, 1])

    def agent(base_url, api_key):
        return len([ask(base_url, api_key, "a", max_tokens=1) for _ in range(next(calls))])

    ppo = {"advantage": advantage, "rollout_size": 3, "group_size": 3, "kl": {"coef": 0}, "average_by": "sequence"}
    ppo |= {"divide_by_deviation": False} if advantage == "grpo" else {}
    module = agent_module(roomy, agent, env={"concurrency": 1}, ppo=ppo)
    fit(module, 1)
    experience = module.experience
    assert experience["advantages"].tolist() == [expected[0]] * 5 + [expected[1]] * 3 + [expected[2]]
    assert [part.sum().item() for part in experience["weights"].split([5, 3, 1])] == pytest.approx([1, 1, 1])


def test_gradient_does_not_depend_on_how_an_episodes_sequences_fall_into_micro_batches(roomy):
    runs = [fit(agent_module(roomy, manager, hardware={"max_tokens": tokens}), 2) for tokens in (16, 4096)]
    torch.testing.assert_close(runs[0].gradients, runs[1].gradients, atol=1e-5, rtol=1e-3)


def test_minibatches_hold_whole_episodes_and_start_at_a_ratio_of_one(roomy, precision):
    module = agent_module(roomy, manager, ppo={"minibatch_size": 2, "epochs": 2}, optim={"lr": 1e-12})
    run = fit(module, 1, precision)
    assert run.column("optim/updates") == [4] and len(module.experience.sequences) > 8
    assert [len(batch.episodes) for batch in module.experience.minibatches(2, 1, seed=0)] == [2, 2]
    assert run.column("policy/clip_fraction") == [0]


KINDS = {
    "gae": {"ppo": {"minibatch_size": 1}},
    "one update": {"ppo": {"scale_reward": True}},
    "grpo": {"ppo": {"advantage": "grpo", "group_size": 2, "resample_rounds": 1}},
    "contexts": {"critic": {"kind": "separate", "context": "It is {{ prompt }}"}, "teacher": {"context": "Say it"}},
}


@pytest.mark.parametrize("rows", [["a", "b"], ["a"]])
@pytest.mark.parametrize(("kind", "precision"), [*((x, "32-true") for x in KINDS), ("one update", "bf16-mixed")])
def test_episode_without_a_call_has_its_score_and_no_token(roomy, rows, kind, precision):
    module = agent_module(roomy, examples.silent_on_a, rows, reward_errors={"score": -2}, **KINDS[kind])
    module.on_fit_end = lambda: None  # It would refuse a run in which every agent has failed.
    run = fit(module, 2, precision)
    assert all(weight.isfinite().all() for weight in module.state_dict().values())
    for samples, metrics in zip(run.samples, run.metrics, strict=True):
        silent = [sample for sample in samples if "failure" in sample]
        assert all((x["reward"], x["length"], x["completion"]) == (-2, 0, []) for x in silent)
        assert metrics["tokens/completion"] == sum(sample["length"] for sample in samples)
        assert metrics["reward/failed"] and (kind == "grpo" or metrics["reward/failed"] == len(silent))  # It resamples.


def test_score_of_an_episode_without_a_call_reaches_no_other_episode(roomy):
    ppo = {"lam": 1, "kl": {"coef": 0}}
    module = agent_module(roomy, examples.silent_on_a, ["a", "b"], reward_errors={"score": -2}, ppo=ppo)
    (samples,) = fit(module, 1).samples
    expected = [sample["reward"] for sample in samples for _ in range(sample["length"])]
    assert module.experience["returns"].tolist() == pytest.approx(expected, abs=1e-5)


def test_teacher_reads_each_sequence_with_its_context_or_in_its_own_template(roomy, tmp_path):
    other = shutil.copytree(roomy, tmp_path / "teacher")
    template = other / "chat_template.jinja"
    template.write_text("T:" + template.read_text())
    module = agent_module(roomy, interleaved, teacher={"name": str(other), "context": "Hint {{ prompt }}"}, rows=["x"])
    run = fit(module, 1)
    decode = module.formatter.decode
    for own, prompt in zip(module.experience.episodes[0], "ba", strict=True):
        read = own.transcripts["teacher"]
        assert decode(read.ids) == "T:" + decode(own.ids).replace(f"user\n{prompt}", f"user\n{prompt}\n\nHint x", 1)
        assert read.target_ids == own.target_ids
    assert run.column("teacher/unread_share") == [0] and run.column("teacher/kl")[0] > 0


def test_sequence_that_is_too_long_for_the_teacher_is_left_unread(roomy, model):
    def agent(base_url, api_key):
        ask(base_url, api_key, "a", max_tokens=1)
        ask(base_url, api_key, " the" * 100, max_tokens=1)

    run = fit(agent_module(roomy, agent, teacher={"name": model("gpt2", chat=True, max_position_embeddings=64)}), 1)
    assert run.column("teacher/unread_share") == [0.5]


def test_agents_and_a_teacher_run_on_servers(roomy, serve):
    server, teacher = serve(roomy), serve(roomy)
    module = agent_module(
        roomy, examples.parallel, engine={"kind": "vllm", "url": server.url}, teacher={"url": teacher.url}
    )
    run = fit(module, 2)
    assert run.column("env/turns") == [7, 7] and run.column("env/sequences") == [4, 4]
    assert max(run.column("importance/gap")) < 1e-4 and abs(run.column("teacher/kl")[0]) < 1e-3


@pytest.fixture
def job(roomy):
    rows = write_jsonl(Path("rows.jsonl"), [{"prompt": f"the film {number}"} for number in range(6)])
    shutil.copy(examples.__file__, "mine.py")
    sizes = "ppo.rollout_size=4", "sampling.max_new_tokens=4", "data.val_size=2", "logger=none"
    return f"model.name={roomy}", f"data.train={rows}", "reward=none", "env=agent", *sizes


PROGRAM = f"env.command=[{sys.executable},-S,mine.py]"


@pytest.mark.parametrize(
    "agent",
    [
        "env.agent=mine.py:manager hardware.precision=bf16",
        "env.agent=mine.py:manager ppo.staleness=1 sampling.top_k=9",
        "env.agent=mine.py:parallel",
        pytest.param(PROGRAM, id="program"),
    ],
)
def test_run_resumes_bit_for_bit_from_any_folder(command, job, agent, monkeypatch, tmp_path):
    command("train", *job, *agent.split(), "max_steps=2", "output_dir=whole")
    command("train", *job, *agent.split(), "max_steps=1", "output_dir=parts")
    monkeypatch.chdir("whole")
    command("train", "resume=../parts", "max_steps=2", "output_dir=../parts")
    monkeypatch.chdir(tmp_path)
    assert weights("parts").equal(weights("whole"))
    if "parallel" not in agent:  # The timing of parallel calls changes the sampler's rounding, which some metrics show.
        assert untimed("parts") == untimed("whole")
    assert read_jsonl("parts/samples.jsonl") == read_jsonl("whole/samples.jsonl")


KILLS = """
import os, threading
all_are_running = threading.Barrier(256)
def kills(base_url, api_key, prompt, seed):
    all_are_running.wait(100)
    reward = manager(base_url, api_key, prompt, seed)
    if os.path.exists("armed") and os.path.exists("parts/checkpoints/last.ckpt"):
        os.kill(os.getpid(), 9)
    return reward
"""


@pytest.mark.slow
def test_256_agents_that_are_killed_in_mid_rollout_lose_and_repeat_nothing(job):
    Path("mine.py").write_text(Path("mine.py").read_text() + KILLS)
    job = *job, "env.agent=mine.py:kills", "ppo.rollout_size=256", "data.val_size=0", "log_samples=null"
    job = *job, "max_steps=3", "checkpoint.every=1", "resume=auto"
    assert run_script(*job, "output_dir=whole").status == 0
    Path("armed").touch()
    assert run_script(*job, "output_dir=parts").status == -9
    Path("armed").unlink()
    assert run_script(*job, "output_dir=parts").status == 0
    samples = read_jsonl("parts/samples.jsonl")
    assert len(samples) == 3 * 256 and samples == read_jsonl("whole/samples.jsonl")
    assert weights("parts").equal(weights("whole"))
    assert sum(x["tokens/completion"] for x in read_jsonl("parts/metrics.jsonl")) == sum(x["length"] for x in samples)


@pytest.mark.slow
def test_no_program_outlives_a_trainer_that_is_killed(job):
    Path("agent.sh").write_text(
        "timeout 600 sleep 600 & echo $$ $! >> pids; [ $(wc -l < pids) -ge 2 ] && kill -9 $PPID; wait"
    )
    assert run_script(*job, "env.command=[sh,agent.sh]", "output_dir=run").status == -9
    pids = [*map(int, Path("pids").read_text().split())]
    assert len(pids) >= 4 and all(map(has_ended, pids))


def test_other_commands_play_the_agent_and_someone_elses_run_needs_trust(command, job, monkeypatch):
    preview = command("preview", *job[:4], "env.agent=mine.py:manager").out
    assert "With its agent, the first episode begins:" in preview and "the film" in preview.partition("begins:")[2]
    command("train", *job, PROGRAM, "max_steps=1", "teacher.context='Say it'", "output_dir=run")
    assert (
        "mine.py" not in Path("run/model/README.md").read_text()
        and str(Path.cwd()) not in Path("run/model/README.md").read_text()
    )
    command("evaluate", "run=run")
    metrics = json.loads(Path("run/evaluation/evaluation.json").read_text())["metrics"]
    assert metrics["turns"]["start"]["value"] >= 3 and metrics["sequences"]["run"]["value"] >= 2
    assert metrics["kl"]["run"]["value"] != 0 and metrics["teacher_kl"]["run"]["value"] > 0
    monkeypatch.setattr(sys, "stdin", io.StringIO("a cat\n"))
    assert command("chat", "run=run").out.count("assistant: ") >= 3
    monkeypatch.setenv("XDG_DATA_HOME", str(Path("someone else").resolve()))
    assert "env.command=" in command("evaluate", "run=run", fails=True).err


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ([], "needs an agent"),
        (["env.agent=mine.py"], "names no function"),
        (["env.agent=mine.py:manager", "env.command=[sh]"], "Give one of them"),
        (["env.agent=mine.py:manager", "env.max_turns=0"], "env.max_turns=0 is not possible"),
        (["env.agent=mine.py:manager", "env.cwd=."], "env.cwd is the folder of env.command"),
        (["env.command='python mine.py'"], "each argument separately"),
        (["env.agent=mine.py:silent"], "can never call the policy"),
        (["env.agent=needs.py:solve"], "takes `answer`, which is not among the columns"),
    ],
)
def test_impossible_agent_is_refused_before_the_model_loads(command, job, settings, message, monkeypatch):
    Path("needs.py").write_text("def solve(base_url, api_key, answer): ...")
    monkeypatch.setattr(PPOModule, "load_models", lambda self: pytest.fail("The model was loaded."))
    assert message in command("train", *job, *settings, "output_dir=run", fails=True).err


def test_teacher_may_be_the_only_signal_of_an_agent_that_returns_nothing(command, job):
    Path("plain.py").write_text(
        "from mine import ask\ndef solve(base_url, api_key, prompt): ask(base_url, api_key, prompt)"
    )
    result = command(
        "train", *job, "env.agent=plain.py:solve", "teacher.context='Say it'", "max_steps=2", "output_dir=run"
    )
    assert all(line["teacher/kl"] > 0 and line["optim/grad_norm"] > 0 for line in read_jsonl("run/metrics.jsonl"))
    assert "Warning" not in result.err and "nan" not in result.out


def test_agent_and_environment_in_python_exclude_each_other():
    with pytest.raises(UserError, match="agent= needs"):
        PPOModule(PPOConfig(env={}), agent=manager)
    with pytest.raises(UserError, match="has its own tools"):
        PPOModule(PPOConfig(env={"agent": "mine.py:solve"}), tools=[print])
