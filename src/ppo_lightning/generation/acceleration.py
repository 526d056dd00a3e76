"""Running the decode step with less work for the host: compiled into one graph, and replayed as a CUDA graph."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ppo_lightning.generation.cache import CacheView
from ppo_lightning.generation.step import DecodeStep

Outputs = tuple[Tensor, Tensor]
Step = Callable[[DecodeStep, Tensor, Tensor, Any], Outputs]

MOST_GRAPHS = 256
"""All engines of a process, such as a sweep's, count towards torch's limit on compiling one function."""


def compiled_step() -> Step:
    """Return `DecodeStep.run` as one graph, which serves any number of rows from 2 up and any length."""
    compiled = torch.compile(_with_sizes_alike, fullgraph=True, dynamic=False)

    def run(step: DecodeStep, states: Tensor, noise: Tensor, cache: CacheView) -> Outputs:
        stores = [store for pair in cache.layers.values() for store in pair]
        for tensor, sizes in ((states, [0]), (noise, [0, 1]), (cache.places, [0]), *((x, [0, 2]) for x in stores)):
            torch._dynamo.mark_dynamic(tensor, sizes)
        with torch._dynamo.config.patch(recompile_limit=MOST_GRAPHS):
            return compiled(step, states, noise, cache)

    return run


def _with_sizes_alike(step: DecodeStep, states: Tensor, noise: Tensor, cache: CacheView) -> Outputs:
    """Tell the compiler which sizes are always equal, so that it has a few symbols to reason about and not hundreds."""
    stores = [store for pair in cache.layers.values() for store in pair]
    for store in stores:
        torch._check(store.shape[0] == states.shape[0])
        torch._check(store.shape[2] == stores[0].shape[2])
    return step.run(states, noise, cache)


class CudaGraphs:
    """Captures steps whose tensors stay where they are. Its graphs share their memory, so they run one at a time."""

    def __init__(self, stream: torch.cuda.Stream) -> None:
        self.stream, self.pool = stream, torch.cuda.graph_pool_handle()
        self._graphs: list[torch.cuda.CUDAGraph] = []
        """The pool lasts only as long as a graph that uses it."""

    def replayed(self, step: Callable[[], Outputs]) -> Callable[[], Outputs]:
        """Return `step` as a function that runs it the first time, and from then on replays it."""
        graph, outputs = torch.cuda.CUDAGraph(), list[Tensor]()

        def run() -> Outputs:
            if outputs:
                graph.replay()
                return outputs[0].clone(), outputs[1].clone()
            first = self._warm_up(step)
            with torch.cuda.graph(graph, self.pool, self.stream, capture_error_mode="thread_local"):
                outputs.extend(step())  # Capturing records the kernels, and runs none.
            self._graphs.append(graph)
            return first

        return run

    def _warm_up(self, step: Callable[[], Outputs]) -> Outputs:
        """Libraries set themselves up for each stream, which they cannot do during a capture."""
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            outputs = step()
        torch.cuda.current_stream().wait_stream(self.stream)
        return outputs


def never_waits(work: Callable[[], Any]) -> None:
    """Run `work`, and raise if it waits for the GPU. Inside a capture, that would spoil the process's CUDA state."""
    earlier = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        work()
    finally:
        torch.cuda.set_sync_debug_mode(earlier)
