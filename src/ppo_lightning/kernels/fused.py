"""Layers that transformers writes out in many operations, as the same functions in few."""

from copy import deepcopy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from transformers.activations import NewGELUActivation

from ppo_lightning.fast_paths import Status, checked, is_close

RMS_NORMS = {f"{family}RMSNorm" for family in ("Llama", "Mistral", "Qwen2", "Qwen3", "Phi3", "Glm", "Granite")}
"""Those that are known to be the plain kind. Gemma's, for one, adds 1 to its weight."""


def fuse_layers(model: nn.Module) -> Status:
    """Replace the layers that have a fused form, if that gives what a layer of their class gives."""
    statuses: dict[type, Status] = {}
    for name, module in list(model.named_modules()):
        if "forward" in vars(module) or not _has_fused_form(module):
            continue  # The first means that somebody has replaced it already.
        if type(module) not in statuses:
            statuses[type(module)] = checked(partial(_agrees, type(module)))
        if statuses[type(module)] is True and (fused := _fused(module)) is not module:
            model.set_submodule(name, fused)
    failures = [status for status in statuses.values() if status is not True]
    return failures[0] if failures else True if statuses else "the model has no layer with a fused form"


def _has_fused_form(module: nn.Module) -> bool:
    is_norm = type(module).__name__ in RMS_NORMS and type(module).__module__.startswith("transformers.")
    return isinstance(module, NewGELUActivation) or (is_norm and module.weight.is_cpu)  # type: ignore[return-value]


def _fused(module: nn.Module) -> nn.Module:
    if isinstance(module, NewGELUActivation):
        return nn.GELU(approximate="tanh")
    module.forward = partial(_rms_norm, module)
    return module


def _agrees(kind: type) -> bool:
    plain = kind() if issubclass(kind, NewGELUActivation) else kind(8)
    for weight in plain.parameters():
        weight.data = torch.linspace(0.5, 2, 8)
    states = torch.linspace(-3, 2, 24).view(3, 8)
    return is_close(_fused(deepcopy(plain))(states), plain(states), True)


def _rms_norm(layer: Any, states: Tensor) -> Tensor:
    is_float32 = states.dtype == layer.weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    if not (states.is_cpu and is_float32) or torch.compiler.is_compiling():
        return type(layer).forward(layer, states)
    return _RMSNorm.apply(states, layer.weight, layer.variance_epsilon)


class _RMSNorm(torch.autograd.Function):
    """On a CPU, torch has no kernel for this, and autograd would go over the states nine times."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        scale = (torch.linalg.vector_norm(states, dim=-1, keepdim=True).square() / len(weight) + epsilon).rsqrt()
        ctx.save_for_backward(states, weight, scale)
        return (states * scale).mul_(weight)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor | None, None]:
        states, weight, scale = ctx.saved_tensors
        both = upstream * states
        weight_grad = scale.flatten() @ both.flatten(0, -2) if ctx.needs_input_grad[1] else None
        shrink = (both @ weight)[..., None] * scale**2 / len(weight)
        return torch.mul(upstream, weight, out=both).addcmul_(states, shrink, value=-1).mul_(scale), weight_grad, None
