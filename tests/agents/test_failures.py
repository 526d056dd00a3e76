"""What an agent is given and may return, and what happens when it crashes, hangs, waits or never calls."""

import asyncio
import json
import os
import sys
import threading
import time
from collections import Counter
from contextlib import suppress
from datetime import date
from pathlib import Path

import psutil
import pytest
from openai import BadRequestError, OpenAI

from ppo_lightning.errors import UserError
from ppo_lightning.user_code import stopping
from tests.agents import examples
from tests.agents.examples import ask, manager, send
from tests.agents.playing import player_of, scripted
from tests.agents.test_trace import assert_scored_as_sampled, chat_sampler
from tests.episodes.playing import starts


def program(code):
    """Return the settings of a program that makes one call, and then runs `code`."""
    start = f"import json, os, subprocess, sys, time; sys.path.append({str(Path(examples.__file__).parent)!r})\n"
    call = "import examples; examples.ask(os.environ['OPENAI_BASE_URL'], os.environ['OPENAI_API_KEY'], 'a')\n"
    return {"command": [sys.executable, "-S", "-c", start + call + code]}


def has_ended(pid):
    with suppress(psutil.NoSuchProcess):
        for _ in range(500):
            if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
                return True
            time.sleep(0.01)
        return False
    return True


def test_function_gets_what_it_declares_and_no_column_replaces_the_endpoint(roomy):
    seen = []

    def named(api_key, answer, base_url, seed, level=3):
        seen.append((answer, seed, level))
        answer.append("changed")
        ask(base_url, api_key, "a")

    def everything(**given):
        seen.append(sorted(given))
        ask(given["base_url"], given["api_key"], "a")

    begun = starts(4, group_size=2, Answer=["7"], base_url="elsewhere", api_key="other")
    scripted(roomy, ["a"], named, concurrency=1).play(begun)
    assert seen == [(["7", "changed"], start.env_seed, 3) for start in begun] and len({x[1] for x in seen}) == 2
    scripted(roomy, ["a"], everything).play(begun[:1])
    assert seen[-1] == ["Answer", "api_key", "base_url", "prompt", "seed"]


@pytest.mark.parametrize(
    ("answer", "reward"), [(True, 1), (-2, -2), (None, None), ({"reward": 0.5, "ok": True, "said": "a\u2028b"}, 0.5)]
)
def test_function_and_program_give_a_reward_or_leave_it(roomy, answer, reward):
    def agent(base_url, api_key):
        ask(base_url, api_key, "a")
        return answer

    printed = json.dumps(answer, ensure_ascii=False) if isinstance(answer, dict) else str(answer)
    for settings in ({"function": agent}, program(f"print('x' * 2**21); print({printed!r}); print()")):
        (episode,) = scripted(roomy, ["a"], **settings).play(starts())
        assert (sum(episode.rewards), episode.interaction.gives_rewards) == (reward or 0, reward is not None)
        assert episode.explanation.info_numbers == ({"ok": 1} if isinstance(answer, dict) else {})


def test_program_gets_the_row_as_json_in_its_folder_and_not_the_users_own_key(roomy, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "mine")
    monkeypatch.setenv("OPENAI_API_BASE", "elsewhere")
    Path("home").mkdir()
    code = "open('seen', 'w').write(json.dumps([json.load(sys.stdin), dict(os.environ)]))"
    begun = starts(day=date(2026, 1, 2), lost=float("nan"), text="é $(touch x)")
    scripted(roomy, ["a"], cwd="home", **program(code)).play(begun)
    row, variables = json.loads(Path("home/seen").read_text())
    assert row == {"prompt": "hi", "day": "2026-01-02", "lost": None, "text": "é $(touch x)"}
    assert variables["OPENAI_API_BASE"] == variables["OPENAI_BASE_URL"] and os.environ["OPENAI_API_KEY"] == "mine"
    assert variables["PPO_LIGHTNING_SEED"] == str(begun[0].env_seed)


def crashes(base_url, api_key):
    ask(base_url, api_key, "a")
    raise KeyError(api_key)


def exits(base_url, api_key):
    ask(base_url, api_key, "a")
    sys.exit(3)


def hangs(base_url, api_key):
    ask(base_url, api_key, "a")
    time.sleep(5)


async def hangs_async(base_url, api_key):
    await asyncio.to_thread(ask, base_url, api_key, "a")
    await asyncio.sleep(60)


def gives_text(base_url, api_key):
    return ask(base_url, api_key, "a")["content"]


def is_refused(base_url, api_key):
    send(base_url, api_key, {"messages": [{"role": "user", "content": "a"}], "n": 2})


