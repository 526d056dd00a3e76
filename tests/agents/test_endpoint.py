"""The endpoint, as OpenAI's own client sees it."""

import json
import socket
import threading
from urllib.parse import urlsplit

import openai
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from openai import AsyncOpenAI, OpenAI

from ppo_lightning.envs.agents.requests import ApiError, read_request
from ppo_lightning.envs.agents.server import MOST_BYTES
from tests.agents.examples import ask, send
from tests.agents.playing import ADD, scripted, shown
from tests.episodes.playing import call, starts

HI = [{"role": "user", "content": "hi"}]


def with_client(folder, turns, script, **settings):
    def agent(base_url, api_key):
        with OpenAI(base_url=base_url, api_key=api_key) as client:
            script(client)

    player = scripted(folder, turns, agent, **settings)
    return player.play(starts())[0], player


def whole(client, **request):
    return client.chat.completions.create(model="gpt-4o", **request)


def streamed(client, **request):
    with client.chat.completions.stream(model="gpt-4o", stream_options={"include_usage": True}, **request) as stream:
        return stream.get_final_completion()


@pytest.mark.parametrize("create", [whole, streamed])
def test_reasoning_calls_and_usage_reach_the_client_and_its_next_call_continues_the_sequence(roomy, create):
    completions = []
    tool = {"type": "function", "function": ADD["function"] | {"strict": True}}

    def script(client):
        completions.append(create(client, messages=HI, tools=[tool]))
        reply = completions[0].choices[0].message
        results = [{"role": "tool", "tool_call_id": each.id, "content": "5"} for each in reply.tool_calls]
        completions.append(create(client, messages=[*HI, reply, *results], tools=[tool]))

    episode, _ = with_client(roomy, [f"<think>hm</think>{call()}{call('other', '{}')}", "It is é"], script)
    first, second = (completion.choices[0] for completion in completions)
    assert (first.finish_reason, first.message.reasoning_content, first.message.content or None) == (
        "tool_calls",
        "hm",
        None,
    )
    calls = [(each.function.name, json.loads(each.function.arguments)) for each in first.message.tool_calls]
    assert calls == [("add", {"a": 2, "b": 3}), ("other", {})] and len({x.id for x in first.message.tool_calls}) == 2
    assert (second.finish_reason, second.message.content, completions[1].model) == ("stop", "It is é", "gpt-4o")
    assert [(x.usage.prompt_tokens, x.usage.total_tokens) for x in completions] == [*episode.spans]
    assert len(episode.sequences) == 1 and episode.interaction.calls == 2


def test_stop_strings_and_token_limits_end_a_reply(roomy):
    def script(client):
        ends = [
            whole(client, messages=HI, **request).choices[0]
            for request in ({"stop": "was"}, {"stop": ["x", "lm w"]}, {"max_tokens": 2}, {"max_completion_tokens": 1})
        ]
        assert [(end.message.content, end.finish_reason) for end in ends] == [
            ("the film ", "stop"),
            ("the fi", "stop"),
            ("the film", "length"),
            ("the", "length"),
        ]

    episode, _ = with_client(roomy, [" the film was good"], script)
    assert episode.turn_lengths == [3, 3, 2, 1] and episode.explanation.limit == "the agent's max_tokens"


def test_async_agent_lists_the_models_and_calls(roomy):
    async def agent(base_url, api_key):
        async with AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
            (model,) = [model async for model in client.models.list()]
            assert (await client.models.retrieve("meta/llama")).max_model_len == model.max_model_len == 1024
            return len((await client.chat.completions.create(model=model.id, messages=HI)).choices[0].message.content)

    assert scripted(roomy, ["yes"], agent).play(starts())[0].rewards[-1] == 3


