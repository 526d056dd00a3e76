"""Changing `hardware` changes only speed, memory and rounding."""

import json
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.engines.server import running
from tests.episodes import playing
from tests.episodes.test_explanations import ENV, GAME
from tests.helpers import REWARDS, checkpoint, read_jsonl, slow, untimed, weights, write_jsonl

pytestmark = pytest.mark.xdist_group("ranks")

STRATEGIES = [["hardware=ddp"], ["hardware=fsdp", "hardware.gather_to_sample=false"]]
UNEVEN = ["ppo.rollout_size=7", "ppo.minibatch_size=3", "ppo.epochs=2", "hardware.max_tokens=24"]
ADAPTIVE = ["ppo.kl.target=1", "ppo.kl.horizon=8", "ppo.scale_reward=true"]


def completions(run):
    return [(row["step"], row["completion"]) for row in read_jsonl(f"{run}/samples.jsonl")]


def first_tokens(run):
    return [row.get("tokens", {}) for row in read_jsonl(f"{run}/samples.jsonl") if row["step"] == 1]


def assert_same(command, two_ranks, job, strategies=STRATEGIES):
    job = [*job, "max_steps=3", "logger=none"]
    command("train", *job, "output_dir=one")
    command("train", *job, "max_steps=1", "optim.lr=0", "output_dir=start")
    start = checkpoint("start")["state_dict"]

    def trained(run):
        state = checkpoint(run)["state_dict"]
        return torch.cat([state[name].flatten() for name in start if ".model." in name])

    for number, strategy in enumerate(strategies):
        two_ranks(*job, *strategy, f"output_dir=two{number}")
        assert completions(f"two{number}") == completions("one")
        for ours, theirs in zip(first_tokens(f"two{number}"), first_tokens("one"), strict=True):
            assert ours.pop("text", None) == theirs.pop("text", None) and ours.keys() == theirs.keys()
            assert all(ours[name] == pytest.approx(theirs[name], rel=0.02, abs=0.01) for name in theirs)
        assert (trained(f"two{number}") - trained("one")).norm() < 0.01 * (trained("one") - trained("start")).norm()
        for ours, theirs in zip(untimed(f"two{number}"), untimed("one"), strict=True):
            assert ours == pytest.approx(theirs, rel=0.02, abs=2e-3)
        summaries = [json.loads(Path(run, "summary.json").read_text()) for run in (f"two{number}", "one")]
        assert summaries[0]["after"] == pytest.approx(summaries[1]["after"], rel=0.02, abs=2e-3)
        assert summaries[0]["world_size"] == 2


@pytest.mark.parametrize(
    ("stage", "adapter"),
    [
        ("sft", "none"),
        slow("sft", "lora"),
        slow("reward", "none"),
        ("reward", "lora"),
        slow("dpo", "none"),
        ("dpo", "lora"),
        slow("ppo", "none"),
        ("ppo", "lora"),
    ],
)
def test_one_process_ddp_and_fsdp_draw_the_same_samples_and_end_alike(
    command, two_ranks, model, ppo_job, stage, adapter
):
    own = (
        [*ppo_job, *UNEVEN, *ADAPTIVE]
        if stage == "ppo"
        else ["batch_size=5", "data.max_length=48", "hardware.max_tokens=100"]
    )
    own += ["sampling.max_new_tokens=5"] * (stage == "sft")
    assert_same(command, two_ranks, [f"stage={stage}", *own, f"model.name={model('llama')}", f"adapter={adapter}"])


def test_rows_that_end_at_different_times_and_a_rank_without_any(command, two_ranks, model, ppo_job, tmp_path):
    """With two letters, many completions are empty. The last minibatch has one row."""
    data = write_jsonl(tmp_path / "letters.jsonl", [{"prompt": "a" * n} for n in (1, 2, 9, 20)])
    job = [*ppo_job, *UNEVEN, f"model.name={model(alphabet='ab')}", f"data.train={data}", "ppo.kl.stop=1e-4"]
    assert_same(command, two_ranks, [*job, "optim.lr=3e-3"], [*STRATEGIES, ["hardware=fsdp"]])
    assert "" in dict.fromkeys(text for _, text in completions("one"))
    assert min(line["optim/updates"] for line in untimed("one")) < 6


@pytest.mark.slow
@pytest.mark.parametrize(("teacher", "adapter"), [("context", "lora"), ("name", "none"), ("name", "lora")])
def test_teacher_and_steps_sized_in_kl_are_the_same_on_two_ranks(command, two_ranks, model, ppo_job, teacher, adapter):
    given = f"teacher.name={model(seed=1)}" if teacher == "name" else "teacher.context='{{ prompt[:5] }}'"
    job = [*ppo_job, *UNEVEN, given, f"adapter={adapter}", "ppo.kl.per_step=1e-3"]
    assert_same(command, two_ranks, job, [["hardware=ddp"], ["hardware=fsdp", "hardware.shard_rewards_from=0"]])


