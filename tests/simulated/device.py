"""A simulated accelerator, `sim`: real CPU numbers, CUDA's rules about devices, and counts of launches and host syncs.

    from tests.simulated import device as sim

    with sim.running() as counts:
        Trainer(**sim.trainer_options("bf16-mixed"), max_steps=2).fit(module, datamodule=data)
    print(counts.most_common())  # [((kind, "file.py:line"), count), ...]

An operation on both a CPU tensor and a `sim` tensor raises, as it would on CUDA. `counts` is keyed by a kind and the
innermost line of ppo_lightning on the stack, so a backward pass counts at its call. The kinds are:

    launch   an operator that computes on the device. CUDA may take several kernels for one, or none
    sync     the host reads from the device or waits for it: `item`, `tolist`, `cpu`, `if tensor`, a boolean index
    upload   a copy to the device. On CUDA that waits too, unless it is non-blocking

Use a process of its own, and import this first: it claims torch's PrivateUse1 backend and changes global settings for
good. It relies on torch's private interfaces, and was run with torch 2.13. Keep models tiny: each operator is slow.

It does not cover:
- time, memory, streams, or CUDA's own kernels with their rounding, nondeterminism and demands on dtype and layout;
- code that asks for "cuda" or "mps" by name, DDP, FSDP, bitsandbytes, torch.compile, or other threads;
- the kernels from the Hub that transformers puts into a model on a GPU, which are turned off here;
- autocast beyond the operators listed below, or a random generator of the device's own;
- `map_location`, since a `sim` tensor is saved as a CPU tensor.
"""

import os
import sys
from collections import Counter
from contextlib import contextmanager, nullcontext

import safetensors.torch
import torch
from torch.utils import _foreach_utils
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

aten = torch.ops.aten
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
TAKING_HOST_SCALARS = INDEXING | {"fill_", "masked_fill", "masked_fill_", "index_fill", "index_fill_"}
SYNCING = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "_unique2", "unique_consecutive"}
FREE = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view"}
AUTOCAST_DOWN = ["linear", "mm", "addmm", "bmm", "baddbmm", "matmul", "scaled_dot_product_attention"]
AUTOCAST_UP = ["layer_norm", "softmax.int", "log_softmax.int", "exp", "expm1", "log", "rsqrt", "softplus"]
AUTOCAST_UP += ["pow.Tensor_Scalar", "reciprocal", "cumsum", "sum", "sum.dim_IntList"]

counts = Counter()


@contextmanager
def running():
    """Make the device usable, and yield `counts`, emptied."""
    counts.clear()
    with torch.autograd.set_multithreading_enabled(False), _Mode():
        yield counts


def trainer_options(precision="32-true", plugins=()):
    """Return the arguments that put a Lightning Trainer on the device."""
    from lightning.pytorch.accelerators import CPUAccelerator
    from lightning.pytorch.plugins import MixedPrecision
    from lightning.pytorch.strategies import SingleDeviceStrategy

    class Accelerator(CPUAccelerator):
        def setup_device(self, device):
            pass

    mixed = [MixedPrecision(precision, "sim")] if precision != "32-true" else []
    strategy = SingleDeviceStrategy(DEVICE, accelerator=Accelerator())
    return {"strategy": strategy, "accelerator": "auto", "precision": None, "plugins": [*plugins, *mixed]}


class SimTensor(torch.Tensor):
    """Holds its numbers in its own CPU storage, so that views and `.data =` need no care."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return _dispatch(func, args, kwargs or {})

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self, *, force=False):
        if not force:
            raise TypeError("can't convert sim:0 device type tensor to numpy. Use Tensor.cpu() first.")
        return self.detach().cpu().numpy()

    def __repr__(self):
        return f"sim({_host(self)})"

    def __format__(self, spec):
        return format(self.item(), spec) if self.ndim == 0 else repr(self)

    def __reduce_ex__(self, protocol):
        return self.detach().cpu().__reduce_ex__(protocol)

    def __deepcopy__(self, memo):
        copy = self.detach().clone().requires_grad_(self.requires_grad)
        vars(copy).update(vars(self))
        return copy


class _Mode(TorchDispatchMode):
    """Catches the operators that have no `SimTensor` among their arguments, such as `ones(device="sim")`."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return _dispatch(func, args, kwargs or {})


def _dispatch(func, args, kwargs):
    if func is torch.ops.prim.device.default:
        return DEVICE if _is_sim(args[0]) else torch.device("cpu")
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    reads, target = any(map(_is_sim, tensors)), kwargs.get("device")
    lands = reads if target is None else torch.device(target).type == "sim"
    if not (reads or lands):
        return func(*args, **kwargs)
    if func._can_decompose():  # Such as `to` and `linear`, where autograd was skipped.
        with _Mode():
            return func.decompose(*args, **kwargs)
    name = func.overloadpacket.__name__
    if name == "copy_":
        lands, reads = map(_is_sim, args[:2])
    if name in ("copy_", "_to_copy") and reads != lands:
        _count("sync" if reads else "upload")
    else:
        _check_and_count(func, name, args, kwargs, tensors)
    return _compute(func, args, kwargs, lands)


