"""The rows that are being decoded: their slots on the device, and what the host has seen of them."""

import math
from array import array
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch.nn.functional import pad

from ppo_lightning.errors import Diverged
from ppo_lightning.generation.acceleration import Outputs
from ppo_lightning.generation.engine import Generation, Request
from ppo_lightning.generation.method import Method
from ppo_lightning.generation.step import DecodeStep, Drawn, Outcome, RowState
from ppo_lightning.transfers import upload

LENGTH_STEP = 32
"""Attention reads a multiple of this many tokens."""


class Job(NamedTuple):
    request: Request
    prompt: tuple[int, ...]
    """With any soft prompt before it."""
    generation: Generation

    @classmethod
    def of(cls, request: Request, step: DecodeStep, version: int) -> "Job":
        generation = Generation(
            version, kept=[] if step.decoding.truncates else None, readouts=[] if step.readout else None
        )
        return cls(request, tuple(step.backbone.prefixed(request.prompt)), generation)

    @property
    def tokens_left(self) -> int:
        return self.request.max_new_tokens - len(self.generation.tokens)

    def extend(self, drawn: Drawn, kept: Sequence[int]) -> None:
        """Add a token, and end the generation if the device or a stop string says so."""
        generation, stops = self.generation, self.request.stops
        if not math.isfinite(drawn.entropy):
            raise Diverged(
                "The model's outputs are not finite. Use bf16 or fp32 in place of fp16, or lower optim.lr and start "
                "again, or go on from an earlier checkpoint with resume=FILE allow_changes=true."
            )
        generation.tokens.append(int(drawn.token))
        generation.logprobs.append(drawn.logprob)
        generation.entropies.append(drawn.entropy)
        if generation.readouts is not None:
            generation.readouts.append(drawn.readout)
        if generation.kept is not None:
            generation.kept.append(kept)
        if drawn.outcome == Outcome.EOS:
            generation.finish = "eos"
        elif stops and stops(generation.tokens):
            generation.finish = "stop"
        elif drawn.outcome == Outcome.LENGTH:
            generation.finish = "length"


class Batch:
    def __init__(self, method: Method, slots: int, jobs: list[Job]) -> None:
        """Make room for any `slots` of the `jobs` at once."""
        self.method, self.device = method, method.step.backbone.device
        self.jobs: list[Job | None] = [None] * max(slots, method.fewest_rows)
        """By slot. A row that the host has ended may run on in its slot, and what it draws there is discarded."""
        self._longest = _round_up(max(len(job.prompt) + job.request.max_new_tokens for job in jobs), LENGTH_STEP)
        # With a place to spare, attention never reads the whole cache, which the compiler would treat as a new case.
        self.cache = method.cache(method.step.backbone, len(self.jobs), self._longest + 1)
        self._states = torch.zeros(len(self.jobs), len(RowState._fields), dtype=torch.long, device=self.device)
        most_tokens = max(2, *(job.request.max_new_tokens for job in jobs))
        self._noise = torch.ones(len(self.jobs), most_tokens, 2, device=self.device)
        self._steps: dict[tuple[int, int], Callable[[], Outputs]] = {}
        """By rows and length."""

    @property
    def running(self) -> list[Job]:
        return [job for job in self.jobs if job]

    def admit(self, waiting: deque[Job]) -> None:
        """Move jobs from `waiting` into the free slots."""
        if not (slots := [slot for slot, job in enumerate(self.jobs) if not job][: len(waiting)]):
            return
        jobs = [waiting.popleft() for _ in slots]
        # A prompt's last token is left to the decode step, which so draws every token, the first one too.
        self.cache.prefill(slots, [job.prompt[:-1] for job in jobs])
        states = [RowState(job.prompt[-1], len(job.prompt) - 1, 0, job.request.max_new_tokens) for job in jobs]
        noise = torch.stack([_noise(job.request, self._noise.shape[1]) for job in jobs])
        places = upload(slots, self.device)
        self._states[places], self._noise[places] = upload(states, self.device), upload(noise, self.device)
        for slot, job in zip(slots, jobs, strict=True):
            self.jobs[slot] = job

    def shrink(self) -> None:
        """Move the running rows into fewer slots, if they fit the next smaller of a few fixed sizes."""
        sizes_a_doubling = 2 if self.method.graphs else 4  # Each size costs a capture.
        rows = max(fixed_size(len(self.running), sizes_a_doubling), self.method.fewest_rows)
        if rows >= len(self.jobs):
            return
        beyond = [slot for slot in range(rows, len(self.jobs)) if self.jobs[slot]]
        slots = [beyond.pop() if beyond and not self.jobs[slot] else slot for slot in range(rows)]
        self.cache.keep(slots)
        places = upload(slots, self.device)
        self._states[:rows], self._noise[:rows] = self._states[places], self._noise[places]
        self.jobs = [self.jobs[slot] for slot in slots]

    def advance(self, steps: int) -> None:
        """Take up to `steps` decode steps without waiting for the device, and then read what they have drawn."""
        steps = min(steps, max(job.tokens_left for job in self.running))
        reach = max(len(job.prompt) + len(job.generation.tokens) for job in self.running) + steps - 1
        length = LENGTH_STEP * fixed_size(math.ceil(reach / LENGTH_STEP), sizes_a_doubling=4)
        step = self._step_for(len(self.jobs), min(length, self._longest))
        tables, candidates = zip(*(step() for _ in range(steps)), strict=True)
        drawn = [[Drawn(*token) for token in row] for row in torch.stack(tables, 1).tolist()]
        most_kept = int(max(token.kept for row in drawn for token in row))
        kept = torch.stack([x[:, :most_kept] for x in candidates], 1).cpu().numpy() if most_kept else None
        for slot, job in enumerate(self.jobs):
            for number, token in enumerate(drawn[slot] if job else ()):
                assert job is not None
                job.extend(token, () if kept is None else array("i", kept[slot, number, : int(token.kept)].tobytes()))
                if job.generation.finish:
                    self.jobs[slot] = None
                    break

    def plain_step(self, rows: int, length: int) -> Callable[[], Outputs]:
        tensors = self._states[:rows].detach(), self._noise[:rows].detach()
        return self.method.bind(self.method.step, *tensors, self.cache.view(rows, length))

    def _step_for(self, rows: int, length: int) -> Callable[[], Outputs]:
        if (rows, length) not in self._steps:
            step = self.plain_step(rows, length)
            self._steps[rows, length] = self.method.graphs.replayed(step) if self.method.graphs else step
        return self._steps[rows, length]


def fixed_size(size: int, sizes_a_doubling: int) -> int:
    """Round up to one of a few sizes. With two a doubling, they are 1, 2, 3, 4, 6, 8, 12, 16, 24 and so on."""
    return _round_up(size, max(2 ** size.bit_length() // 2 // sizes_a_doubling, 1))


def _round_up(size: int, multiple: int) -> int:
    return math.ceil(size / multiple) * multiple


def _noise(request: Request, tokens: int) -> torch.Tensor:
    """Return two numbers in (0, 1] for each token, [tokens, 2]. They follow from the seed alone, on any device."""
    noise = 1 - torch.rand(request.max_new_tokens, 2, generator=torch.Generator().manual_seed(request.seed))
    return pad(noise, (0, 0, 0, tokens - len(noise)), value=1.0)
