"""The engine that samples on vLLM servers, and sends them the policy's weights."""

import math
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from functools import partial
from pathlib import Path
from typing import Any
from uuid import uuid4

from peft import PeftModel

from ppo_lightning.config.engines import VllmSettings
from ppo_lightning.errors import UserError
from ppo_lightning.fast_paths import FastPaths
from ppo_lightning.files import remove
from ppo_lightning.generation.engine import Decoding, FollowUp, Generation, Request
from ppo_lightning.generation.vllm.checking import Checker
from ppo_lightning.generation.vllm.server import AS_STARTED, Server, Weights
from ppo_lightning.generation.vllm.weights import gather_weights, write_weights
from ppo_lightning.models.policy import Policy
from ppo_lightning.seeding import derive_seed

NO_PENALTIES = {"min_p": 0.0, "repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}
"""A server takes what a request leaves out from the checkpoint's generation_config.json, unless it is told not to."""


class VllmEngine:
    """Every rank asks for its own completions. The first rank writes the weights, sends them and checks the result."""

    has_exact_logprobs = False

    def __init__(self, policy: Policy, settings: VllmSettings, decoding: Decoding, stops: Sequence[str]) -> None:
        if policy.backbone.prefix is not None or policy.has_adapter_embeddings:
            what = "a soft prompt" if policy.backbone.prefix else "an adapter with embeddings of its own"
            raise UserError(f"A vLLM server cannot be given {what}. Set engine=builtin.")
        self.policy, self.settings, self.decoding, self.stops = policy, settings, decoding, stops
        self.ranks, self.waited_s, self.version = policy.backbone.placement.ranks, 0.0, -1
        self.fast_paths: FastPaths = {}
        self.requests_at_once = 4 * settings.concurrency
        self.servers = self.ranks.together(lambda: [Server(url, settings) for url in settings.url])
        self._checkers = [Checker(policy, x.url, decoding.temperature or 1.0, x.context) for x in self.servers]
        self._name = f"ppo-lightning-{self.ranks.gather(uuid4().hex[:12])[0]}"
        self._weights: Weights | None = None

    def sync_weights(self, version: int) -> None:
        if version == self.version:
            return
        # A server that has restarted may have other settings, and is checked as a new one is.
        for checker, *lost in zip(
            self._checkers, *self.ranks.gather([x.has_lost_weights for x in self.servers]), strict=True
        ):
            if any(lost):
                checker.start_again()
        earlier, self._weights = self._weights, self._publish(version)
        for server in self.servers:
            server.expect(self._weights)
        self.ranks.on_first(partial(self._send, earlier))
        self.version = version

    def generate(self, requests: Sequence[Request]) -> list[Generation]:
        """Requests run on threads, and whatever follows from a generation on the caller's."""
        pool, done = ThreadPoolExecutor(self.settings.concurrency), dict[int, Generation]()
        sampling: dict[Future[Generation], tuple[int, Request]] = {}
        paused: dict[int, FollowUp] = {}
        # Neighbours share a prompt, and an episode's turns their beginning, so each keeps to one server's prefix cache.
        count = len(self.servers)
        servers = [
            self.servers[(self.ranks.index + row * count // len(requests)) % count] for row in range(len(requests))
        ]

        def begin(row: int, request: Request) -> None:
            sampling[pool.submit(self._sample, servers[row], self.decoding, self.stops, request)] = row, request

        try:
            for row, request in enumerate(requests):
                begin(row, request)
            while sampling or paused:
                self._wait_for_one([*sampling], [follow_up.ready for follow_up in paused.values()])
                for future in [future for future in sampling if future.done()]:
                    row, request = sampling.pop(future)
                    done[row] = future.result()
                    if request.then:
                        paused[row] = request.then(done[row])
                for row in [row for row, follow_up in paused.items() if follow_up.ready.done()]:
                    if next_request := paused.pop(row).request():
                        begin(row, next_request)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        return [done[row] for row in range(len(requests))]

    def stop_retrying(self) -> None:
        for server in self.servers:
            server.retries = 0

    def close(self) -> None:
        for server in self.servers:
            server.is_closed.set()
        if self._weights and self.ranks.index == 0:
            self._discard(self._weights)
        self._weights, self.version = None, -1

    def _wait_for_one(self, sampling: list[Future[Any]], follow_ups: list[Future[Any]]) -> None:
        start = time.perf_counter()
        wait([*sampling, *follow_ups], return_when=FIRST_COMPLETED)
        self.waited_s += 0 if sampling else time.perf_counter() - start

    def _sample(self, server: Server, decoding: Decoding, stops: Sequence[str], request: Request) -> Generation:
        """The request's own test ends a completion. The server's `stops` only spare it the tokens after that."""
        generation = Generation(self.version)
        while generation.finish is None:
            drawn = len(generation.tokens)
            reply = server.complete(
                {
                    "prompt": [*request.prompt, *generation.tokens],
                    "max_tokens": request.max_new_tokens - drawn,
                    "seed": derive_seed(request.seed, drawn) if drawn else request.seed,
                    "temperature": decoding.temperature,
                    "top_k": decoding.top_k or 0,
                    "top_p": decoding.top_p or 1.0,
                    **NO_PENALTIES,
                    "ignore_eos": True,
                    "stop_token_ids": sorted(decoding.eos_ids),
                    "stop": [*stops],
                    "skip_special_tokens": False,
                    "logprobs": 0,
                    "return_token_ids": True,
                }
            )
            _extend(generation, _tokens_of(reply, server.url), request, decoding.eos_ids)
        return generation

    def _publish(self, version: int) -> Weights:
        """Write the weights where the servers can read them, unless they have them from their start."""
        is_adapter = isinstance(self.policy.model, PeftModel)
        if not is_adapter and version == 0 and self.ranks.on_first(self._servers_have_the_start):
            return Weights(AS_STARTED, None)
        label = f"{self._name}-{version}"
        folder = Path(self.settings.weights_dir or tempfile.gettempdir(), label).expanduser().resolve()
        gathered = gather_weights(self.policy)
        self.ranks.on_first(partial(write_weights, self.policy, gathered, folder))
        return Weights(label, folder, is_adapter)

    def _servers_have_the_start(self) -> bool:
        source = self.policy.source
        is_plain = source.model is None and source.adapter is None
        return is_plain and all(server.model == source.base and server.is_as_started() for server in self.servers)

    def _send(self, earlier: Weights | None) -> None:
        with ThreadPoolExecutor(len(self.servers)) as pool:
            list(pool.map(Server.provide, self.servers))
        if earlier:
            self._discard(earlier)
        plain = Decoding(self.decoding.temperature or 1.0, None, None, frozenset())
        for server, checker in zip(self.servers, self._checkers, strict=True):
            if not checker.is_done:
                checker.check(partial(self._sample, server, plain, ()))

    def _discard(self, weights: Weights) -> None:
        for server in self.servers:
            server.forget(weights)
        if weights.folder:
            remove(weights.folder)


def _tokens_of(reply: dict[str, Any], url: str) -> list[tuple[int, float]]:
    tokens, logprobs = reply.get("token_ids"), (reply.get("logprobs") or {}).get("token_logprobs")
    if not tokens or not logprobs or len(tokens) != len(logprobs):
        raise UserError(f"{url} gave no token ids with their log-probabilities. Use vLLM 0.28 or later.")
    if not all(isinstance(logprob, int | float) and math.isfinite(logprob) for logprob in logprobs):
        raise UserError(f"The outputs of {url} are not finite. Serve bf16 in place of fp16, or lower optim.lr.")
    return [*zip(tokens, logprobs, strict=True)]


def _extend(generation: Generation, drawn: list[tuple[int, float]], request: Request, eos_ids: frozenset[int]) -> None:
    """Add tokens up to the one that ends the generation, by the built-in engine's rules."""
    for token, logprob in drawn:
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
