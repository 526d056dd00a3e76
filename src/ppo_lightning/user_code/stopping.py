"""Abandoning the user's code after a stop signal, so that a call that hangs cannot keep the run alive."""

import time

GRACE_SECONDS = 10.0
"""How long a call may still take after the signal. Schedulers usually kill a job 30 seconds after it."""
GIVEN_UP = f"within {GRACE_SECONDS:g} seconds of the signal, so this step is given up."

_asked_at: float | None = None


class Abandoned(BaseException):
    """Raised in a call when the run stops. It is not a failure, so `reward_errors` neither retries nor scores it."""


def ask_to_stop() -> None:
    global _asked_at
    _asked_at = time.monotonic()


def forget_stop() -> None:
    global _asked_at
    _asked_at = None


def is_stopping() -> bool:
    return _asked_at is not None


def is_overdue(began_at: float) -> bool:
    """Tell whether a call has used up its grace period. `began_at` is from `time.monotonic`."""
    return _asked_at is not None and time.monotonic() > max(began_at, _asked_at) + GRACE_SECONDS