@pytest.mark.slow
def test_separate_critic_and_reward_models_are_sharded_too(command, two_ranks, model, ppo_job):
    terms = f"{{a:{{kind:model,name:'{model('bert', labels=('score',))}'}},b:{{kind:fluency,name:'{model()}'}}}}"
    job = [*ppo_job[:2], *ppo_job[-2:], "critic=separate", "reward=sum", f"+reward.terms={terms}", "adapter.layers=1"]
    sharded = ["hardware=fsdp", "hardware.shard_rewards_from=0", "hardware.activation_checkpointing=true"]
    assert_same(
        command,
        two_ranks,
        job,
        [[*sharded, "hardware.gather_to_sample=false"], [*sharded, "hardware.cpu_offload=true"]],
    )


@pytest.mark.slow
@pytest.mark.parametrize("adapter", ["lora", "prompt"])
def test_adapter_from_sft_is_continued_alike(command, two_ranks, ppo_job, adapter):
    command(
        "train", "stage=sft", ppo_job[0], f"adapter={adapter}", "data.max_length=40", "max_steps=1", "output_dir=sft"
    )
    assert_same(
        command, two_ranks, [*ppo_job, "model.name=sft", f"adapter={adapter}"], [["hardware=ddp"], ["hardware=fsdp"]]
    )


@pytest.mark.parametrize("strategy", [0, slow(1)])
def test_agents_play_alike_on_two_ranks_even_if_some_never_call(command, two_ranks, model, strategy):
    rows = write_jsonl(Path("rows.jsonl"), [{"prompt": prompt} for prompt in ("a", "b", "the film")])
    agent = "env=agent", "env.agent=tests.agents.examples:silent_on_a", "reward=none", "reward_errors.score=0"
    sizes = "ppo.rollout_size=5", "ppo.minibatch_size=2", "sampling.max_new_tokens=3", "hardware.max_tokens=48"
    job = f"model.name={model('llama', chat=True)}", f"data.train={rows}", "adapter=none", "optim.lr=1e-3"
    assert_same(command, two_ranks, [*job, *agent, *sizes], [STRATEGIES[strategy]])
    assert {len(row["turns"]) for row in read_jsonl("one/samples.jsonl")} == {0, 3, 4}


@pytest.mark.parametrize("advantage", ["grpo", slow("rloo")])
def test_group_may_span_ranks(command, two_ranks, ppo_job, advantage):
    job = [*ppo_job, f"ppo.advantage={advantage}", "ppo.rollout_size=9", "ppo.group_size=3"]
    mix = ["mix.train=sample:reviews.txt", "mix.batch_size=3"] * (advantage == "rloo")
    assert_same(command, two_ranks, [*job, *mix])


@pytest.mark.slow
@pytest.mark.parametrize("stage", ["ppo", "reward"])
def test_bf16_weights_train_sharded(two_ranks, model, ppo_job, stage):
    job = [*ppo_job, "ppo.clip=1e-6"] if stage == "ppo" else ["stage=reward", "data.max_length=40"]
    low = ["model=llama7b", f"model.name={model('llama')}", "hardware=fsdp", "hardware.precision=bf16"]
    two_ranks(*job, *low, "max_steps=2", "output_dir=run")
    assert all(line["optim/grad_norm"] > 0 and not line.get("policy/clip_fraction") for line in untimed("run"))


@pytest.mark.parametrize(("architecture", "adapter"), [("gpt2", "lora"), slow("gpt2", "none"), slow("llama", "none")])
def test_blocks_that_are_gathered_in_bf16_get_the_gradient_of_one_process(
    command, two_ranks, model, ppo_job, architecture, adapter
):
    job = [*ppo_job, f"model.name={model(architecture)}", f"adapter={adapter}", "hardware.precision=bf16"]
    job += ["max_steps=2", "logger=none"]
    command("train", *job, "output_dir=one")
    two_ranks(*job, "hardware=fsdp", "output_dir=two")
    ours, theirs = untimed("two"), untimed("one")
    assert ours[0]["optim/grad_norm"] == pytest.approx(theirs[0]["optim/grad_norm"], rel=0.05)
    assert abs(ours[0]["policy/kl"]) < 1e-4 and ours[1]["optim/grad_norm"] > 0


