"""The built-in engine: batching, its cache, its weights, and top-k and top-p."""

import dataclasses
import json
import logging
from copy import deepcopy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, TopKLogitsWarper, TopPLogitsWarper

from ppo_lightning.config.groups import LoraSettings, SamplingSettings
from ppo_lightning.data.examples import Prompt
from ppo_lightning.data.record import Record
from ppo_lightning.data.rows import Row
from ppo_lightning.engines.builtin import choosing, scheduler
from ppo_lightning.engines.builtin.acceleration import bind_eager
from ppo_lightning.engines.builtin.cache import CacheView, GrowingCache, NoCache
from ppo_lightning.engines.builtin.decoding_weights import _round_without_bias
from ppo_lightning.engines.sampler import builtin_sampler
from ppo_lightning.hardware.budget import fixed_size
from ppo_lightning.models.reference import load_with_reference
from ppo_lightning.pretrained.source import locate
from ppo_lightning.rl.sampling import draw, truncate
from ppo_lightning.rollout.credit import score_episodes
from ppo_lightning.rollout.player import Player, starts_of
from tests.helpers import (
    as_sequences,
    fit,
    formatter_for,
    placement,
    ppo_module,
    reward_of,
    sampler_for,
    watch_embeddings,
)

SYSTEM = [1, 2, 3, 1, 2, 3, 3, 2, 1, 1]
PROMPTS = [[*SYSTEM, *[2] * n] for n in (0, 1, 1, 5, 23)] + [[3], [3], [2, 1], [1, 2] * 20]


def assert_alike(first, second, tolerance=1e-4):
    for one, other in zip(first, second, strict=True):
        assert (one.tokens, one.finish, one.text) == (other.tokens, other.finish, other.text)
        assert one.logprobs == pytest.approx(other.logprobs, abs=tolerance)


def move_adapter(policy, size=0.05):
    generator = torch.Generator().manual_seed(0)
    for name, weight in policy.named_parameters():
        if "lora_B" in name:
            weight.data = size * torch.randn(weight.shape, generator=generator)


@pytest.mark.parametrize("architecture", ["gpt2", "llama", "gemma3", "opt", "gpt_neo"])
def test_completion_is_the_same_in_any_slot_alone_and_with_transformers_own_cache(model, architecture):
    settings = {"max_new_tokens": 14, "lowest_limit": 2, "stop": ["abc"]}
    folder, seeds = model(architecture, "abcdefg"), range(2 * len(PROMPTS))
    plain = sampler_for(folder, 24, max_rows=5, how={"kernels": False}, **settings)
    assert plain.engine.fast_paths["continuous_batching"] == "hardware.kernels=false"
    alone = [plain.sample([prompt], [seed])[0] for prompt, seed in zip(2 * PROMPTS, seeds, strict=True)]
    assert_alike(plain.sample(2 * PROMPTS, seeds), alone)
    for max_tokens, max_rows in ((512, 64), (12, 3), (512, 1)):
        assert_alike(sampler_for(folder, max_tokens, max_rows, **settings).sample(2 * PROMPTS, seeds), alone)


@pytest.mark.parametrize("ragged", [{"lowest_limit": 4, "stop_at_eos": False}, {}], ids=["limits", "EOS"])
def test_waiting_prompts_take_the_places_of_finished_rows(model, ragged):
    sampler = sampler_for(model(alphabet="abcdefghijklmnopqrstuvwxyz"), max_rows=16, max_new_tokens=64, **ragged)
    shapes = watch_embeddings(sampler.engine.policy)
    lengths = [len(done.tokens) for done in sampler.sample([[1, 2, 3 + n % 9, 4] for n in range(64)], range(64))]
    rows = [rows for rows, tokens in shapes if tokens == 1]
    assert len(set(lengths)) > 20 and sum(lengths) / sum(rows) >= 0.85
    assert set(rows) <= {*range(1, 9), 10, 12, 14, 16}


def test_beginning_that_the_cache_holds_is_not_fed_again_for_a_later_prompt(model):
    sampler = sampler_for(model("llama"), max_rows=2, max_new_tokens=3)
    shapes = watch_embeddings(sampler.engine.policy)
    sampler.sample([[*SYSTEM, 10 + n, 5, 6] for n in range(6) for _ in range(3)], range(18))
    assert sum(tokens for _, tokens in shapes if tokens > 1) == len(SYSTEM) + 6 * 2


def test_what_runs_past_a_stop_string_is_discarded(model, monkeypatch):
    sampler = sampler_for(model(alphabet="abc"), max_rows=4, max_new_tokens=20, stop=["ab"], stop_at_eos=False)
    seldom = sampler.sample([[3]] * 30, range(30))
    monkeypatch.setattr(scheduler, "LOOK_SOONER", 1)
    assert_alike(seldom, sampler.sample([[3]] * 30, range(30)))
    assert all(
        done.tokens[-2:] == [1, 2] and len(done.logprobs) == len(done.tokens)
        for done in seldom
        if done.finish == "stop"
    )


