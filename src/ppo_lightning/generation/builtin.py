"""The built-in engine: continuous batching over the policy's own weights, with the same code on every device."""

import logging
import math
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial

import torch

from ppo_lightning.blocks import blocks
from ppo_lightning.fast_paths import TURNED_OFF, FastPaths, Status, checked
from ppo_lightning.generation.acceleration import compiled_step, never_waits
from ppo_lightning.generation.batch import LENGTH_STEP, Batch, Job, Method
from ppo_lightning.generation.cache import PreallocatedCache
from ppo_lightning.generation.engine import Decoding, Generation, Request
from ppo_lightning.generation.step import DecodeStep, Readout
from ppo_lightning.generation.weights import DecodingWeights
from ppo_lightning.models.policy import Policy
from ppo_lightning.sequences import Tokens
from ppo_lightning.transfers import upload

log = logging.getLogger(__name__)

LOOK_EVERY = 8
"""Decode steps between two times that the host waits for an accelerator's tokens. A CPU has nothing to wait for."""
LOOK_SOONER = 4
"""The same while rows are ending, or on any device while prompts wait. Admitting fewer at once would be slow."""
COPY_SHARE = 0.2
"""The share of a device's memory that decoding's copies of the weights may take."""
PANELS_PAY_FROM = 32
"""Tokens a completion from which a CPU gains more from weights in panels than making them costs."""
COMPILING_PAYS = {"cpu": (64, 1e6, 8e6), "cuda": (32, 1e6, math.inf)}
"""The fewest tokens a completion, and the range of weights a block, with which some tens of rollouts repay compiling.

On a CPU, larger blocks spend nearly all their time reading weights, which compiling does not change.
"""


