"""Continuous batching: when to admit waiting prompts, when to shrink the batch, and when the host looks."""

from collections import deque
from collections.abc import Iterator

from ppo_lightning.generation.batch import Batch, Job
from ppo_lightning.generation.method import Method

LOOK_EVERY = 8
"""Decode steps between two times that the host waits for an accelerator's tokens. A CPU has nothing to wait for."""
LOOK_SOONER = 4
"""The same while rows are ending, or on any device while prompts wait. Admitting fewer at once would be slow."""


def decode(method: Method, jobs: list[Job], max_rows: int) -> Iterator[None]:
    """Finish the jobs, and yield whenever the host has seen new tokens."""
    # Prompts of like length need less padding or attention, and equal ones come together.
    waiting = deque(sorted(jobs, key=lambda job: (len(job.prompt), job.prompt)))
    with method.prepared():
        while waiting:
            yield from _decode_batch(method, waiting, min(max_rows, len(waiting)))


def _decode_batch(method: Method, waiting: deque[Job], slots: int) -> Iterator[None]:
    """Decode until no row is left. If the cache can fill a slot again, that takes every waiting job."""
    with method.running():
        batch = Batch(method, slots, [*waiting])
        batch.admit(waiting)
    rows_have_ended = False
    while batch.running:
        with method.running():
            if waiting and batch.cache.refills:
                batch.advance(LOOK_SOONER)
                batch.admit(waiting)
            else:
                batch.shrink()
                rows = len(batch.running)
                batch.advance(1 if batch.device.type == "cpu" else LOOK_SOONER if rows_have_ended else LOOK_EVERY)
                rows_have_ended = len(batch.running) < rows
        yield