@pytest.mark.parametrize(
    ("strategy", "adapter"), [slow("ddp", "none"), slow("ddp", "lora"), slow("fsdp", "none"), ("fsdp", "lora")]
)
def test_two_ranks_resume_bit_for_bit_and_swap_with_one(command, two_ranks, ppo_job, strategy, adapter):
    job = [*ppo_job, *ADAPTIVE, f"adapter={adapter}", "optim.warmup_steps=2", "resume=auto", "logger=none"]
    two = [*job, f"hardware={strategy}"]
    two_ranks(*two, "max_steps=6", "output_dir=whole")
    for steps in (3, 6):
        two_ranks(*two, f"max_steps={steps}", "output_dir=parts")
    assert torch.equal(weights("parts"), weights("whole")) and untimed("parts") == untimed("whole")
    assert completions("parts") == completions("whole")
    prompts = [row["prompt"] for row in read_jsonl("parts/samples.jsonl")]
    assert all(len({*prompts[start : start + 5]}) == 5 for start in range(0, 20, 5))
    assert adapter == "none" or all("lora_" in x for x in checkpoint("parts")["state_dict"] if ".model." in x)

    two_ranks(*two, "max_steps=2", "output_dir=swapped")
    command("train", *job, "max_steps=4", "output_dir=swapped")
    two_ranks(*two, "max_steps=6", "output_dir=swapped")
    assert completions("swapped") == completions("whole")
    torch.testing.assert_close(weights("swapped"), weights("whole"), atol=2e-3, rtol=0)
    if adapter == "none":
        exported = AutoModelForCausalLM.from_pretrained("swapped/model").transformer.wte.weight
        assert torch.equal(exported, checkpoint("swapped")["state_dict"]["policy.model.transformer.wte.weight"])


def test_rank_that_runs_out_of_memory_has_both_repeat_the_update(command, two_ranks, ppo_job):
    job = [*ppo_job, f"reward.function={REWARDS}:ShortOfMemoryOnce", "data.val_size=0", "max_steps=2"]
    first, _ = two_ranks(*job, "hardware=ddp", "output_dir=two")
    assert "Memory ran out in an update" in first.err and "samples at most 2 rows" in first.err
    assert "Memory ran out" not in command("train", *job, "output_dir=one").err
    for alone, together in zip(untimed("one"), untimed("two"), strict=True):
        assert together["optim/grad_norm"] == pytest.approx(alone["optim/grad_norm"], rel=1e-3)


@pytest.mark.parametrize("strategy", [STRATEGIES[0], slow(STRATEGIES[1])], ids=" ".join)
def test_episodes_with_an_environment_are_alike(command, two_ranks, model, strategy):
    env = "env=python", f"env.factory={playing.__file__}:Chatter", "env.max_turns=3", "data.val_size=3"
    sizes = "ppo.rollout_size=9", "ppo.group_size=3", "sampling.max_new_tokens=5"
    assert_same(command, two_ranks, [f"model.name={model('llama', chat=True)}", *env, *sizes], [strategy])


@pytest.mark.parametrize(("engine", "adapter"), [slow("builtin", "lora"), slow("vllm", "lora"), slow("vllm", "none")])
def test_ranks_overlap_alike_and_give_a_server_their_shards(command, two_ranks, model, ppo_job, engine, adapter):
    job = [*ppo_job, f"adapter={adapter}", "ppo.staleness=1", "ppo.advantage=rloo", "ppo.group_size=2", "optim.lr=1e-3"]
    with running(model()) as server:
        assert_same(command, two_ranks, [*job, f"engine={engine}", *[f"engine.url={server.url}"] * (engine == "vllm")])


def test_reasons_and_info_of_every_ranks_episodes_are_logged(command, two_ranks, model):
    Path("mine.py").write_text(GAME)
    rows = write_jsonl(Path("rows.jsonl"), [{"prompt": "a" * n, "answer": n} for n in range(1, 4)])
    job = [f"model.name={model(chat=True, max_position_embeddings=1024)}", f"data.train={rows}", *ENV, "max_steps=1"]
    job += ["reward=function", "reward.function=mine.py:reward", "ppo.rollout_size=3", "sampling.max_new_tokens=4"]
    command("train", *job, "logger=none", "output_dir=one")
    two_ranks(*job, "hardware=ddp", "logger=none", "output_dir=two")
    for log in ("samples.jsonl", "val_samples.jsonl"):
        ours, theirs = (
            [
                [sample[name] for name in ("reasons", "info", "limit", "reference")]
                for sample in read_jsonl(Path(run, log))
            ]
            for run in ("two", "one")
        )
        assert ours == theirs


@pytest.mark.parametrize("stage", ["ppo", slow("sft")])
def test_sources_give_the_same_rows_and_metrics_on_any_number_of_ranks(command, two_ranks, model, prompts, stage):
    job = [f"stage={stage}", f"model.name={model()}", "sampling.max_new_tokens=4", "data.val_size=1"]
    first = prompts if stage == "ppo" else "sample:assistant.json"  # SFT needs completions.
    job += [f"data.sources.a.train={first}", "data.sources.b.train=sample:reviews.txt", "data.sources.b.weight=2"]
    if stage == "ppo":
        job += ["ppo.rollout_size=3", "ppo.staleness=1", "data.sources.b.reward=length"]
        job += ["reward=function", f"reward.function={REWARDS}:variety"]
    assert_same(command, two_ranks, job, [["hardware=ddp"]])
    assert {"source/a/share", "source/b/share"} < untimed("two0")[0].keys()
