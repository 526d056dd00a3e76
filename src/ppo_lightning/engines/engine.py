"""What an engine is: it takes a prompt's token ids, and returns a completion's ids with their log-probabilities."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from ppo_lightning.engines.runner import Pacing, RequestQueue, Runner, suspend
from ppo_lightning.kernels.fast_paths import FastPaths
from ppo_lightning.text.parsing import Finish

T = TypeVar("T")


class Decoding(NamedTuple):
    """How an engine samples each token."""

    temperature: float
    top_k: int | None
    top_p: float | None
    eos_ids: frozenset[int]

    @property
    def truncates(self) -> bool:
        return self.top_k is not None or self.top_p is not None


class Request(NamedTuple):
    prompt: Sequence[int]
    seed: int
    max_new_tokens: int
    stops: Callable[[Sequence[int]], bool] | None = None
    """Is called with the completion's tokens after each new one, and returns whether they end the completion."""
    stop_strings: Sequence[str] = ()
    """Texts at which `stops` is known to end the completion, so that a server samples no needless tokens."""


@dataclass
class Generation:
    """What was sampled for a request. Each list has an entry for each token, including the one that ended it."""

    policy_version: int
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    """The log-probabilities under the distribution that was sampled from, after the temperature, top-k and top-p."""
    entropies: list[float] = field(default_factory=list)
    """An engine that sees only the sampled token gives minus its log-probability, which is an unbiased estimate."""
    sampling_masks: list[Sequence[int]] | None = None
    """With top-k or top-p, the ids that each token was sampled from. There may be thousands, so they are arrays."""
    readouts: list[float] | None = None
    """If the engine was given a function of hidden states, its result for the state that each token came from."""
    finish: Finish | None = None


class Engine(ABC):
    """Samples from a policy. It knows nothing of text, environments, rewards or Lightning."""

    context: int | None = None
    """The most tokens in a prompt and its completion, if the engine has a limit of its own."""
    version = 0
    """How many steps the weights that it samples from have been trained for."""

    async def generate(self, request: Request) -> Generation:
        """Sample a completion. Apart from rounding, it depends only on the policy and the request.

        Await it only in a coroutine that `run` runs. If the prompt extends that coroutine's previous request and its
        completion, only the new tokens go through the model.
        """
        return await suspend(request)

    async def generate_together(self, requests: Sequence[Request]) -> list[Generation]:
        """Like `generate`, for any number of requests that a coroutine makes at once."""
        return await suspend([*requests]) if len(requests) > 1 else [await self.generate(x) for x in requests]

    def run(
        self,
        coroutines: Sequence[Coroutine[Any, Any, T]],
        idle_timer: Callable[[], AbstractContextManager[Any]] = nullcontext,
        pacing: Pacing = Pacing(),  # noqa: B008
    ) -> list[T]:
        """Run the coroutines together, batching their requests, and return their results.

        `idle_timer` is entered whenever the engine is idle because coroutines await something else, such as a tool.
        """
        with self.open_queue(len(coroutines)) as queue:
            return Runner(coroutines, queue, idle_timer, pacing).run()

    def generate_all(self, requests: Sequence[Request]) -> list[Generation]:
        return self.run([self.generate(request) for request in requests])

    @abstractmethod
    def open_queue(self, coroutines: int) -> AbstractContextManager[RequestQueue]:
        """Return the queue for the requests of this many coroutines."""

    @property
    @abstractmethod
    def requests_at_once(self) -> int:
        """How many requests of a long list to run together, so that the engine is kept busy."""

    @property
    def fast_paths(self) -> FastPaths:
        return {}

    def sync_weights(self, version: int) -> None:
        """Sample from the policy's present weights from now on, and label what they generate with `version`."""
        self.version = version

    def stop_retrying(self) -> None:  # noqa: B027
        """Raise at the next failure instead of retrying, since the run must end. A signal handler may call this."""

    def close(self) -> None:  # noqa: B027
        """Release any resources that the engine holds, such as memory on the device or a server's adapter."""