@given(st.integers(1, 5000))
def test_fixed_sizes_are_few_and_waste_little(size):
    assert size <= fixed_size(size, 2) < 1.5 * size
    assert len({fixed_size(n, 2) for n in range(1, size + 1)}) <= 2 * size.bit_length()


@pytest.mark.parametrize("copies", [True, False])
@pytest.mark.parametrize("architecture", ["gpt2", "llama"])
def test_decoding_follows_the_adapter_and_leaves_the_frozen_weights_alone(
    model, architecture, copies, precision, monkeypatch
):
    monkeypatch.setattr(choosing, "COPY_SHARE", 0.2 * copies)
    sampler = sampler_for(model(architecture), precision=precision, adapter=LoraSettings(), max_new_tokens=6)
    assert (sampler.engine.fast_paths["decoding_weights"] is True) == copies
    move_adapter(policy := sampler.engine.policy)
    before, completions = deepcopy(policy.state_dict()), sampler.sample(PROMPTS, range(len(PROMPTS)))
    torch.testing.assert_close(policy.state_dict(), before, atol=0, rtol=0)
    drawn = torch.tensor([x for done in completions for x in done.logprobs])
    with policy.backbone.placement.compute.autocast():
        assert (policy.logprobs(as_sequences(completions)) - drawn).abs().mean() < (
            1e-5 if precision == "32-true" else 0.02
        )
        with policy.model.disable_adapter():
            assert (policy.logprobs(as_sequences(completions)) - drawn).abs().mean() > 0.1


def test_weights_in_panels_give_the_same_samples(model, monkeypatch):
    monkeypatch.setattr("ppo_lightning.kernels.matmul.SMALLEST_MATRIX", 1)
    monkeypatch.setattr(choosing, "bind_compiled", bind_eager)
    folder, seeds = model("gpt2", hidden_size=48, vocab_size=384), range(len(PROMPTS))
    fast, plain = (sampler_for(folder, how=how, max_new_tokens=32) for how in ({"compile": True}, {"kernels": False}))
    if not any(layer.panels for layer in fast.engine.selector.method.weights.layers):
        pytest.skip("panels are for x86 processors")
    assert_alike(fast.sample(PROMPTS, seeds), plain.sample(PROMPTS, seeds))


def test_adapter_that_is_not_plain_lora_is_decoded_by_pefts_own_layers(model, tmp_path):
    config = LoraConfig(use_dora=True, init_lora_weights=False, task_type="CAUSAL_LM")
    get_peft_model(AutoModelForCausalLM.from_pretrained(model("llama")), config).save_pretrained(tmp_path / "dora")
    fast, plain = (sampler_for(str(tmp_path / "dora"), how={"kernels": on}, max_new_tokens=5) for on in (True, False))
    assert_alike(fast.sample(PROMPTS, range(9)), plain.sample(PROMPTS, range(9)))


def test_merging_in_bf16_keeps_a_change_that_is_far_below_its_steps():
    weight = torch.randn(300, 400, generator=torch.Generator().manual_seed(0)).bfloat16()
    assert torch.equal(_round_without_bias(weight.float(), torch.bfloat16), weight)
    change = _round_without_bias(weight.float() + 2e-4, torch.bfloat16).float() - weight.float()
    assert change.mean() == pytest.approx(2e-4, rel=0.05)
    assert ((weight.float() + 2e-4).bfloat16().float() - weight.float()).mean() < 0.5e-4


def test_scoring_under_the_reference_does_not_change_what_is_sampled(model):
    policy, reference = load_with_reference(locate(model()), placement(), LoraSettings())
    sampler = builtin_sampler(policy, formatter_for(model()), SamplingSettings(max_new_tokens=5))
    move_adapter(policy)
    with reference.as_it_began():
        meanwhile = sampler.sample(PROMPTS, range(9))
    assert meanwhile == sampler.sample(PROMPTS, range(9))


def test_cache_that_is_wrong_is_found_at_load_and_replaced_by_the_plain_one(model, monkeypatch):
    right, feed = sampler_for(model("llama"), max_new_tokens=5).sample(PROMPTS, range(9)), CacheView.feed
    monkeypatch.setattr(CacheView, "feed", lambda self, backbone, tokens, at: feed(self, backbone, tokens, at + 1))
    sampler, narrow = (sampler_for(model("llama"), max_new_tokens=5, top_k=top_k) for top_k in (None, 1))
    assert narrow.engine.fast_paths["continuous_batching"] == "its result differs from the plain way's"
    assert_alike(sampler.sample(PROMPTS, range(9)), right)


