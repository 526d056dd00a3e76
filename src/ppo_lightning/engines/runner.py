"""Running many coroutines over one engine, on the caller's thread and in a fixed order.

A row's rounding depends on the other rows in its batch, so a resumed run is exact only if the requests reach the engine
in the same order. asyncio promises no such order, and cannot start on a notebook's main thread.
"""

import sys
import types
from collections import deque
from collections.abc import Callable, Coroutine, Generator, Sequence
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager, nullcontext, suppress
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple, Protocol

import torch

GRACE_SECONDS = 0.25
"""How long decoding waits for the next answer of any environment, so that the batches do not depend on timing."""
WAKE_SECONDS = 0.5
"""The longest single wait. A signal that the system gives to another thread is handled only once this one wakes."""


class Pacing(NamedTuple):
    """When coroutines start, and how long decoding waits for them."""

    awaits_starts: bool = True
    """Whether decoding begins only when every coroutine has made its first request."""
    at_once: int = sys.maxsize
    """Without `awaits_starts`, the most coroutines that are in progress."""
    spare_s: float = 0.0
    """How long decoding may wait in all, beyond `GRACE_SECONDS` at a time."""


class RequestQueue(Protocol):
    """The requests that an engine serves for one `Runner`. A key is the index of the coroutine that made a request."""

    batches_requests: bool
    """Whether requests are decoded together in this process."""

    def submit(self, key: int, request: Any) -> Future[Any]:
        """Queue a request, and return the future of its generation."""

    def release(self, key: int) -> None:
        """Free the state kept for a coroutine's next request, such as its cache slot."""

    def advance(self) -> bool:
        """Decode a few tokens. Return False if there is nothing for this thread to do."""


@types.coroutine
def suspend(awaited: Any) -> Generator[Any, Any, Any]:
    """Await a request's generation, the generations of a list of requests, or a future of another thread."""
    future = yield awaited
    return future.result()


class Runner:
    def __init__(
        self,
        coroutines: Sequence[Coroutine[Any, Any, Any]],
        queue: RequestQueue,
        idle_timer: Callable[[], AbstractContextManager[Any]],
        pacing: Pacing,
    ) -> None:
        self.queue = queue
        self.idle_timer = idle_timer
        self.pacing = pacing
        self._count = len(coroutines)
        self._coroutines = list(coroutines)
        """By key. After the given ones, there is one for each request that was made as part of a list."""
        self._unstarted = deque(range(self._count))
        self._results: dict[int, Any] = {}
        self._awaited: dict[int, Future[Any]] = {}
        """By key, what each unfinished coroutine awaits."""
        self._outside: set[int] = set()
        """The keys that await something other than a generation, such as an environment's answer."""
        self._ready: SimpleQueue[int] = SimpleQueue()
        self._spare_s = pacing.spare_s

    def run(self) -> list[Any]:
        """While environments answer in time, all are waited for. Once one is late, the others decode without it."""
        may_give_up = not torch.are_deterministic_algorithms_enabled()
        waits_for_all = self.queue.batches_requests
        try:
            if self.pacing.awaits_starts:
                self._start_in_turn()
            self._resume_all([])
            while self._awaited:
                waits_for_all = waits_for_all and self._wait_for_requests(may_give_up)
                self._resume_all(self._ready_keys(must_wait=not self.queue.advance()))
        finally:
            for coroutine in self._coroutines:
                coroutine.close()
        return [self._results[key] for key in range(self._count)]

    def _start_in_turn(self) -> None:
        """Start one coroutine at a time while that is quick, since a `reset` may seed Python's global generator."""
        is_quick = True
        while self._unstarted:
            self._resume(key := self._unstarted.popleft())
            while is_quick and key in self._outside:
                with self.idle_timer():
                    is_quick = bool(wait([self._awaited[key]], GRACE_SECONDS).done)
                if is_quick:
                    self._resume(key)
        self._wait_for_requests(may_give_up=False)

    def _resume_all(self, keys: list[int]) -> None:
        """Resume these coroutines, and start as many more as may be in progress."""
        for key in keys:
            self._resume(key)
        while self._unstarted and self._unstarted[0] - len(self._results) < self.pacing.at_once:
            self._resume(self._unstarted.popleft())

    def _resume(self, key: int) -> None:
        """Run a coroutine until its next `await`, or to its end."""
        self._outside.discard(key)
        try:
            awaited = self._coroutines[key].send(self._awaited.pop(key, None))
        except StopIteration as end:
            if key < self._count:
                self._results[key] = end.value
            self.queue.release(key)
            return
        if isinstance(awaited, Future):
            self._outside.add(key)
        elif isinstance(awaited, list):
            self.queue.release(key)  # The requests may need its slot.
            awaited = self._branch(awaited)
        else:
            awaited = self.queue.submit(key, awaited)
        self._awaited[key] = awaited
        ready = self._ready
        awaited.add_done_callback(lambda _: ready.put(key))

    def _branch(self, requests: list[Any]) -> Future[list[Any]]:
        """Give each request a coroutine of its own, and return the future of all their generations."""
        generations: dict[int, Any] = {}
        joined = Future[list[Any]]()

        async def generate(number: int) -> None:
            generations[number] = await suspend(requests[number])
            if len(generations) == len(requests):
                joined.set_result([generation for _, generation in sorted(generations.items())])

        for number in range(len(requests)):
            self._coroutines.append(generate(number))
            self._resume(len(self._coroutines) - 1)
        return joined

    def _ready_keys(self, must_wait: bool) -> list[int]:
        """Return, in order, the keys whose coroutines can continue."""
        keys: set[int] = set()
        if must_wait and self._awaited:
            has_requests = len(self._outside) < len(self._awaited)
            is_server_busy = has_requests and not self.queue.batches_requests
            with nullcontext() if is_server_busy else self.idle_timer(), suppress(Empty):
                keys.add(self._ready.get(timeout=WAKE_SECONDS))
            if has_requests and not keys:
                # The coroutines that hold the slots are idle, and may even be waiting for those that need a slot.
                for key in self._outside:
                    self.queue.release(key)
        while not self._ready.empty():
            keys.add(self._ready.get())
        # `_wait_for_requests` may have resumed a key since it was noted.
        return sorted(key for key in keys if key in self._awaited and self._awaited[key].done())

    def _wait_for_requests(self, may_give_up: bool) -> bool:
        """Wait until each started coroutine has made a request or ended. Return False if that takes too long."""
        while keys := sorted(self._outside):
            late = {self._awaited[key] for key in keys}
            while late:
                with self.idle_timer():
                    answered, late = wait(late, GRACE_SECONDS)
                holds_up_others = len(late) < len(self._awaited)
                if may_give_up and holds_up_others and not answered:
                    self._spare_s -= GRACE_SECONDS
                    if self._spare_s < 0:
                        return False
            self._resume_all(keys)
        return True