FAILURES = {
    "crash": ({"function": crashes}, r"crashes raised KeyError: '\(the key\)'(?s:.*)in crashes", 1),
    "exit": ({"function": exits}, "SystemExit", 1),
    "hang": ({"function": hangs}, "raise reward_errors.timeout_s", 1),
    "async hang": ({"function": hangs_async}, "raise reward_errors.timeout_s", 1),
    "text": ({"function": gives_text}, "returned 'a', where a finite number", 1),
    "silent": ({"function": examples.silent}, "without calling(?s:.*)must declare base_url", 0),
    "refused": ({"function": is_refused}, "last request was refused: n=2", 0),
    "status": (program("sys.exit('no luck')"), "status 1.\nno luck", 1),
    "signal": (program("os.kill(os.getpid(), 9)"), "killed by signal 9", 1),
    "nan": (program("print('nan')"), "ended its output with nan", 1),
    "words": (program("print('The answer is 4')"), "ended its output with 'The answer is 4'", 1),
    "long line": (program("print(1); print('1' * 2**21)"), "a line of more than", 1),
    "silent program": ({"command": ["true"]}, "requests to OPENAI_BASE_URL", 0),
}


@pytest.mark.parametrize("kind", FAILURES)
def test_failure_stops_the_run_or_gets_the_score_of_reward_errors(roomy, kind):
    settings, message, turns = FAILURES[kind]
    limit = {"timeout_s": 0.3} if "hang" in kind else {}
    with pytest.raises(UserError, match=f"rows, line 2: the agent (?s:.*){message}(?s:.*)reward_errors.score"):
        scripted(roomy, ["a"], on_error=limit, **settings).play(starts())
    (episode,) = scripted(roomy, ["a"], on_error=limit | {"score": -3}, **settings).play(starts())
    assert episode.failure and len(episode.spans) == turns and sum(episode.rewards) == -3 * turns


def test_retry_plays_the_failed_episode_again_from_its_start(roomy, monkeypatch):
    monkeypatch.setattr("ppo_lightning.clients.retries.FIRST_PAUSE_SECONDS", 1e-4)
    attempts = Counter()

    def flaky(base_url, api_key, prompt, seed):
        reward = manager(base_url, api_key, prompt, seed)
        attempts[seed] += 1
        return reward / (attempts[seed] - 1 or seed == begun[0].env_seed)

    sampler, begun = chat_sampler(roomy), starts(3)
    episodes = player_of(sampler, flaky, {"retries": 1}).play(begun)
    assert sorted(attempts.values()) == [1, 2, 2]
    assert [(x.sequence_ids, x.rewards) for x in episodes] == [
        (x.sequence_ids, x.rewards) for x in player_of(sampler, manager).play(begun)
    ]


def test_time_that_an_agent_waits_for_the_policy_is_not_its_own(roomy):
    player = scripted(roomy, ["a"], manager, on_error={"timeout_s": 0.5})
    submit = player.sampler.engine.submit
    player.sampler.engine.submit = lambda *request: time.sleep(0.25) or submit(*request)
    assert len(player.play(starts())[0].spans) >= 3


@pytest.mark.parametrize(
    ("settings", "limit"), [({"max_turns": 3}, "env.max_turns"), ({"max_tokens": 50}, "env.max_tokens")]
)
@pytest.mark.parametrize(("at_the_limit", "reward"), [("raises", 0), ("returns", 2), ("insists", 0)])
def test_limit_truncates_the_episode_and_does_not_stop_the_run(roomy, settings, limit, at_the_limit, reward):
    def endless(base_url, api_key):
        history = ["a"]
        while True:
            try:
                history += [ask(base_url, api_key, *history), "b"]
            except RuntimeError as error:
                if at_the_limit == "returns":
                    return 2
                if at_the_limit == "raises" or "key" in str(error):
                    raise

    (episode,) = scripted(roomy, ["yes"], endless, **settings).play(starts())
    assert (episode.finish, episode.explanation.limit, episode.failure) == ("length", limit, "")
    assert sum(episode.rewards) == reward
    assert len(episode.ids) <= 50 if "max_tokens" in settings else len(episode.spans) == 3


def test_error_at_a_limit_gets_the_score_of_failures_and_any_other_error_after_it_is_a_failure(roomy):
    def agent(base_url, api_key, mistake):
        with OpenAI(base_url=base_url, api_key=api_key) as client, suppress(BadRequestError if mistake else ()):
            for text in ("a", " the" * 99):
                client.chat.completions.create(model="policy", messages=[{"role": "user", "content": text}])
        return {}[mistake]

    (episode,) = scripted(roomy, ["a"], agent, max_tokens=50, on_error={"score": -1}).play(starts(mistake=""))
    assert (sum(episode.rewards), episode.failure, episode.explanation.limit) == (-1, "", "env.max_tokens")
    with pytest.raises(UserError, match="KeyError: 'mine'"):
        scripted(roomy, ["a"], agent, max_tokens=50).play(starts(mistake="mine"))


