"""Playing agents against an engine that says what it is told to, or against a real one."""

from concurrent.futures import Future
from functools import partial

from ppo_lightning.config.envs import AgentSettings
from ppo_lightning.config.groups import SamplingSettings
from ppo_lightning.config.rewards import RewardErrorSettings
from ppo_lightning.engines.sampler import Sampler
from ppo_lightning.envs.agents.agent import Agent
from ppo_lightning.pretrained.source import locate
from ppo_lightning.rollout.player import Player
from tests.agents.examples import ask
from tests.episodes.playing import ScriptedEngine, starts
from tests.helpers import formatter_for

ADD = {"type": "function", "function": {"name": "add", "parameters": {"type": "object", "properties": {}}}}


class Parrot(ScriptedEngine):
    """Says its turns in order, whoever asks, and then repeats the last. It heeds a request's limit and stop strings."""

    def open_queue(self, coroutines):
        self.requests = []
        return super().open_queue(0)

    def submit(self, key, request):
        self.scripts = {key: iter([self.turns[min(len(self.requests), len(self.turns) - 1)]])}
        self.requests.append(request)
        generation = super().submit(key, request).result()
        tokens = generation.tokens
        for end in range(1, len(tokens)):
            is_stopped = request.stops and request.stops(tokens[:end])
            if is_stopped or end == request.max_new_tokens:
                generation.tokens, generation.logprobs, generation.entropies = tokens[:end], [0.0] * end, [0.0] * end
                generation.finish = "stop" if is_stopped else "length"
                break
        future = Future()
        future.set_result(generation)
        return future

    def advance(self):
        return False


def player_of(sampler, function=None, on_error=None, **settings):
    agent = Agent(AgentSettings(**settings), RewardErrorSettings(**on_error or {}), function)
    return Player(sampler, agent, context=1024)


def scripted(folder, turns, function=None, template="auto", **settings):
    formatter = formatter_for(folder, asks=True, chat_template=template)
    eos_ids = formatter.eos_ids(locate(folder).eos_ids())
    return player_of(Sampler(Parrot(formatter, turns), formatter, SamplingSettings(), eos_ids), function, **settings)


def talk(folder, turns, script, **settings):
    """Play one episode of `script`, which is given a function that makes a call. Return it and its player."""

    def agent(base_url, api_key):
        script(partial(ask, base_url, api_key))
        return 1

    player = scripted(folder, turns, agent, **settings)
    return player.play(starts())[0], player


def shown(episode, player):
    """Return each sequence as text, with ⟦ ⟧ around the tokens that are trained."""
    decode, texts = player.sampler.formatter.decode, []
    for ids, spans, *_ in episode.sequences:
        text, place = "", 0
        for start, end in spans:
            text, place = f"{text}{decode(ids[place:start])}⟦{decode(ids[start:end])}⟧", end
        assert place == len(ids)
        texts.append(text.replace("<|start|>", "").replace("<|end|>", "|").replace("\n", " "))
    return texts
