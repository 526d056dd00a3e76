"""What decoding holds on the device. It may outlast a rollout, since CUDA graphs are tied to its addresses."""

from collections.abc import Callable
from functools import partial

import torch
from torch.nn.functional import pad

from ppo_lightning.engines.builtin.acceleration import Outputs
from ppo_lightning.engines.builtin.cache import PreallocatedCache
from ppo_lightning.engines.builtin.method import DecodeMethod
from ppo_lightning.engines.builtin.step import RowState


class Slots:
    """The KV cache, states and random numbers of a batch, and the decode steps that are bound to those tensors."""

    def __init__(self, method: DecodeMethod, count: int, length: int, new_tokens: int) -> None:
        """Make room for `count` rows of `length` tokens, of which at most `new_tokens` are sampled."""
        device = method.step.backbone.device
        self.method = method
        self.length = length
        # With one spare position, attention never reads the whole cache, a special case that would be compiled anew.
        self.cache = method.cache(method.step.backbone, count, length + 1)
        self.states = torch.zeros(count, len(RowState._fields), dtype=torch.long, device=device)
        self.uniforms = torch.ones(count, new_tokens, 2, device=device)
        self._steps: dict[tuple[int, int], Callable[[], Outputs]] = {}
        """The decode step for each number of rows and length."""

    def clear(self) -> None:
        """Forget every row, so that nothing of an earlier batch can change the rounding of the next."""
        assert isinstance(self.cache, PreallocatedCache)
        self.cache.clear()
        self.states.zero_()
        self.uniforms.fill_(1)

    def make_room(self, length: int, new_tokens: int) -> None:
        if length > self.length:
            assert isinstance(self.cache, PreallocatedCache)
            self._steps.clear()
            self.cache.grow(length + 1)
            self.length = length
        if new_tokens > self.uniforms.shape[1]:
            self._steps.clear()
            self.uniforms = pad(self.uniforms, (0, 0, 0, new_tokens - self.uniforms.shape[1]), value=1.0)

    def add_slots_up_to(self, count: int) -> None:
        if (added := count - len(self.states)) > 0:
            assert isinstance(self.cache, PreallocatedCache)
            self._steps.clear()
            self.cache.add_slots(added)
            self.states = pad(self.states, (0, 0, 0, added))
            self.uniforms = pad(self.uniforms, (0, 0, 0, 0, 0, added), value=1.0)

    def step_for(self, rows: int, length: int) -> Callable[[], Outputs]:
        """Return a function that takes a step on the first `rows` slots, and reads at most `length` tokens of each."""
        graphs = self.method.graphs
        if graphs and not self._steps:
            graphs.forget()  # They were captured over other tensors.
        if (rows, length) not in self._steps:
            tensors = self.states[:rows].detach(), self.uniforms[:rows].detach()
            step = self.method.bind(self.method.step, *tensors, self.cache.view(rows, length))
            self._steps[rows, length] = partial(graphs.run, (rows, length), step) if graphs else step
        return self._steps[rows, length]


class Workspace:
    """A method's copies of the weights, and its slots. Until it is closed, both are reused in place."""

    def __init__(self, method: DecodeMethod) -> None:
        self.method = method
        self._slots: Slots | None = None

    def read_weights(self) -> None:
        if self.method.weights:
            self.method.weights.prepare()

    def empty_slots(self, count: int, length: int, new_tokens: int) -> Slots:
        """Return at least `count` empty slots of at least this size. Earlier slots must no longer be in use."""
        if self._slots and self.method.cache.refills and count <= len(self._slots.states):
            self._slots.clear()
            self._slots.make_room(length, new_tokens)
        else:
            self._slots = None  # Frees the earlier cache first.
            self._slots = Slots(self.method, count, length, new_tokens)
        return self._slots

    def close(self) -> None:
        self._slots = None
        if self.method.graphs:
            self.method.graphs.forget()
        if self.method.weights:
            self.method.weights.release()
