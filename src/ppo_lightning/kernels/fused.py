"""Layers that transformers writes out in many operations, as the same functions in few."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from transformers.activations import NewGELUActivation

RMS_NORMS = {f"{family}RMSNorm" for family in ("Llama", "Mistral", "Qwen2", "Qwen3", "Phi3", "Glm", "Granite")}
"""Those that are known to be the plain kind. Gemma's, for one, adds 1 to its weight."""


def fuse_layers(model: nn.Module) -> None:
    for name, module in list(model.named_modules()):
        if "forward" in vars(module):
            continue  # Somebody has replaced it already.
        if isinstance(module, NewGELUActivation):
            model.set_submodule(name, nn.GELU(approximate="tanh"))
        elif type(module).__name__ in RMS_NORMS and type(module).__module__.startswith("transformers."):
            module.forward = partial(_rms_norm, module)


def _rms_norm(layer: Any, states: Tensor) -> Tensor:
    if not (states.is_cpu and states.dtype == layer.weight.dtype == torch.float32) or torch.is_autocast_enabled("cpu"):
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
