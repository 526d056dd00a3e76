"""Float32 matrix products on x86 CPUs, through oneDNN.

torch's default library for them leaves AVX-512 unused on AMD processors, where oneDNN is twice as fast.
"""

from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")
SMALLEST_MATRIX = 2**16
"""Below this many entries, setting a product up costs more than oneDNN saves."""


def product(rows: Tensor, matrix: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `rows @ matrix.T + bias`."""
    if not _suits_onednn(rows, matrix):
        return nn.functional.linear(rows, matrix, bias)
    return _Product.apply(rows, matrix, bias) if torch.is_grad_enabled() else _onednn(rows, matrix, bias)


def route_linear_layers(model: nn.Module) -> None:
    """Make the plain linear layers of `model` use `product`. Their weights and names stay as they are."""
    for module in model.modules():
        if type(module) in (nn.Linear, Conv1D) and module.weight.is_cpu:
            module.forward = MethodType(_forward, module)


def _forward(layer: Any, rows: Tensor) -> Tensor:
    return product(rows, layer.weight.T if isinstance(layer, Conv1D) else layer.weight, layer.bias)


def _suits_onednn(rows: Tensor, matrix: Tensor) -> bool:
    return (
        HAS_ONEDNN
        and matrix.is_cpu
        and rows.dtype == matrix.dtype == torch.float32
        and max(rows.numel(), matrix.numel()) >= SMALLEST_MATRIX
        and not torch.is_autocast_enabled("cpu")
    )


def _onednn(rows: Tensor, matrix: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(rows, matrix, bias, "none", [], "")


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(rows if ctx.needs_input_grad[1] else None, matrix)
        return _onednn(rows, matrix, bias)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (rows, matrix), flat = ctx.saved_tensors, upstream.reshape(-1, upstream.shape[-1])
        matrix_grad = None
        if rows is not None:
            rows = rows.reshape(-1, rows.shape[-1])
            # In the matrix's own layout, or autograd would copy it.
            matrix_grad = _onednn(flat.T, rows.T) if matrix.is_contiguous() else _onednn(rows.T, flat.T).T
        rows_grad = _onednn(upstream, matrix.T) if ctx.needs_input_grad[0] else None
        return rows_grad, matrix_grad, flat.sum(0) if ctx.needs_input_grad[2] else None
