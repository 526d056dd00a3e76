"""An environment's `info`, a row's reference and each token's figures reach the samples, and survive a resume."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ppo_lightning.rollout.samples import as_sample, interaction_measures
from ppo_lightning.rollout.tokens import token_texts
from ppo_lightning.user_code.values import plain_value
from tests.episodes.playing import scripted_player, starts
from tests.helpers import formatter_for, read_jsonl, slow, untimed, write_jsonl


class Counter:
    """Changes one dict in place, as many environments do."""

    def reset(self, secret):
        self.info = {"tries": np.int64(0)}
        return "Go.", {"level": 3}

    def step(self, action):
        self.info["tries"] += 1
        self.info |= {"tests": {"passed": action == "b"}, "note": action, "image": np.zeros((64, 64)), "odd": math.nan}
        return "no", 0.0, action == "b", False, self.info


def test_info_is_copied_at_each_turn_and_its_last_numbers_are_measured(roomy):
    (start,) = starts(secret="7", unread="x")
    (episode,) = scripted_player(roomy, ["a", "b"], Counter).play([start])
    sample = json.loads(json.dumps(as_sample(start.prompt.record, episode), allow_nan=False))
    assert [(info["tries"], info["note"]) for info in sample["info"]] == [(1, "a"), (2, "b")]
    assert (sample["reset_info"], sample["reference"]) == ({"level": 3}, {"secret": "7"})
    assert len(sample["info"][0]["image"]) < 100 and "limit" not in sample
    measures = {name: values for name, values in interaction_measures([episode]).items() if "/" in name}
    assert measures == {"info/level": [3], "info/tries": [2], "info/tests/passed": [1]}


def test_last_turn_that_runs_out_of_tokens_names_that_limit(roomy):
    (episode,) = scripted_player(roomy, ["b…"], Counter).play(starts(secret="7"))
    assert episode.explanation.limit == "sampling.max_new_tokens"


LEAVES = st.none() | st.booleans() | st.integers() | st.floats() | st.binary() | st.dates() | st.fractions()


@given(st.recursive(LEAVES, lambda inner: st.lists(inner) | st.dictionaries(st.integers(), inner), max_leaves=8))
def test_any_value_becomes_one_that_json_gives_back(value):
    assert json.loads(json.dumps(plain_value(value), allow_nan=False)) == plain_value(value)


def test_tokens_spell_their_text_even_if_a_character_takes_several(model):
    formatter = formatter_for(model())
    texts = token_texts(formatter)

    @given(st.text("a é€😀שלום\n", min_size=1).map(formatter.encode) | st.lists(st.integers(0, 255), max_size=12))
    def check(ids):
        pieces = texts(ids)
        assert len(pieces) == len(ids) and "".join(pieces) == formatter.decode(ids)

    check()


GAME = """
class Game:
    def reset(self):
        return "Go."

    def step(self, action):
        return "no", 0.0, False, False, {"size": len(action), "said": action}

def reward(completion, answer):
    return {"score": len(set(str(completion))) / 10, "reason": f"{len(str(completion))} for {answer}"}
"""


@pytest.fixture
def job(roomy):
    Path("mine.py").write_text(GAME)
    rows = write_jsonl(Path("rows.jsonl"), [{"prompt": "a" * n, "answer": n, "private": "x"} for n in range(1, 7)])
    reward = "reward=function", "reward.function=mine.py:reward", "ppo.rollout_size=4", "sampling.max_new_tokens=4"
    return f"model.name={roomy}", f"data.train={rows}", "data.val_size=2", *reward, "logger=none"


ENV = "env=python", "env.factory=mine.py:Game", "env.max_turns=2"


def test_samples_hold_reasons_references_and_the_figures_of_their_tokens(command, job):
    true = "validation.reward={kind:function,function:'mine.py:reward'}"
    command("train", *job, true, "max_steps=2", "optim.lr=0.05", "output_dir=run")
    samples, held_out = read_jsonl("run/samples.jsonl"), read_jsonl("run/val_samples.jsonl")
    assert [sample["step"] for sample in held_out] == [0, 0, 2, 2] and abs(samples[-1]["kl"]) > 0.01
    for sample in samples + held_out:
        tokens = sample["tokens"]
        assert sample["reference"] == {"answer": len(sample["prompt"])}
        assert sample["reasons"]["reward"] == f"{len(sample['completion'])} for {len(sample['prompt'])}"
        assert ("limit" in sample) == (sample["finish"] == "length")
        assert tokens["turns"] == [sample["length"]] == [len(tokens["text"])] == [len(tokens["value"])]
        assert sum(tokens["kl"]) == pytest.approx(sample["kl"], abs=2e-3)
    assert all(np.mean(x["tokens"]["advantage"]) == pytest.approx(x["advantage"], abs=1e-3) for x in samples)
    assert all(x["reasons"]["true_reward"] == x["reasons"]["reward"] for x in held_out)


@pytest.mark.parametrize("more", ["", slow("ppo.advantage=rloo ppo.group_size=2 ppo.resample_rounds=1")])
def test_explanations_of_the_next_rollout_survive_a_resume(command, job, more):
    job = *job, *ENV, "ppo.staleness=1", *more.split()
    command("train", *job, "max_steps=2", "output_dir=whole")
    command("train", *job, "max_steps=1", "output_dir=first")
    command("train", "resume=first", "max_steps=2", "output_dir=parts")
    samples = read_jsonl("parts/samples.jsonl")
    assert samples == read_jsonl("whole/samples.jsonl") and untimed("parts") == untimed("whole")
    assert samples[-1]["limit"] == "env.max_turns" and samples[-1]["reasons"]
    last = read_jsonl("parts/metrics.jsonl")[-1]
    assert last["env/info/size"] == np.mean([x["info"][-1]["size"] for x in samples[4:]]) and "val/info/size" in last
