"""The engine that samples on vLLM servers, from whatever weights they are expected to hold."""

import math
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from typing import Any

from ppo_lightning.config.engines import VllmSettings
from ppo_lightning.engines.engine import Decoding, Engine, Generation, Request
from ppo_lightning.engines.vllm.server import Server
from ppo_lightning.errors import UserError
from ppo_lightning.hardware.ranks import Ranks
from ppo_lightning.pretrained.source import Source
from ppo_lightning.seeding import derive_seed

NO_PENALTIES = {"min_p": 0.0, "repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}
"""Without these, a server would take the values from the model's generation_config.json."""
# The limits of a server.
MOST_STOPS = 4
HIGHEST_TEMPERATURE = 2


class ServedEngine(Engine):
    """Every rank asks for its own completions, which come from the weights that the servers were started on."""

    def __init__(self, ranks: Ranks, settings: VllmSettings, decoding: Decoding) -> None:
        if decoding.temperature > HIGHEST_TEMPERATURE:
            raise UserError(
                f"vLLM takes a sampling.temperature of at most {HIGHEST_TEMPERATURE}. Lower it, or set engine=builtin."
            )
        self.ranks = ranks
        self.settings = settings
        self.decoding = decoding
        self.version = -1
        self.servers = ranks.together(lambda: [Server(url, settings) for url in settings.url])
        self.context = min((server.context for server in self.servers if server.context), default=None)

    @property
    def requests_at_once(self) -> int:
        return 4 * self.settings.concurrency

    def started_on(self, source: Source) -> bool:
        """Tell whether every server still holds exactly that model."""
        is_plain = source.model is None and source.adapter is None
        return is_plain and all(server.model == source.base and server.is_as_started() for server in self.servers)

    def open_queue(self, coroutines: int) -> closing["_Queue"]:
        return closing(_Queue(self, coroutines))

    def stop_retrying(self) -> None:
        for server in self.servers:
            server.service.retries = 0

    def close(self) -> None:
        for server in self.servers:
            server.is_closed.set()

    def sample_on(self, server: Server, decoding: Decoding, request: Request) -> Generation:
        """Sample on one server. `request.stops` ends the completion, even where the server would end it sooner."""
        generation = Generation(self.version)
        while generation.finish is None:
            sampled = len(generation.tokens)
            reply = server.complete(
                {
                    "prompt": [*request.prompt, *generation.tokens],
                    "max_tokens": request.max_new_tokens - sampled,
                    "seed": derive_seed(request.seed, sampled) if sampled else request.seed,
                    "temperature": decoding.temperature,
                    "top_k": decoding.top_k or 0,
                    "top_p": decoding.top_p or 1.0,
                    **NO_PENALTIES,
                    "ignore_eos": True,
                    "stop_token_ids": sorted(decoding.eos_ids),
                    "stop": [*request.stop_strings[:MOST_STOPS]],
                    "skip_special_tokens": False,
                    "logprobs": 0,
                    "return_token_ids": True,
                }
            )
            _extend(generation, _tokens_of(reply, server.url), request, decoding.eos_ids)
        return generation


class _Queue:
    """Posts each request from a pool of threads."""

    batches_requests = False

    def __init__(self, engine: ServedEngine, coroutines: int) -> None:
        self._engine = engine
        self._coroutines = coroutines
        self._pool = ThreadPoolExecutor(engine.settings.concurrency)

    def submit(self, key: int, request: Request) -> Future[Generation]:
        # A group shares a prompt, and an episode's turns share a prefix, so keep each on one server's prefix cache.
        engine = self._engine
        count = len(engine.servers)
        server = engine.servers[(engine.ranks.index + key * count // self._coroutines) % count]
        return self._pool.submit(engine.sample_on, server, engine.decoding, request)

    def release(self, key: int) -> None:
        """Do nothing, since a server manages its own cache."""

    def advance(self) -> bool:
        return False

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)


def _tokens_of(reply: dict[str, Any], url: str) -> list[tuple[int, float]]:
    tokens = reply.get("token_ids")
    logprobs = (reply.get("logprobs") or {}).get("token_logprobs")
    if not tokens or not logprobs or len(tokens) != len(logprobs):
        raise UserError(f"{url} gave no token ids with their log-probabilities. Use vLLM 0.28 or later.")
    if not all(isinstance(logprob, int | float) and math.isfinite(logprob) for logprob in logprobs):
        raise UserError(f"The outputs of {url} are not finite. Serve bf16 in place of fp16, or lower optim.lr.")
    return [*zip(tokens, logprobs, strict=True)]


def _extend(
    generation: Generation, sampled: list[tuple[int, float]], request: Request, eos_ids: frozenset[int]
) -> None:
    """Add tokens up to the one that ends the generation, by the built-in engine's rules."""
    for token, logprob in sampled:
        generation.tokens.append(token)
        generation.logprobs.append(logprob)
        generation.entropies.append(-logprob)
        if token in eos_ids:
            generation.finish = "eos"
        elif request.stops and request.stops(generation.tokens):
            generation.finish = "stop"
        elif len(generation.tokens) == request.max_new_tokens:
            generation.finish = "length"
        if generation.finish:
            return
