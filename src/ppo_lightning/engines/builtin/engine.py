"""The built-in engine: continuous batching over the policy's own weights, with the same code on every device."""

from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import closing
from functools import partial

import torch

from ppo_lightning.engines.builtin.choosing import MethodSelector
from ppo_lightning.engines.builtin.job import Job
from ppo_lightning.engines.builtin.scheduler import Scheduler, decode
from ppo_lightning.engines.builtin.step import DecodeStep, Readout
from ppo_lightning.engines.builtin.workspace import Workspace
from ppo_lightning.engines.engine import Decoding, Engine, Generation, Request
from ppo_lightning.hardware.transfers import upload
from ppo_lightning.kernels.fast_paths import FastPaths
from ppo_lightning.models.policy import Policy

BATCHES_AT_ONCE = 4


class BuiltinEngine(Engine):
    def __init__(
        self,
        policy: Policy,
        decoding: Decoding,
        max_new_tokens: int,
        readout: Readout | None = None,
        trains: bool = False,
    ) -> None:
        """Choose the fast paths that work. `trains` says that the engine will be asked for a rollout at every step."""
        self.policy = policy
        self.budget = policy.backbone.placement.budget
        eos_ids = upload(sorted(decoding.eos_ids), policy.device, torch.long)
        step = DecodeStep(policy.backbone, policy.head, decoding, eos_ids, readout)
        self.selector = MethodSelector(policy, step, max_new_tokens, trains)
        self._workspace = Workspace(self.selector.method)
        self._was_kept = False

    @property
    def fast_paths(self) -> FastPaths:
        return self.selector.fast_paths

    @property
    def requests_at_once(self) -> int:
        """Enough requests that another is always waiting when a row finishes."""
        return BATCHES_AT_ONCE * self.budget.max_rows

    def open_queue(self, coroutines: int) -> closing["_Queue"]:
        return closing(_Queue(self))

    def stream(self, request: Request) -> Iterator[Generation]:
        """Yield one request's generation each time that it has grown."""
        job = Job(request, self.selector.method.step, self.version)
        return (job.generation for _ in decode(self.selector.method, [job], 1))

    def take_workspace(self) -> Workspace:
        """Return the workspace, which the budget cannot free while it is in use."""
        if self._workspace in self.budget.kept:
            self.budget.kept.remove(self._workspace)
        elif self._was_kept:
            self.budget.keeps_graphs = False  # Memory has run out since, for the policy or for another model.
        self._was_kept = False
        self.selector.follow_budget()
        if self._workspace.method is not self.selector.method:
            self._workspace.close()
            self._workspace = Workspace(self.selector.method)
        return self._workspace

    def put_workspace_back(self) -> None:
        """Free the workspace, since an update needs memory, unless the budget has room to keep its CUDA graphs."""
        if self.selector.trains and self.selector.method.graphs and self.budget.keeps_graphs:
            self.budget.kept.append(self._workspace)
            self._was_kept = True
        else:
            self._workspace.close()

    def close(self) -> None:
        self.take_workspace().close()


class _Queue:
    """If memory runs out, unfinished requests start again in a smaller budget. Finished turns are never repeated."""

    batches_requests = True

    def __init__(self, engine: BuiltinEngine) -> None:
        self._engine = engine
        self._keys: set[int] = set()
        self._scheduler = self._new_scheduler()
        self._has_read_weights = False
        self._was_interrupted = False

    def submit(self, key: int, request: Request) -> Future[Generation]:
        job = Job(request, self._scheduler.method.step, self._engine.version, key)
        self._keys.add(key)
        self._scheduler.add(job)
        return job.future

    def release(self, key: int) -> None:
        self._keys.discard(key)
        self._scheduler.release(key)

    def advance(self) -> bool:
        budget = self._engine.budget
        return budget.retrying("sampling", self._advance, partial(budget.shrink_sampling, len(self._keys)))

    def close(self) -> None:
        self._engine.put_workspace_back()

    def _advance(self) -> bool:
        if self._was_interrupted:
            self._restart()
        self._was_interrupted = True
        if not self._has_read_weights:
            self._scheduler.workspace.read_weights()
            self._has_read_weights = True
        has_advanced = self._scheduler.advance()
        self._was_interrupted = False
        return has_advanced

    def _restart(self) -> None:
        """Start the unfinished jobs again, since the device may have sampled tokens that the host has not read."""
        self._scheduler.workspace.close()
        self._has_read_weights = False
        unfinished = self._scheduler.unfinished
        self._scheduler = self._new_scheduler()
        for job in unfinished:
            job.restart()
            self._scheduler.add(job)

    def _new_scheduler(self) -> Scheduler:
        return Scheduler(self._engine.take_workspace(), self._engine.budget.max_rows)
