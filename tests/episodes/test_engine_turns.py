"""The engine across turns: exact log-probabilities, a cache that lives on, and episodes that do not wait for others."""

import threading

import pytest
import torch

from ppo_lightning.config.envs import PythonEnvironment
from ppo_lightning.config.rewards import RewardErrorSettings
from ppo_lightning.engines import runner
from ppo_lightning.engines.builtin.cache import PreallocatedCache
from ppo_lightning.envs.environment import Environment
from ppo_lightning.models.backbone import Backbone
from ppo_lightning.rollout.player import Player
from tests.episodes.playing import Chatter, starts
from tests.helpers import sampler_for, slow


def player_for(folder, factory=Chatter, max_turns=5, **options):
    sampler = sampler_for(folder, **{"max_new_tokens": 9, "lowest_limit": 2} | options)
    environment = Environment(PythonEnvironment(max_turns=max_turns), RewardErrorSettings(), factory)
    return Player(sampler, environment, sampler.engine.policy.context)


def assert_scored_as_sampled(player, episodes):
    drawn = torch.tensor([logprob for episode in episodes for logprob in episode.logprobs])
    scored = player.sampler.engine.policy.logprobs([x for episode in episodes for x in episode.sequences])
    torch.testing.assert_close(scored, drawn, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        ("gpt2", {}),
        ("llama", {"max_rows": 3}),
        ("gemma3", {"stop": ["e"], "top_k": 50}),
        ("bloom", {}),
        slow("mamba", {}),
    ],
)
def test_every_turn_is_scored_as_it_was_sampled_and_depends_on_no_other_episode(model, architecture, options):
    player = player_for(model(architecture, chat=True), **options)
    episodes = player.play(begun := starts(10, group_size=2))
    assert len({len(episode.spans) for episode in episodes}) > 1
    assert_scored_as_sampled(player, episodes)
    assert [player.play([start])[0].ids for start in begun[:3]] == [episode.ids for episode in episodes[:3]]


class Endless(Chatter):
    def step(self, action):
        return *super().step(action)[:2], False


def test_episode_of_six_turns_feeds_each_token_once(roomy, monkeypatch):
    player, fed, feed = (
        player_for(roomy, Endless, 6, stop=["e"]),
        [],
        Backbone.feed,
    )
    monkeypatch.setattr(
        Backbone, "feed", lambda self, ids, at, layout: fed.extend(at.flatten().tolist()) or feed(self, ids, at, layout)
    )
    (episode,) = player.play(starts())
    assert len(episode.spans) == 6 and fed == [*range(len(episode.ids) - 1)]


def test_slow_environment_holds_up_no_other_episode(roomy, monkeypatch):
    monkeypatch.setattr(runner, "GRACE_SECONDS", 0.01)
    ended = threading.Semaphore(0)

    class OneIsSlow(Endless):
        made = 0

        def __init__(self):
            self.is_slow, OneIsSlow.made = OneIsSlow.made == 0, OneIsSlow.made + 1

        def step(self, action):
            if self.is_slow:
                self.is_slow = False
                assert all(ended.acquire(timeout=20) for _ in range(3))
            return super().step(action)

        def close(self):
            ended.release()

    player = player_for(roomy, OneIsSlow, max_turns=4)
    episodes = player.play(starts(4))
    assert [len(episode.spans) for episode in episodes] == [4] * 4
    assert_scored_as_sampled(player, episodes)


def test_memory_that_runs_out_between_turns_repeats_no_step_of_an_environment(roomy, monkeypatch):
    player = player_for(roomy)
    expected, errors, extend = player.play(starts(6)), [MemoryError(), None], PreallocatedCache.extend

    def extend_or_fail(*arguments):
        if errors and (error := errors.pop()):
            raise error
        extend(*arguments)

    monkeypatch.setattr(PreallocatedCache, "extend", extend_or_fail)
    again = player.play(starts(6))
    assert not errors and [(x.ids, x.rewards) for x in again] == [(x.ids, x.rewards) for x in expected]
