"""The one event loop of all async user code, so that a semaphore or a client can be kept from call to call."""

import asyncio
from collections.abc import Awaitable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import TypeVar

T = TypeVar("T")


def wait_for(awaitable: Awaitable[T]) -> T:
    """Return the result. The loop runs on this thread, unless another one already does, as in a notebook."""
    loop = _loop()
    task = asyncio.ensure_future(awaitable, loop=loop)
    try:
        if _is_inside_a_loop():
            return _spare_thread().submit(loop.run_until_complete, task).result()
        return loop.run_until_complete(task)
    finally:
        loop.call_soon_threadsafe(task.cancel)  # It is still there after an interruption.


def _is_inside_a_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


@cache
def _loop() -> asyncio.AbstractEventLoop:
    return asyncio.new_event_loop()


@cache
def _spare_thread() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1)