PICTURE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
BAD_CALL = {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "add", "arguments": "{"}}]}
REFUSED = [
    ({"n": 2}, "n", "several calls"),
    ({"response_format": {"type": "json_object"}}, "response_format", "cannot be enforced"),
    ({"tools": [ADD], "tool_choice": "required"}, "tool_choice", "cannot be forced"),
    ({"tools": [ADD], "tool_choice": ADD}, "tool_choice", "cannot be forced"),
    ({"tools": [{"type": "web_search"}]}, "tools", "of the form"),
    ({"logit_bias": {"5": 100}}, "logit_bias", "favoured"),
    ({"logprobs": True}, "logprobs", "log-probabilities"),
    ({"functions": [ADD["function"]]}, "functions", "under `tools`"),
    ({"guided_regex": "a+"}, "guided_regex", "not supported"),
    ({"reasoning_effort": "high"}, "reasoning_effort", "template takes no"),
    ({"chat_template_kwargs": {"tokenize": True}}, "tokenize", "template takes no"),
    ({"max_tokens": 0}, "max_tokens", "greater than 0"),
    ({"stop": [""]}, "stop.0", "at least 1"),
    ({"messages": []}, "messages", "at least 1"),
    ({"messages": [{"role": "robot", "content": "a"}]}, "messages.0.role", "should be"),
    ({"messages": [{"role": "user"}]}, "messages.0", "needs content"),
    ({"messages": PICTURE}, "messages.0.content", "only text"),
    ({"messages": [*HI, BAD_CALL]}, "messages.1.tool_calls.0.function.arguments", "not valid"),
]


def test_what_cannot_be_honoured_is_refused_with_its_reason_and_is_no_turn(roomy):
    def script(client):
        for fields, param, reason in REFUSED:
            with pytest.raises(openai.BadRequestError, match=reason) as refusal:
                whole(client, messages=HI, extra_body=fields)
            assert (refusal.value.param, refusal.value.type) == (param, "invalid_request_error")
        with pytest.raises(openai.NotFoundError, match="only POST /v1/chat/completions"):
            client.responses.create(model="policy", input="hi")
        harmless = {"n": 1, "logprobs": False, "stop": None, "user": "me", "response_format": {"type": "text"}}
        whole(client, messages=[{"role": "developer", "content": [{"type": "text", "text": "a"}]}, *HI], **harmless)

    assert shown(*with_client(roomy, ["yes"], script)) == ["system a| user hi| assistant ⟦yes|⟧"]


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.sampled_from(["user", "assistant", "tool", "auto", "{}", "\ud800"]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(["role", "content", "text", "tool_calls", "function", "name", "id"]), inner)
    ),
    max_leaves=8,
)


@given(st.dictionaries(st.sampled_from(["messages", "tools", "stop", "tool_choice", "n", "top_p", "x"]), JSON) | JSON)
def test_any_json_is_read_or_refused(fields):
    try:
        request = read_request(json.dumps({"messages": HI} | fields if isinstance(fields, dict) else fields).encode())
    except ApiError as refusal:
        assert refusal.status == 400
    else:
        assert all(isinstance(turn["content"], str) for turn in request.conversation)


def test_the_runs_sampling_settings_override_the_agents_with_one_warning(roomy, caplog):
    def script(client):
        for _ in range(2):
            whole(client, messages=HI, temperature=0, top_p=1)

    with_client(roomy, ["yes"], script)
    assert [record.message[:45] for record in caplog.records if "asks for" in record.message] == [
        "The agent asks for temperature=0, and gets 1."
    ]


def test_tool_choice_none_and_single_calls_are_honoured(roomy):
    def script(client):
        assert whole(client, messages=HI, tools=[ADD], tool_choice="none").choices[0].message.content == 2 * call()
        reply = whole(client, messages=HI, tools=[ADD], parallel_tool_calls=False).choices[0].message
        (only,) = reply.tool_calls
        whole(client, messages=[*HI, reply, {"role": "tool", "tool_call_id": only.id, "content": "5"}], tools=[ADD])

    episode, player = with_client(roomy, [2 * call(), 2 * call(), "a"], script)
    assert shown(episode, player)[-1].count('"a": 2') == 1


