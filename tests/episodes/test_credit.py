"""Which token earns what, with hand-worked returns, and the optimum of a problem of two turns."""

import random
from itertools import product
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM

from ppo_lightning import PPOConfig, PPOModule
from ppo_lightning.errors import UserError
from ppo_lightning.rl.advantages import completion_sums, gae, turn_discounts, with_totals
from ppo_lightning.rollout.credit import score_episodes
from tests.episodes.playing import add, call, scripted_player, starts
from tests.helpers import fit, ppo_module, reward_of, slow, write_jsonl
from tests.rewards.test_rewards import build, standalone


def test_gae_runs_across_turns_with_their_discount():
    rewards, values, lengths = torch.tensor([0, 1, 0, 2, 4.0]), torch.tensor([1, 2, 3, 4, 5.0]), torch.tensor([4, 1])
    discounts = turn_discounts(torch.tensor([2, 2, 1]), 0.5)
    assert gae(rewards, values, lengths, 1, 1, discounts)[1].tolist() == [2, 2, 2, 2, 4]
    assert gae(rewards, values, lengths, 1, 0, discounts)[1].tolist() == [2, 1 + 0.5 * 3, 4, 2, 4]


@given(st.lists(st.lists(st.floats(-9, 9), min_size=1, max_size=5), min_size=1, max_size=4), st.floats(0.1, 2))
def test_shaping_keeps_earlier_rewards_in_proportion_and_meets_the_total(episodes, scale):
    rewards, lengths = torch.tensor([x for own in episodes for x in own]), torch.tensor([*map(len, episodes)])
    shaped = with_totals(rewards, lengths, torch.full((len(lengths),), scale), totals := lengths.float())
    torch.testing.assert_close(completion_sums(shaped, lengths), totals, atol=1e-4, rtol=0)
    for own, given_ in zip(shaped.split(lengths.tolist()), episodes, strict=True):
        assert own[:-1].tolist() == pytest.approx([scale * x for x in given_[:-1]], abs=1e-5)


class OneTwoFour:
    def reset(self):
        self.rewards = [1.0, 2.0, 4.0]

    def step(self, action):
        return "go on", self.rewards.pop(0), not self.rewards


def trained(folder, reward=None, **ppo):
    """Return the module after one step of two episodes, whose three turns have two tokens each."""
    settings = {"model": {"name": folder}, "data": {"train": write_jsonl(Path("rows.jsonl"), [{"prompt": "a"}])}}
    sampling = {"max_new_tokens": 2, "stop_at_eos": False}
    config = PPOConfig(**settings, env={}, sampling=sampling, ppo={"rollout_size": 2, "kl": {"coef": 0}} | ppo)
    module = PPOModule(config, reward, env=OneTwoFour)
    return module, fit(module, 1)


@pytest.mark.parametrize(
    ("reward", "ppo", "returns"),
    [
        (None, {}, [7, 7, 6, 6, 4, 4]),
        (None, {"turn_gamma": 0.5}, [3, 3, 4, 4, 4, 4]),
        (None, {"reward_clip": 3.5}, [3.5, 3.5, 3, 3, 2, 2]),
        (lambda completion: 10 * len(completion), {}, [57, 57, 56, 56, 54, 54]),
        (lambda completion: [(0, 0, 0, 8), (2, 0, len(completion[2]["content"]), 16)], {}, [31, 23, 22, 22, 4, 4]),
    ],
)
def test_returns_of_a_run_are_those_worked_by_hand(roomy, reward, ppo, returns):
    module, run = trained(roomy, reward, lam=1, **ppo)
    assert module.experience["returns"].tolist() == pytest.approx(2 * returns)
    assert run.column("env/turns") == [3] and run.column("tokens/completion") == [12]
    assert run.column("reward/mean") == [7 if ppo else returns[0]]


def test_group_methods_compare_totals(roomy):
    bonuses = iter([1, 0])
    module, _ = trained(roomy, lambda completion: next(bonuses), advantage="rloo", group_size=2)
    assert module.experience["advantages"].tolist() == [1] * 6 + [-1] * 6


def credited(player, reward, **row):
    episodes = player.play(begun := starts(**row))
    return score_episodes(reward, player.sampler, [start.prompt for start in begun], episodes), episodes[0]


def test_span_lands_on_the_token_that_completes_it(roomy):
    player = scripted_player(roomy, [" the film was é good"])
    tokens = [" the", " film", " was", " ", "\ufffd", "\ufffd", " good", "<|end|>"]

    def spans(completion):
        assert completion == "the film was é good"
        return [(0, 3, 1), (0, 5, 2), (4, 8, 4), (13, 14, 8), (15, 19, -16)]

    scores, episode = credited(player, reward_of(spans))
    assert [player.sampler.formatter.decode([id_]) for id_ in episode.target_ids] == tokens
    assert episode.rewards == [1, 6, 0, 0, 0, 8, -16, 0] and scores.total.item() == -1


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (f"A cat.{call()}A dog.", ""),
        ("<think>it is good</think>good", call()),
        (f"{call()}add", ""),
        (" yes", f" {call()}"),
    ],
)
def test_span_beside_reasoning_or_a_call_lands_on_its_own_text(roomy, before, after):
    player = scripted_player(roomy, [before + after, "a"], tools=[add])
    _, episode = credited(player, reward_of(lambda completion: [(0, 0, len(completion[0]["content"]), 1)]))
    assert player.sampler.formatter.decode(episode.target_ids[: episode.rewards.index(1) + 1]) == before