def test_async_agent_that_blocks_its_loop_is_warned_of(roomy, monkeypatch, caplog):
    monkeypatch.setattr("ppo_lightning.envs.agents.session.BLOCKING_SECONDS", 0)

    async def blocking(base_url, api_key):
        ask(base_url, api_key, "a")

    scripted(roomy, ["a"], blocking).play(starts())
    assert "Make it a plain def" in caplog.text


CHILDREN = (
    "children = [subprocess.Popen(['sleep', '60'], start_new_session=own, stdout=-3, stderr=-3) for own in {}]\n"
    "open('pids', 'w').write(json.dumps([os.getpid(), *(child.pid for child in children)]))\n"
)


@pytest.mark.parametrize(
    "code", [CHILDREN.format([False, True]) + "print(1)", CHILDREN.format([False, True]) + "time.sleep(60)"]
)
def test_no_process_outlives_its_episode(roomy, code):
    before = psutil.Process().children()
    player = scripted(roomy, ["a"], on_error={"timeout_s": 2, "score": 0}, **program(code))
    assert bool(player.play(starts())[0].failure) == ("time.sleep(60)" in code)
    assert all(map(has_ended, json.loads(Path("pids").read_text())))
    assert all(has_ended(child.pid) for child in psutil.Process().children() if child not in before)


def test_after_a_stop_signal_a_failed_or_hanging_agent_gives_up_the_step_instead_of_being_scored(roomy, monkeypatch):
    monkeypatch.setattr(stopping, "GRACE_SECONDS", 0.5)
    monkeypatch.setattr(stopping, "_asked_at", time.monotonic())
    assert not scripted(roomy, ["a"], manager).play(starts())[0].failure
    for agent in (crashes, hangs):
        with pytest.raises(UserError, match="step is given up"):
            scripted(roomy, ["a"], agent, on_error={"score": 0}).play(starts())


def test_agents_that_wait_for_each_other_finish_with_fewer_slots_than_agents(roomy, monkeypatch):
    monkeypatch.setattr("ppo_lightning.rollout.agent_play.SPARE_SECONDS", 0)
    monkeypatch.setattr("ppo_lightning.engines.runner.GRACE_SECONDS", 0.02)
    monkeypatch.setattr("ppo_lightning.engines.runner.WAKE_SECONDS", 0.02)
    one_at_a_time, all_have_called = threading.Lock(), threading.Barrier(5)

    def agent(base_url, api_key):
        with one_at_a_time:
            first = ask(base_url, api_key, "a")
        all_have_called.wait(20)
        ask(base_url, api_key, "a", first, "b")

    player = player_of(chat_sampler(roomy, max_rows=3), agent)
    episodes = player.play(starts(5))
    assert [(len(episode.spans), len(episode.sequences)) for episode in episodes] == [(2, 1)] * 5
    assert_scored_as_sampled(player, episodes)


def test_concurrency_limits_the_agents_in_progress(roomy):
    running, most, pair = set(), [], threading.Barrier(2)

    def agent(base_url, api_key):
        running.add(api_key)
        pair.wait(20)
        ask(base_url, api_key, "a")
        most.append(len(running))
        running.remove(api_key)

    scripted(roomy, ["a"], agent, concurrency=2).play(starts(6))
    assert max(most) == 2


def test_256_agents_at_once_are_decoded_together_and_each_gets_its_own_replies(roomy):
    all_are_running, heard = threading.Barrier(256), {}

    def agent(base_url, api_key, seed):
        all_are_running.wait(60)
        first = ask(base_url, api_key, str(seed))
        heard[seed] = [first["content"], ask(base_url, api_key, str(seed), first, "b")["content"]]
        return seed % 1000

    player, begun, rows = player_of(chat_sampler(roomy, max_rows=256), agent), starts(256), []
    player.sampler.engine.policy.lm.get_input_embeddings().register_forward_hook(
        lambda _, x, __: rows.append(len(x[0]))
    )
    for start, episode in zip(begun, player.play(begun), strict=True):
        said = [turn["content"] for turn in episode.completion if turn["role"] == "assistant"]
        assert said == heard[start.env_seed] and sum(episode.rewards) == start.env_seed % 1000
        assert len(episode.sequences) == 1
    assert max(rows) == 256