@given(st.integers(0, 1000), st.none() | st.integers(1, 40), st.none() | st.floats(0.01, 0.99))
def test_truncation_keeps_the_tokens_that_transformers_keeps_and_only_those_are_drawn(seed, top_k, top_p):
    generator = torch.Generator().manual_seed(seed)
    expected = logits = 2 * torch.randn(8, 30, generator=generator)
    for warper in (top_k and TopKLogitsWarper(top_k), top_p and TopPLogitsWarper(top_p)):
        expected = warper(None, expected) if warper else expected
    kept, tokens, counts = truncate(logits, top_k, top_p)
    assert torch.equal(kept, expected)
    assert all(
        kept[row, tokens[row, :count]].isfinite().sum() == kept[row].isfinite().sum()
        for row, count in enumerate(counts)
    )
    for noise in (torch.ones(8, 2), torch.full((8, 2), 2.0**-24), 1 - torch.rand(8, 2, generator=generator)):
        assert kept.gather(1, draw(kept.softmax(1), noise)[:, None]).isfinite().all()


@pytest.mark.parametrize("entropy", [False, True])
@pytest.mark.parametrize("truncation", [{"top_k": 5}, {"top_p": 0.3}], ids=str)
def test_scores_and_gradients_are_over_the_tokens_that_the_draw_kept(model, truncation, entropy):
    sampler = sampler_for(model(), adapter=LoraSettings(), max_new_tokens=5, temperature=0.7, **truncation)
    (done,), policy = sampler.sample([SYSTEM], [0]), sampler.engine.policy
    move_adapter(policy)  # The kept tokens stay those of the draw, though others are likelier now.
    logits = policy.lm(torch.tensor([[*SYSTEM, *done.tokens]])).logits[0, len(SYSTEM) - 1 : -1] / 0.7
    rows = zip(logits, done.tokens, done.sampling_masks, strict=True)
    by_hand = torch.stack([row[token] - row[list(kept)].logsumexp(0) for row, token, kept in rows])
    ours = policy(as_sequences([done]), 0.7, entropy)
    torch.testing.assert_close(ours.logprobs, by_hand, atol=1e-5, rtol=0)
    trained = [weight for weight in policy.parameters() if weight.requires_grad]
    assert all(
        x.isfinite().all()
        for x in torch.autograd.grad(ours.entropy.sum() + 0 * ours.logprobs.sum(), trained, retain_graph=True)
    )
    torch.testing.assert_close(
        *(torch.autograd.grad(x.sum(), trained) for x in (ours.logprobs, by_hand)), atol=1e-4, rtol=1e-3
    )


@pytest.mark.parametrize("adapter", ["lora", "none"])
def test_with_top_k_and_top_p_the_first_ratio_is_one_and_the_first_kl_zero(model, prompts, adapter, precision):
    settings = {"sampling": {"top_k": 5, "top_p": 0.7}, "ppo": {"clip": 1e-3}, "optim": {"lr": 1e-2}}
    module = ppo_module(model("llama"), prompts, adapter={"kind": adapter}, **settings)
    first, second = fit(module, 2, precision).metrics
    assert first["policy/first_log_ratio"] < (1e-4 if precision == "32-true" else 0.1)
    assert first["policy/clip_fraction"] == 0 and abs(first["policy/kl"]) < 1e-4 < abs(second["policy/kl"])
    assert first["policy/entropy"] < torch.tensor(4.0).log()


def test_episode_is_plain_data_with_its_reward_on_its_last_token_and_the_policys_version(model):
    sampler = sampler_for(model(), max_new_tokens=3, top_k=4, stop_at_eos=False)
    sampler.engine.sync_weights(7)
    player, starts = Player(sampler, None, None), starts_of([Prompt(Record(Row({}, "line 2"), "a"), [5, 6])], [0], 1)
    (episode,) = player.play(starts)
    score_episodes(reward_of(lambda completion: 0.5), sampler, [starts[0].prompt], [episode])
    saved = json.loads(json.dumps(dataclasses.asdict(episode), default=list))
    assert (saved["spans"], saved["rewards"], saved["policy_version"]) == ([[2, 5]], [0, 0, 0.5], 7)
    assert all(token in kept for token, kept in zip(saved["sequence_ids"][0][2:], saved["sampling_masks"], strict=True))


def test_model_whose_own_cache_is_wrong_is_named_and_decodes_without_it(model, monkeypatch, caplog):
    monkeypatch.setattr(logging.getLogger("ppo_lightning"), "propagate", True)
    feed = GrowingCache.feed
    monkeypatch.setattr(GrowingCache, "feed", lambda self, backbone, tokens, at: feed(self, backbone, tokens, at + 1))
    assert sampler_for(model("gpt_neo")).engine.selector.method.cache is NoCache
    assert "The fast path kv_cache is off: its result differs" in caplog.text
