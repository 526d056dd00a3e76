"""Agents for the tests. Their client is plain HTTP, which starts far faster than OpenAI's."""

import json
import os
import random
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from http.client import HTTPConnection
from urllib.parse import urlsplit


def send(base_url, api_key, body=None, route="/chat/completions", headers=(), timeout=60):
    """Return the status and the JSON of the answer. Without a body, the request is a GET."""
    url = urlsplit(base_url)
    with closing(HTTPConnection(url.netloc, timeout=timeout)) as connection:
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        headers = {"Authorization": f"Bearer {api_key}", **dict(headers)}
        connection.request("GET" if body is None else "POST", url.path + route, data, headers)
        response = connection.getresponse()
        return response.status, json.load(response)


def ask(base_url, api_key, *messages, **fields):
    """Return the assistant's message. A plain text is a user's message."""
    messages = [{"role": "user", "content": turn} if isinstance(turn, str) else turn for turn in messages]
    status, answer = send(base_url, api_key, {"model": "any", "messages": messages, **fields})
    if status != 200:
        raise RuntimeError(answer["error"]["message"])
    return answer["choices"][0]["message"]


def variety(*replies):
    return sum(len(set(reply["content"])) for reply in replies) / 10


def manager(base_url, api_key, prompt, seed):
    """Consults a sub-agent between two turns of its own, and sometimes ends with a summary: two or three sequences."""
    say = partial(ask, base_url, api_key)
    first = say(prompt)
    advice = say({"role": "system", "content": "advise"}, first["content"] + "?")
    replies = [first, advice, say(prompt, first, "it is " + advice["content"])]
    if random.Random(seed).random() < 0.5:
        replies.append(say("in short: " + replies[-1]["content"]))
    return variety(*replies)


def parallel(base_url, api_key, prompt):
    """Holds three conversations of two turns at once, which start in a random order, and then sums them up."""
    say = partial(ask, base_url, api_key)
    topics = random.SystemRandom().sample(["a cat", "a dog", "the film"], 3)
    with ThreadPoolExecutor(3) as pool:
        replies = dict(zip(topics, pool.map(lambda topic: say(topic, say(topic), prompt), topics), strict=True))
    return variety(say(" ".join(replies[topic]["content"] for topic in sorted(topics))))


def silent_on_a(base_url, api_key, prompt, seed):
    return 1.0 if prompt == "a" else manager(base_url, api_key, prompt, seed)


def silent():
    return 1.0


if __name__ == "__main__":
    endpoint = os.environ["OPENAI_BASE_URL"], os.environ["OPENAI_API_KEY"]
    print("Working.")
    print(manager(*endpoint, json.load(sys.stdin)["prompt"], int(os.environ["PPO_LIGHTNING_SEED"])))
