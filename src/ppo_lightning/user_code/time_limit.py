"""Interrupting a call that takes too long, without moving it off the main thread.

Libraries that rewards often use, such as math-verify, set alarms, which works on the main thread alone.
"""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ppo_lightning.errors import UserError

REPEAT_SECONDS = 0.1
"""Code that catches the interruption and goes on is interrupted again this often."""


class TimedOut(BaseException):
    """Like KeyboardInterrupt, it passes through an `except Exception`."""

    def __init__(self, seconds: float) -> None:
        super().__init__(f"no answer within {seconds:g} seconds")


@contextmanager
def time_limit(seconds: float | None) -> Iterator[None]:
    """Raise `TimedOut` in the block, and after it, once the time is up."""
    if seconds is None:
        yield
        return
    if threading.current_thread() is not threading.main_thread():
        raise UserError("reward_errors.timeout_s works only on Python's main thread. Train there, or remove it.")
    deadline, has_ended = time.monotonic() + seconds, threading.Event()

    def interrupt(*_: Any) -> None:
        if not has_ended.is_set() and time.monotonic() >= deadline:
            raise TimedOut(seconds)

    def watch() -> None:
        while not has_ended.wait(max(deadline - time.monotonic(), REPEAT_SECONDS)):
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGVTALRM)

    # SIGALRM is left to the user's code. The watcher wakes a call that waits. A call that computes, as a regular
    # expression does, may never let the watcher run, and is reached by the timer of processor time.
    earlier, watcher = signal.signal(signal.SIGVTALRM, interrupt), threading.Thread(target=watch, daemon=True)
    watcher.start()
    signal.setitimer(signal.ITIMER_VIRTUAL, REPEAT_SECONDS, REPEAT_SECONDS)
    try:
        yield
    finally:
        has_ended.set()
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        watcher.join()
        signal.signal(signal.SIGVTALRM, earlier)
    if time.monotonic() >= deadline:
        raise TimedOut(seconds)
