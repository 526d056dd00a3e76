"""Calling tools and environments off the main thread, so that sampling continues while they run.

A thread cannot be interrupted. A call that runs out of time is therefore left behind on its thread, which is a daemon
so that it never keeps the process alive. The user's coroutines run on a separate event loop from the project's, so
that one that blocks its loop cannot also block the time limits.
"""

import asyncio
import inspect
import time
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from functools import cache
from queue import SimpleQueue
from threading import Thread
from typing import Any, TypeVar

from ppo_lightning.errors import UserError
from ppo_lightning.user_code.calling import FAULTS, Failure
from ppo_lightning.user_code.stopping import GIVEN_UP, is_overdue
from ppo_lightning.user_code.time_limit import TimedOut

T = TypeVar("T")

BLOCKS_LOOP = (
    "An async function blocks without await, as requests.get, time.sleep and a plain OpenAI client do, and holds up "
    "every episode. Make it a plain def, which gets a thread of its own."
)


def _start_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    Thread(target=loop.run_forever, daemon=True).start()
    return loop


_project_loop = cache(_start_loop)
_user_loop = cache(_start_loop)


def in_background(work: Coroutine[Any, Any, T]) -> Future[T]:
    """Start one of the project's coroutines. It must reach the user's code only through a `Caller`."""
    return asyncio.run_coroutine_threadsafe(work, _project_loop())


class Caller:
    """Makes all its calls on the same thread, which an object such as a database connection may require."""

    def __init__(self) -> None:
        self._calls = _start_thread()

    async def call(self, function: Callable[[], Any], timeout_s: float | None) -> Any:
        """Return the result of a plain or an async function, or its `Failure`."""
        try:
            async with asyncio.timeout(timeout_s):
                return await _unless_abandoned(self.call_without_limit(function))
        except TimeoutError:
            self.close()
            self._calls = _start_thread()
            return await timed_out(timeout_s or 0)

    async def call_without_limit(self, function: Callable[[], Any]) -> Any:
        """Like `call`, for a caller that watches the time itself. Cancelling this cancels an async function."""
        future = Future[Any]()
        self._calls.put((function, future))
        result = await asyncio.wrap_future(future)
        if not inspect.isawaitable(result):
            return result
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(_guarded(result), _user_loop()))

    def close(self) -> None:
        self._calls.put(None)


async def _unless_abandoned(call: Coroutine[Any, Any, T]) -> T:
    began_at = time.monotonic()
    waiting = asyncio.create_task(call)
    try:
        while not waiting.done():
            if is_overdue(began_at):
                raise UserError(f"A tool or an environment has not answered {GIVEN_UP}")
            await asyncio.wait([waiting], timeout=1)
        return waiting.result()
    finally:
        waiting.cancel()


def ping_user_loop() -> Future[None]:
    """Return a future that is done as soon as the user's event loop is free."""
    return asyncio.run_coroutine_threadsafe(asyncio.sleep(0), _user_loop())


async def timed_out(timeout_s: float) -> Failure:
    """Return a late call's failure. Raise if the user's event loop is blocked, since later calls would fail too."""
    try:
        await asyncio.wait_for(asyncio.wrap_future(ping_user_loop()), max(timeout_s, 1))
    except TimeoutError:
        _user_loop.cache_clear()
        raise UserError(BLOCKS_LOOP) from None
    return Failure.of(TimedOut(timeout_s))


def _start_thread() -> SimpleQueue[Any]:
    """Return the queue from which a new thread takes (function, future) pairs, until it gets None."""

    def serve() -> None:
        for function, future in iter(calls.get, None):
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function())
                except BaseException as error:
                    future.set_result(Failure.of(error))

    calls = SimpleQueue[Any]()
    Thread(target=serve, daemon=True).start()
    return calls


async def _guarded(awaitable: Awaitable[Any]) -> Any:
    try:
        return await awaitable
    except FAULTS as error:
        return Failure.of(error)