def _check_and_count(func, name, args, kwargs, tensors):
    strays = [x for x in tensors if not _is_sim(x)] if any(map(_is_sim, tensors)) else []
    if name in INDEXING and _is_sim(args[0]):  # A device tensor may have its indices on the CPU, but not the reverse.
        for index in (x for x in args[1] if x is not None):
            strays = [x for x in strays if x is not index]
            if not _is_sim(index):
                _count("upload")
            elif index.dtype == torch.bool:
                _count("sync")
    takes_scalars = torch.Tag.pointwise in func.tags or name in TAKING_HOST_SCALARS
    if any(x.ndim or not takes_scalars or (func._schema.is_mutable and x is args[0]) for x in strays):
        raise RuntimeError(f"Expected all tensors to be on the same device, but found sim:0 and cpu! ({func})")
    if kwargs.get("generator") is not None:
        raise RuntimeError(f"Expected a 'sim' device type for generator but found 'cpu' ({func})")
    if name in SYNCING or (func is aten.repeat_interleave.Tensor and kwargs.get("output_size") is None):
        _count("sync")
    elif not func.is_view and name not in FREE:
        _count("launch")


def _compute(func, args, kwargs, lands):
    originals = {}

    def unwrap(x):
        if not _is_sim(x):
            return torch.device("cpu") if isinstance(x, torch.device) and x.type == "sim" else x
        host = _host(x)
        originals[id(host)] = x
        return host

    def rewrap(x):
        if not (id(x) in originals and func._schema.is_mutable):
            return _wrap(x) if lands else x
        original = originals[id(x)]
        if (original.shape, original.stride()) != (x.shape, x.stride()):
            original.data = _wrap(x)
        return original

    args, kwargs = tree_map(unwrap, (args, kwargs))
    with torch.autocast("cpu", enabled=False):
        return tree_map_only(torch.Tensor, rewrap, func(*args, **kwargs))


def _is_sim(x):
    return isinstance(x, SimTensor)


def _host(x):
    with no_dispatch():
        return torch.empty(0, dtype=x.dtype).set_(x.untyped_storage(), x.storage_offset(), x.shape, x.stride())


def _wrap(x):
    with no_dispatch():
        return torch.Tensor._make_subclass(SimTensor, x, False, dispatch_device=True, device_for_backend_keys=DEVICE)


def _count(kind):
    frame = sys._getframe(1)
    while frame and "/ppo_lightning/" not in frame.f_code.co_filename:
        frame = frame.f_back
    where = f"{frame.f_code.co_filename.rpartition('/ppo_lightning/')[2]}:{frame.f_lineno}" if frame else "elsewhere"
    counts[kind, where] += 1


def _autocast(name, dtype=None):
    packet, _, overload = name.partition(".")
    op = getattr(getattr(aten, packet), overload or "default")

    def cast(x):
        return x.to(dtype or torch.get_autocast_dtype("sim")) if x.is_floating_point() else x

    def kernel(*args, **kwargs):
        with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)):
            return op(*tree_map_only(SimTensor, cast, args), **tree_map_only(SimTensor, cast, kwargs))

    _aten.impl(op, kernel, "AutocastPrivateUse1")


def _attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False):
    """One fused operator, as on a GPU. torch would write it out for a device that it does not know."""
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype).where(attn_mask, -torch.inf)
    fused = aten._scaled_dot_product_flash_attention_for_cpu
    if dropout_p or (attn_mask is not None and attn_mask.requires_grad):
        plain = aten._scaled_dot_product_attention_math
        return plain(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)[0]
    return fused(query, key, value, 0.0, is_causal, attn_mask=attn_mask, scale=scale)[0]


def _load_file(filename, device="cpu", load=safetensors.torch.load_file, **options):
    """peft reads an adapter straight onto the device, whose name safetensors would refuse."""
    return {name: tensor.to(device) for name, tensor in load(filename, **options).items()}


class _Backend(_DummyBackendModule):
    """What `torch.cuda` is to CUDA."""

    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        pass

    def device(self, device):
        return nullcontext()


os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"  # A dispatch mode does not reach transformers' loading threads.
os.environ["USE_HUB_KERNELS"] = "NO"  # The kernels library refuses a device that it does not know.
_setup_privateuseone_for_python_backend("sim", _Backend())
DEVICE = torch.device("sim", 0)
torch._C._set_only_lift_cpu_tensors(True)  # Or `torch.tensor(..., device=)` would go round the mode.
torch.__future__.set_swap_module_params_on_conversion(True)
torch.accelerator.synchronize = lambda device=None: _count("sync")
safetensors.torch.load_file = _load_file
_foreach_utils._foreach_supported_types.append(SimTensor)  # So gradients are clipped together, as on a GPU.

_aten, _others = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
_aten.impl("scaled_dot_product_attention", _attention, "AutogradPrivateUse1")
_others.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
for _name in AUTOCAST_DOWN + AUTOCAST_UP:
    _autocast(_name, torch.float32 if _name in AUTOCAST_UP else None)