def test_spans_are_weighted_like_their_term(roomy):
    Path("mine.py").write_text("def f(completions): return [[(0, 1, 6)]]")
    terms = {"spans": {"kind": "function", "function": "mine.py:f", "weight": 2}, "long": {"kind": "length"}}
    assert credited(scripted_player(roomy, ["xy"]), build(kind="mean", terms=terms))[1].rewards == pytest.approx(
        [4, 0, 1 / 3]
    )


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        ([(0, 9, 1)], "in a text of 2 characters"),
        ([(1, 0, 1, 1)], "not one of the policy's"),
        ([(0, 1)], "start, end, score"),
    ],
)
def test_span_outside_the_policys_text_is_refused(roomy, answer, message):
    with pytest.raises(UserError, match=message):
        credited(scripted_player(roomy, [call(), "xy"], tools=[add]), reward_of(lambda completion: answer))


def test_each_kind_of_reward_scores_the_finished_transcript(roomy, model):
    player, seen = scripted_player(roomy, [call(), "It is 5"], tools=[add]), {}

    def of_batch(prompts, completions):
        seen["batch"] = prompts[0], [(turn["role"], turn["content"]) for turn in completions[0]]
        return [0]

    credited(player, reward_of(of_batch))
    assert seen["batch"] == (
        [{"role": "user", "content": "hi"}],
        [("assistant", ""), ("tool", "5"), ("assistant", "It is 5")],
    )
    credited(player, reward_of(lambda solution_str: seen.update(verl=solution_str)))
    assert seen["verl"] == f"{call()}\n5\nIt is 5"
    assert credited(player, build(kind="number", column="answer"), answer="5")[0].total.item() == 1
    judge = model("gpt2", chat=True, labels=("good",), max_position_embeddings=1024)
    scores, episode = credited(player, build(kind="model", name=judge))
    whole = player.sampler.formatter.decode(episode.ids) + "\n"
    assert scores.total.item() == pytest.approx(standalone(judge, whole).item(), abs=1e-4)


def test_reward_function_may_read_the_episodes_environment(roomy):
    reward = reward_of(lambda environments: [10 + len(own.rewards) for own in environments])
    reward.run.has_env = True
    scores, _ = credited(scripted_player(roomy, ["a"] * 3, OneTwoFour), reward)
    assert (scores.total.item(), scores.terms["reward/env"].item()) == (17, 7)


COEF, ACTIONS, OBSERVATIONS = 0.5, ("", "a", "b"), ("a", "b")
CHANCE_OF_A = {"": 0.5, "a": 0.1, "b": 0.9}
FIRST_REWARDS = {"": 0.0, "a": 0.4, "b": 0.0}
SECOND_REWARDS = {("a", "b"): 2.0, ("a", "a"): 1.0, ("a", ""): 1.0, ("b", "a"): 0.5, ("b", ""): -0.5}
"""The first action that pays at once mostly leads to the poorer observation."""


class TwoTurns:
    def reset(self, seed):
        self.chance, self.observation = random.Random(seed).random(), None

    def step(self, action):
        if self.observation:
            return "", SECOND_REWARDS.get((self.observation, action), 0.0), True
        self.observation = "a" if self.chance < CHANCE_OF_A[action] else "b"
        return self.observation, FIRST_REWARDS[action], False


@torch.no_grad()
def policy_of(lm):
    """Return the first action's probabilities [3], and the second's after each first and each observation [3, 2, 3]."""
    logits = lm(torch.tensor([[1, first, seen] for first, seen in product(range(3), (1, 2))])).logits
    return logits[0, 0].softmax(0), logits[:, 2].softmax(1).view(3, 2, 3)


def distance(one, other, chances):
    episodes = [first[:, None, None] * chances[..., None] * second for first, second in (one, other)]
    return (episodes[0] - episodes[1]).abs().sum().item() / 2


def optimum_of(reference):
    """Return the best policy, and the chance of each observation after each first action [3, 2]."""
    first, second = reference
    chances = torch.tensor([[CHANCE_OF_A[action], 1 - CHANCE_OF_A[action]] for action in ACTIONS])
    last = second.log() + torch.tensor([[SECOND_REWARDS.get((x, y), 0) for y in ACTIONS] for x in OBSERVATIONS]) / COEF
    at_once = first.log() + torch.tensor([FIRST_REWARDS[action] for action in ACTIONS]) / COEF
    optimum = (at_once + (chances * last.logsumexp(2)).sum(1)).softmax(0), last.softmax(2)
    short_sighted = at_once.softmax(0), last.softmax(2)
    assert min(distance(optimum, other, chances) for other in (reference, short_sighted)) > 0.15
    return optimum, chances


@pytest.mark.parametrize("advantage", ["gae", slow("rloo")])
def test_two_turns_converge_to_the_optimum_of_backward_induction(model, advantage):
    folder, steps = model("gpt2", "ab"), 100
    reference = policy_of(AutoModelForCausalLM.from_pretrained(folder))
    optimum, chances = optimum_of(reference)
    rows = write_jsonl(Path("rows.jsonl"), [{"prompt": "a"}])
    module = ppo_module(
        folder,
        rows,
        None,
        data={"chat_template": "{% for m in messages %}{{ m.content }}{% endfor %}"},
        env={"factory": f"{__file__}:TwoTurns"},
        adapter={"kind": "none"},
        sampling={"max_new_tokens": 1},
        ppo={"advantage": advantage, "rollout_size": 128, "minibatch_size": 64, "kl": {"coef": COEF}},
        optim={"lr": 2e-3, "decay_steps": steps, "final_lr_share": 0},
        hardware={"max_rows": 128},
    )
    fit(module, steps)
    gap = distance(policy_of(module.policy.lm), optimum, chances)
    print(f"total variation from the optimum: {gap:.4f}; the reference's: {distance(optimum, reference, chances):.3f}")
    assert gap < {"gae": 0.04, "rloo": 0.05}[advantage]
