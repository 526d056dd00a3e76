"""Continuous batching: when waiting prompts join the batch, when it shrinks, and when the host reads its tokens."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import closing

from ppo_lightning.engines.builtin.batch import Batch
from ppo_lightning.engines.builtin.job import Job
from ppo_lightning.engines.builtin.method import DecodeMethod
from ppo_lightning.engines.builtin.workspace import Workspace

LOOK_EVERY = 8
"""How many decode steps run before the host waits to read their tokens. On a CPU it reads after every step."""
LOOK_SOONER = 4
"""The shorter interval while rows are ending or, on any device, while prompts wait. A still shorter one is slow."""


class Scheduler:
    """Assigns jobs to slots. A finished job keeps its slot until its key is released, for its episode's next turn."""

    def __init__(self, workspace: Workspace, max_rows: int) -> None:
        self.workspace = workspace
        self.method = workspace.method
        self.max_rows = max_rows
        self._batch: Batch | None = None
        self._waiting: deque[Job] = deque()
        self._next_turns: list[Job] = []
        """The jobs whose key has a slot already."""
        self._has_turns = False
        self._rows_have_ended = False

    @property
    def unfinished(self) -> list[Job]:
        return [*(self._batch.running if self._batch else ()), *self._next_turns, *self._waiting]

    def add(self, job: Job) -> None:
        if self._batch and job.key in self._batch.slot_of:
            self._next_turns.append(job)
            self._has_turns = True
        else:
            self._waiting.append(job)

    def release(self, key: int) -> None:
        if self._batch:
            self._batch.release(key)

    def advance(self) -> bool:
        """Admit the jobs that have room, and take a few decode steps. Return False if no job can run."""
        with self.method.running():
            batch = self._filled_batch()
            if batch is None or not batch.running:
                return False
            will_admit = bool(self._waiting) and batch.cache.refills
            if not will_admit:
                batch.shrink()
            rows = len(batch.running)
            for steps in self._steps_between_looks(batch.device.type == "cpu", will_admit):
                if batch.running:
                    batch.pause_finished()
                    batch.advance(steps)
            self._rows_have_ended = not will_admit and len(batch.running) < rows
        return True

    def _filled_batch(self) -> Batch | None:
        batch = self._batch
        if batch and batch.cache.refills:
            batch.pause_finished()
            batch.extend(self._next_turns)
            self._next_turns = []
            batch.grow(len(self._waiting), self.max_rows)
            batch.admit(self._waiting)
        elif self._waiting and not (batch and batch.running):
            # Sorting groups prompts of similar length, which need less padding, and puts equal prompts together.
            self._waiting = deque(sorted(self._waiting, key=lambda job: (len(job.prompt), job.prompt)))
            batch = self._batch = None  # Frees the earlier cache first.
            batch = self._batch = Batch(self.workspace, min(self.max_rows, len(self._waiting)), [*self._waiting])
            batch.admit(self._waiting)
            self._rows_have_ended = False
        return batch

    def _steps_between_looks(self, is_cpu: bool, will_admit: bool) -> list[int]:
        if self._has_turns:
            # Turns that end within these steps have their observations prefilled together. A CPU can stop early.
            return [1] * LOOK_SOONER if is_cpu else [LOOK_SOONER]
        if will_admit or (self._rows_have_ended and not is_cpu):
            return [LOOK_SOONER]
        return [1] if is_cpu else [LOOK_EVERY]


def decode(method: DecodeMethod, jobs: Sequence[Job], max_rows: int) -> Iterator[None]:
    """Decode single-turn jobs to their end, and yield whenever the host has read new tokens."""
    workspace = Workspace(method)
    scheduler = Scheduler(workspace, max_rows)
    for key, job in enumerate(jobs):
        job.key = key
        scheduler.add(job)
    with closing(workspace):
        workspace.read_weights()
        while scheduler.advance():
            for job in jobs:
                if not job.is_running:
                    scheduler.release(job.key)
            yield