def test_template_variables_of_a_request_reach_the_template(roomy):
    template = "{{ mood }} {{ reasoning_effort }}{% for m in messages %} {{ m.content }}<|end|>{% endfor %}"

    def script(client):
        whole(client, messages=HI, reasoning_effort="low", extra_body={"chat_template_kwargs": {"mood": "glad"}})

    assert shown(*with_client(roomy, ["a"], script, template=template)) == ["glad low hi|⟦a|⟧"]


def test_full_context_is_the_standard_error_after_which_an_agent_may_go_on(roomy):
    def script(client):
        for words in (64, 100_000):
            with pytest.raises(openai.BadRequestError, match="maximum context length is 64 tokens") as refusal:
                whole(client, messages=[{"role": "user", "content": " the" * words}])
            assert refusal.value.code == "context_length_exceeded"
        whole(client, messages=HI)

    episode, _ = with_client(roomy, ["yes"], script, max_tokens=64)
    assert (len(episode.spans), episode.finish, episode.interaction.is_truncated) == (1, "eos", False)


def test_server_is_on_loopback_answers_only_live_keys_limits_requests_and_closes(roomy):
    seen = []

    def agent(base_url, api_key):
        port = urlsplit(base_url).port
        listening = [x.laddr.ip for x in psutil.Process().net_connections() if x.laddr.port == port and not x.raddr]
        assert listening == ["127.0.0.1"]
        for key in ("", "sk-wrong", api_key[:-1], *(key for _, key in seen)):
            for route, body in (("/models", None), ("/chat/completions", {"messages": HI}), ("/other", None)):
                status, answer = send(base_url, key, body, route)
                assert (status, answer["error"]["code"]) == (401, "invalid_api_key")
        status, answer = send(base_url, api_key, b" " * (MOST_BYTES + 1))
        assert status == 413 and str(MOST_BYTES) in answer["error"]["message"]
        assert [send(base_url, api_key, body)[0] for body in (b"{", b"\xff", b"[" * 10**5, b"[]")] == [400] * 4
        seen.append((base_url, api_key))
        ask(base_url, api_key, "hi")

    player = scripted(roomy, ["yes"], agent, concurrency=1)
    assert [len(episode.spans) for _ in range(2) for episode in player.play(starts(2))] == [1] * 4
    (base_url,), keys = map(set, zip(*seen, strict=True))
    assert len(keys) == 4
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", urlsplit(base_url).port))


def test_client_reaches_the_endpoint_past_a_proxy(roomy, server, monkeypatch):
    monkeypatch.setenv("http_proxy", server.url.removesuffix("/v1"))
    monkeypatch.setenv("no_proxy", "example.test")
    monkeypatch.setenv("NO_PROXY", "example.test")
    episode, _ = with_client(roomy, ["yes"], lambda client: whole(client, messages=HI))
    assert episode.text == "yes" and server.requests == []


@pytest.mark.parametrize("says_so", [True, False])
def test_retry_of_a_call_that_timed_out_gets_its_reply_and_is_one_turn(roomy, says_so, caplog):
    has_timed_out, replies = threading.Event(), []

    def agent(base_url, api_key):
        with pytest.raises(TimeoutError):
            send(base_url, api_key, {"messages": HI}, timeout=0.1)
        send(base_url, api_key, route="/models")  # By now, the server has seen the client hang up.
        has_timed_out.set()
        for headers in ({"x-stainless-retry-count": "1"} if says_so else {}, {"x-stainless-retry-count": "2"}, {}):
            replies.append(send(base_url, api_key, {"messages": HI}, headers=headers)[1])

    player = scripted(roomy, ["first", "second"], agent)
    submit = player.sampler.engine.submit
    player.sampler.engine.submit = lambda *request: has_timed_out.wait(20) and submit(*request)
    (episode,) = player.play(starts())
    assert [reply["choices"][0]["message"]["content"] for reply in replies] == ["first", "first", "second"]
    assert len(episode.spans) == 2 and "raise the client's timeout" in caplog.text
