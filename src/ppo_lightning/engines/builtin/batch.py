"""The rows that are being decoded: their slots on the device, and what the host has seen of them."""

import math
from array import array
from collections import deque
from itertools import islice

import torch
from torch.nn.functional import pad

from ppo_lightning.engines.builtin.cache import FlashCache, PreallocatedCache
from ppo_lightning.engines.builtin.job import Job
from ppo_lightning.engines.builtin.step import RowState, SampledToken
from ppo_lightning.engines.builtin.workspace import Workspace
from ppo_lightning.engines.engine import Request
from ppo_lightning.hardware.budget import LENGTH_STEP, fixed_length, fixed_size
from ppo_lightning.hardware.transfers import upload


class Batch:
    def __init__(self, workspace: Workspace, slots: int, jobs: list[Job]) -> None:
        """Make room for any `slots` of the `jobs` at once."""
        self.method = method = workspace.method
        self.device = method.step.backbone.device
        self.jobs: list[Job | None] = [None] * max(slots, method.fewest_rows)
        """The job in each slot. A row that the host has ended may keep decoding, and those tokens are discarded."""
        self.slot_of: dict[int, int] = {}
        """By key, the slot of each job in `jobs`."""
        self._finished: dict[int, Job] = {}
        """By slot, the jobs that have ended since `pause_finished`."""
        longest = max(len(job.prompt) + job.request.max_new_tokens for job in jobs)
        self._longest = self._rounded(max(longest, method.least_length))
        most_tokens = self._rounded(max(job.request.max_new_tokens for job in jobs))
        self._slots = workspace.empty_slots(len(self.jobs), self._longest, most_tokens)
        self.cache = self._slots.cache

    @property
    def running(self) -> list[Job]:
        return [job for job in self.jobs if job and job.is_running]

    def release(self, key: int) -> None:
        if key in self.slot_of:
            self.jobs[self.slot_of.pop(key)] = None

    def admit(self, waiting: deque[Job]) -> None:
        """Move jobs from `waiting` into the free slots."""
        slots = [slot for slot, job in enumerate(self.jobs) if not job][: len(waiting)]
        if not slots:
            return
        jobs = [*islice(waiting, len(slots))]
        self._make_room(jobs)
        # A prompt's last token is left to the decode step, which therefore samples the first token too.
        self.cache.prefill(slots, [job.prompt[:-1] for job in jobs])
        self._start(slots, jobs)
        for _ in jobs:
            waiting.popleft()  # Only now, so that no job is lost if memory runs out.

    def extend(self, jobs: list[Job]) -> None:
        """Start each job in the slot that holds its key's earlier turns. Only tokens that no slot has are fed."""
        by_slot = {self.slot_of[job.key]: job for job in sorted(jobs, key=lambda job: self.slot_of[job.key])}
        if by_slot:
            assert isinstance(self.cache, PreallocatedCache)
            self._make_room(jobs)
            self.cache.extend([*by_slot], [job.prompt[:-1] for job in by_slot.values()])
            self._start([*by_slot], [*by_slot.values()])

    def pause_finished(self) -> None:
        """Keep the cached tokens of the finished rows that have not been released.

        A finished row keeps writing keys, which are wrong once attention's length shrinks, so move it past its end.
        """
        held = {slot: job for slot, job in self._finished.items() if self.jobs[slot] is job}
        self._finished = {}
        if held:
            assert isinstance(self.cache, PreallocatedCache)
            fed = {slot: (*job.prompt, *job.generation.tokens[:-1]) for slot, job in held.items()}
            self.cache.note_held(fed)
            states = [RowState(row[-1], len(row), drawn=0, limit=0) for row in fed.values()]
            self._slots.states[upload([*fed], self.device)] = upload(states, self.device)

    def grow(self, more_jobs: int, max_rows: int) -> None:
        """Add slots for jobs that have arrived since the batch was made or has shrunk."""
        needed = min(len(self.slot_of) + more_jobs, max_rows)
        if needed > len(self.jobs):
            rows = min(fixed_size(needed, sizes_per_doubling=1), max_rows)
            self._slots.add_slots_up_to(rows)
            self.jobs += [None] * (rows - len(self.jobs))

    def shrink(self) -> None:
        """Move the jobs into fewer slots, if they fit the next smaller of a few fixed sizes."""
        sizes_per_doubling = 2 if self.method.graphs else 4  # Each size costs a capture.
        rows = max(fixed_size(sum(map(bool, self.jobs)), sizes_per_doubling), self.method.fewest_rows)
        if rows >= len(self.jobs):
            return
        beyond = [slot for slot in range(rows, len(self.jobs)) if self.jobs[slot]]
        slots = [beyond.pop() if beyond and not self.jobs[slot] else slot for slot in range(rows)]
        self.cache.keep(slots)
        places = upload(slots, self.device)
        self._slots.states[:rows] = self._slots.states[places]
        self._slots.uniforms[:rows] = self._slots.uniforms[places]
        self.jobs = [self.jobs[slot] for slot in slots]
        self.slot_of = {job.key: slot for slot, job in enumerate(self.jobs) if job}

    def advance(self, steps: int) -> None:
        """Take up to `steps` decode steps without waiting for the device, and then read what they have sampled."""
        steps = min(steps, max(job.tokens_left for job in self.running))
        reach = max(len(job.prompt) + len(job.generation.tokens) for job in self.running) + steps - 1
        length = min(fixed_length(reach), self._longest)
        if self.method.cache is FlashCache:  # It reads only each row's own tokens, so one loose bound serves all.
            length = fixed_length(self._longest, sizes_per_doubling=1)
        step = self._slots.step_for(len(self.jobs), length)
        tables, candidates = zip(*(step() for _ in range(steps)), strict=True)
        sampled = [[SampledToken(*token) for token in row] for row in torch.stack(tables, 1).tolist()]
        largest_mask = int(max(token.mask_size for row in sampled for token in row))
        masks = torch.stack([ids[:, :largest_mask] for ids in candidates], 1).cpu().numpy() if largest_mask else None
        running = {slot: job for slot, job in enumerate(self.jobs) if job and job.is_running}
        for slot, job in running.items():
            for number, token in enumerate(sampled[slot]):
                mask = () if masks is None else array("i", masks[slot, number, : int(token.mask_size)].tobytes())
                job.extend(token, mask)
                if not job.is_running:
                    self._finish(slot, job)
                    break

    def _start(self, slots: list[int], jobs: list[Job]) -> None:
        states = [RowState(job.prompt[-1], len(job.prompt) - 1, 0, job.request.max_new_tokens) for job in jobs]
        uniforms = torch.stack([_uniforms(job.request, self._slots.uniforms.shape[1]) for job in jobs])
        places = upload(slots, self.device)
        self._slots.states[places] = upload(states, self.device)
        self._slots.uniforms[places] = upload(uniforms, self.device)
        for slot, job in zip(slots, jobs, strict=True):
            self.jobs[slot] = job
            self.slot_of[job.key] = slot

    def _finish(self, slot: int, job: Job) -> None:
        if self.cache.refills:
            self._finished[slot] = job
        else:
            self.release(job.key)

    def _make_room(self, jobs: list[Job]) -> None:
        """Grow the cache and the random numbers, since an episode's length is not known at its start."""
        needed = max(len(job.prompt) + job.request.max_new_tokens for job in jobs)
        if needed > self._longest:
            self._longest = self._rounded(needed + needed // 2)
        self._slots.make_room(self._longest, max(job.request.max_new_tokens for job in jobs))

    def _rounded(self, length: int) -> int:
        """Under CUDA graphs, a length that differed between rollouts would cost another capture."""
        return fixed_length(length) if self.method.graphs else LENGTH_STEP * math.ceil(length / LENGTH_STEP)


def _uniforms(request: Request, tokens: int) -> torch.Tensor:
    """Return two random numbers in (0, 1] for each token, [tokens, 2]. They depend only on the seed."""
    uniforms = 1 - torch.rand(request.max_new_tokens, 2, generator=torch.Generator().manual_seed(request.seed))
    return pad(uniforms, (0, 0, 0, tokens - len(uniforms)), value=1.0)