class BuiltinEngine:
    def __init__(
        self,
        policy: Policy,
        decoding: Decoding,
        max_new_tokens: int,
        readout: Readout | None = None,
        trains: bool = False,
    ) -> None:
        """Find out which fast paths suit. If it `trains`, the engine will be asked for a rollout at every step."""
        self.policy, self.placement, self.decoding, self.version = policy, policy.backbone.placement, decoding, 0
        eos_ids = upload(sorted(decoding.eos_ids), policy.device, torch.long)
        self._step, self._method = DecodeStep(policy.backbone, policy.head, decoding, eos_ids, readout), Method()
        self._weights: DecodingWeights | None = None
        with self.placement.unsharded():
            self.fast_paths: FastPaths = {"continuous_batching": self._try_preallocating()}
            self.fast_paths["decoding_weights"] = self._try_decoding_weights(max_new_tokens)
            self.fast_paths["compile"] = self._try_compiling(max_new_tokens, trains)
            self.fast_paths["cuda_graph"] = self._try_cuda_graphs()

    @property
    def has_exact_logprobs(self) -> bool:
        return self.policy.backbone.is_float32

    def sync_weights(self, version: int) -> None:
        """Note the version. There is nothing to send, since `generate` reads the policy's own weights."""
        self.version = version

    def generate(self, requests: Sequence[Request]) -> list[Generation]:
        jobs, budget = [*map(self._job, requests)], self.placement.budget

        def finish() -> None:
            jobs[:] = [job if job.generation.finish else self._job(job.request) for job in jobs]
            for _ in self._decode([job for job in jobs if not job.generation.finish], budget.max_rows):
                pass

        budget.retrying("sampling", finish, partial(budget.shrink_sampling, [len(job.prompt) for job in jobs]))
        return [job.generation for job in jobs]

    def stream(self, request: Request) -> Iterator[Generation]:
        """Yield one request's generation each time that it has grown."""
        job = self._job(request)
        return (job.generation for _ in self._decode([job], 1))

    def _decode(self, jobs: list[Job], max_rows: int) -> Iterator[None]:
        """Finish the jobs, and yield whenever the host has seen new tokens."""
        # Prompts of like length need less padding or attention, and equal ones come together.
        waiting = deque(sorted(jobs, key=lambda job: (len(job.prompt), job.prompt)))
        with self._weights.prepared() if self._weights and jobs else nullcontext():
            while waiting:
                yield from self._decode_batch(waiting, min(max_rows, len(waiting)))

    def _decode_batch(self, waiting: deque[Job], slots: int) -> Iterator[None]:
        """Decode until no row is left. If the cache can fill a slot again, that takes every waiting job."""
        with self._running():
            batch = Batch(self._step, self._method, slots, [*waiting])
            batch.admit(waiting)
        rows_have_ended = False
        while batch.running:
            with self._running():
                if waiting and batch.cache.refills:
                    batch.advance(LOOK_SOONER)
                    batch.admit(waiting)
                else:
                    batch.shrink()
                    rows, is_cpu = len(batch.running), self.policy.device.type == "cpu"
                    batch.advance(1 if is_cpu else LOOK_SOONER if rows_have_ended else LOOK_EVERY)
                    rows_have_ended = len(batch.running) < rows
            yield

    @contextmanager
    def _running(self) -> Iterator[None]:
        """Run in the same modes whoever calls, so that a compiled step finds itself as it was compiled."""
        with torch.inference_mode(False), torch.no_grad(), self.placement.autocast():
            yield

    def _job(self, request: Request) -> Job:
        generation = Generation(self.version)
        generation.kept = [] if self.decoding.truncates else None
        generation.readouts = [] if self._step.readout else None
        return Job(request, tuple(self.policy.backbone.prefixed(request.prompt)), generation)

    def _try_preallocating(self) -> Status:
        if (packing := self.policy.fast_paths["packed_rows"]) is not True:
            return packing
        return self._try(self._method._replace(cache=PreallocatedCache), self._weights)

    def _try_decoding_weights(self, max_new_tokens: int) -> Status:
        if not self.placement.kernels:
            return TURNED_OFF
        if self.placement.shards:
            return "the weights are sharded"
        pays = max_new_tokens >= PANELS_PAY_FROM
        choices = (DecodingWeights(self.policy, *how) for how in ((True, pays), (True, False), (False, False)))
        weights = next(choice for choice in choices if choice.copied_bytes <= COPY_SHARE * self.placement.memory)
        if (status := self._try(self._method, weights)) is not True:
            return status
        if any(layer.lora and not layer.copies for layer in weights.layers):
            return "LoRA stays apart, at two products a layer: the weights are quantized, fp16 or too large to copy"
        return True

    def _try_compiling(self, max_new_tokens: int, trains: bool) -> Status:
        if (wish := self.placement.compile) is False:
            return "hardware.compile=false"
        status: Status
        if reason := self._why_not_a_graph():
            status = reason
        elif wish == "auto" and not (trains and self._compiling_pays(max_new_tokens)):
            status = "it would cost more than it saves here; hardware.compile=true insists"
        else:
            log.info("Compiling the decode step, which may take a few minutes. hardware.compile=false skips it.")
            status = self._try(self._method._replace(run=compiled_step(), fewest_rows=2), self._weights)
        if wish is True and status is not True:
            log.warning("hardware.compile=true, but decoding is not compiled: %s.", status)
        return status

    def _compiling_pays(self, max_new_tokens: int) -> bool:
        """Decide by the job and not by the run's length, so that a run which is extended rounds as a whole one does."""
        if (rule := COMPILING_PAYS.get(self.policy.device.type)) is None:
            return False
        (fewest_tokens, smallest, largest), block = rule, next(iter(blocks(self.policy.lm).values()))
        return max_new_tokens >= fewest_tokens and smallest <= sum(x.numel() for x in block.parameters()) < largest

    def _try_cuda_graphs(self) -> Status:
        if self.policy.device.type != "cuda":
            return "it needs CUDA"
        if self.placement.compile is False:
            return "hardware.compile=false"
        if (status := self._why_not_a_graph() or checked(self._step_never_waits)) is not True:
            return status
        return self._try(self._method._replace(stream=torch.cuda.Stream(self.policy.device)), self._weights)

    def _why_not_a_graph(self) -> str | None:
        if self.placement.shards:
            return "the weights are sharded"
        return None if self._method.cache is PreallocatedCache else "it needs continuous_batching"

    def _step_never_waits(self) -> bool:
        jobs = [self._job(Request(row, 0, 2)) for row in self.policy.backbone.probe_rows()]
        with self._weights.prepared() if self._weights else nullcontext(), self._running():
            step = Batch(self._step, self._method, len(jobs), jobs).plain_step(len(jobs), LENGTH_STEP)
            step()
            never_waits(step)
        return True

    def _try(self, method: Method, weights: DecodingWeights | None) -> Status:
        """Decode in this way from now on, if that gives the log-probabilities of a full pass."""
        earlier = self._method, self._weights, self._step
        self._method, self._weights = method, weights
        if weights:
            self._step = self._step._replace(backbone=weights.backbone, head=weights.head)
        if (status := checked(self._agrees_with_a_full_pass)) is not True:
            self._method, self._weights, self._step = earlier
        return status

    def _agrees_with_a_full_pass(self) -> bool:
        """There are more rows than slots, so that a slot is filled again from what another holds."""
        jobs = [self._job(Request(row, seed, 3)) for seed, row in enumerate(self.policy.backbone.probe_rows())]
        for _ in self._decode(jobs, max_rows=2):
            pass
        sequences = [Tokens.join(request.prompt, done.tokens, done.kept) for request, _, done in jobs]
        with self._running():
            scored = self.policy.logprobs(sequences, self.decoding.temperature or 1.0).cpu()
        drawn = torch.tensor([logprob for job in jobs for logprob in job.generation.logprobs])
        return bool((scored - drawn).abs().mean() <= (2e-3 if self.has_exact_logprobs else 0.3))
