from copy import deepcopy
from importlib import import_module

import pytest
import torch
from torch import nn
from transformers import PreTrainedConfig

from ppo_lightning.kernels.fused import GATED_MLPS, RMS_NORMS, fuse_layers, is_fused


def norm_and_fused(name):
    family = name.removesuffix("RMSNorm").lower()
    torch.manual_seed(0)
    plain = getattr(import_module(f"transformers.models.{family}.modeling_{family}"), name)(24, 1e-2)
    nn.init.normal_(plain.weight)
    fuse_layers(fused := deepcopy(plain))
    return plain, fused


def results(norm, states):
    output = norm(states.requires_grad_())
    upstream = torch.linspace(-1, 2, output.numel()).view_as(output)
    return output, torch.autograd.grad(output, [states, norm.weight], upstream)


@pytest.mark.parametrize("shape", [(5, 24), (2, 3, 4, 24)])
@pytest.mark.parametrize("name", [*sorted(RMS_NORMS), "GemmaRMSNorm"])
def test_norm_gives_the_outputs_and_gradients_of_transformers(name, shape):
    plain, fused = norm_and_fused(name)
    states = torch.randn(shape).transpose(0, -2) * 3
    states[0] = 0
    ours = results(fused, states)
    assert ("RMSNorm" in ours[0].grad_fn.name()) == (name in RMS_NORMS)
    torch.testing.assert_close(ours, results(plain, states))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_below_float32_a_norm_rounds_as_in_transformers(dtype):
    plain, fused = (norm.to(dtype) for norm in norm_and_fused("LlamaRMSNorm"))
    states = torch.randn(5, 24, dtype=dtype)
    with torch.autocast("cpu", enabled=dtype == torch.float32):
        torch.testing.assert_close(results(fused, states), results(plain, states), atol=0, rtol=0)


def test_second_derivative_is_refused_and_not_wrong():
    states = torch.randn(5, 24, requires_grad=True)
    (grad,) = torch.autograd.grad(norm_and_fused("LlamaRMSNorm")[1](states).square().sum(), states, create_graph=True)
    with pytest.raises(RuntimeError, match="differentiate twice"):
        grad.sum().backward()


@pytest.mark.parametrize("name", sorted(GATED_MLPS))
def test_gated_mlp_gives_the_outputs_and_gradients_of_transformers(name):
    family = name.removesuffix("MLP").lower()
    config = PreTrainedConfig(hidden_size=6, intermediate_size=10, hidden_act="silu", mlp_bias=True)
    plain = getattr(import_module(f"transformers.models.{family}.modeling_{family}"), name)(config)
    fused = deepcopy(plain)
    assert fuse_layers(fused) is True and is_fused(fused)
    states = 3 * torch.randn(2, 5, 6, requires_grad=True)
    ours, theirs = (torch.autograd.grad(x(states).sin().sum(), [states, *x.parameters()]) for x in (fused, plain))
    torch.testing.assert_close(ours, theirs)
    with torch.no_grad():
        torch.testing.assert_close(fused(states), plain(states))
