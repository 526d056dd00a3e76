"""The LM head, applied by hand: only where a token is scored, and a chunk of positions at a time."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from ppo_lightning.kernels.matmul import product

KEPT_LOGITS = 2**26
"""How many logits a forward pass keeps for its backward pass. The rest are computed again."""
WORDS = 4096
"""How many rows of the weight's gradient are computed at once, so that no temporary is as large as the weight."""


class Head:
    """Turns hidden states [tokens, width] into float32 logits or log-probabilities. It owns no weights."""

    def __init__(self, model: PreTrainedModel) -> None:
        config = model.config.get_text_config()
        self.layer = model.get_output_embeddings()
        # What Cohere, Falcon-H1, Granite and Gemma do to the logits after the head.
        scale = getattr(config, "logit_scale", None) or getattr(config, "lm_head_multiplier", None) or 1.0
        self.scale = scale / (getattr(config, "logits_scaling", None) or 1.0)
        self.cap = getattr(config, "final_logit_softcapping", None) or getattr(config, "logits_soft_cap", None)
        self.is_plain = type(self.layer) is nn.Linear and self.layer.bias is None and not self.cap and self.scale == 1

    def logits(self, hidden: Tensor) -> Tensor:
        with torch.autocast(hidden.device.type, enabled=False):
            hidden = hidden.to(self.layer.weight.dtype)
            if self.is_plain:
                return _project(hidden, self.layer.weight)
            logits = self.layer(hidden).float() * self.scale
            return self.cap * torch.tanh(logits / self.cap) if self.cap else logits

    def late_weight(self) -> Tensor:
        """Return an alias of the weight, whose gradient arrives after that of whatever is computed from now on.

        Autograd adds a dense gradient to the sparse one of tied embeddings in place, but copies it in the other order.
        """
        return self.layer.weight[...]

    def logprobs(self, hidden: Tensor, weight: Tensor, targets: Tensor, temperature: float) -> Tensor:
        """Return the log-probability of each of `targets`, [tokens]. `weight` is from `late_weight`."""
        if not self.is_plain:
            return self.logprobs_and_entropy(hidden, targets, temperature)[0]
        keep = torch.is_grad_enabled() and (hidden.requires_grad or weight.requires_grad)
        with torch.autocast(hidden.device.type, enabled=False):
            return _LogProbs.apply(hidden.to(weight.dtype), weight, targets, temperature, keep)

    def logprobs_and_entropy(self, hidden: Tensor, targets: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
        """The plain way, which suits any head and gives the entropy's gradient too. It computes logits twice."""

        def score(hidden: Tensor, targets: Tensor) -> Tensor:
            logprobs = (self.logits(hidden) / temperature).log_softmax(-1)
            return torch.stack([logprobs.gather(1, targets[:, None])[:, 0], -(logprobs.exp() * logprobs).sum(-1)])

        chunks = [checkpoint(score, hidden[rows], targets[rows], use_reentrant=False) for rows in _chunks(hidden)]
        logprobs, entropy = torch.cat(chunks, dim=1)
        return logprobs, entropy


def spare_a_dense_gradient(model: PreTrainedModel) -> None:
    """Add the few rows of the embeddings' gradient into that of a tied head, in place of a second whole matrix."""
    table = model.get_input_embeddings()
    is_plain = type(table) is nn.Embedding and "forward" not in vars(table)
    if is_plain and table.weight is model.get_output_embeddings().weight:
        table.forward = partial(_look_up_sparsely, table)


def _look_up_sparsely(table: nn.Embedding, ids: Tensor) -> Tensor:
    return nn.functional.embedding(ids, table.weight, table.padding_idx, sparse=True)


class _LogProbs(torch.autograd.Function):
    """A linear head, softmax and gather, with one buffer a chunk that goes from logits to gradient in place."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, temperature: float, keep: bool) -> Tensor:
        ctx.save_for_backward(hidden, weight, targets)
        ctx.temperature, ctx.kept = temperature, {}
        results = []
        for rows in _chunks(hidden):
            logprobs, odds, total = _softmax(hidden[rows], weight, targets[rows], temperature)
            results.append(logprobs)
            if keep and rows.stop * len(weight) <= KEPT_LOGITS:
                ctx.kept[rows.start] = odds, total
        return torch.cat(results)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, targets = ctx.saved_tensors
        upstream = upstream[:, None] / ctx.temperature
        hidden_grad = torch.empty_like(hidden)
        weight_grad = torch.zeros_like(weight) if ctx.needs_input_grad[1] else None
        with torch.autocast(hidden.device.type, enabled=False):
            for rows in _chunks(hidden):
                kept = ctx.kept.pop(rows.start, None)
                odds, total = kept or _softmax(hidden[rows], weight, targets[rows], ctx.temperature)[1:]
                # The gradient of a log-probability by the logits is one-hot(target) - softmax.
                grad = odds.mul_(-upstream[rows] / total).scatter_add_(1, targets[rows, None], upstream[rows])
                grad = grad.to(weight.dtype)
                hidden_grad[rows] = product(grad, weight.T)
                if weight_grad is not None:
                    for part, columns in zip(weight_grad.split(WORDS), grad.split(WORDS, dim=1), strict=True):
                        part += product(columns.T, hidden[rows].T)
        return hidden_grad, weight_grad, None, None, None


def _softmax(hidden: Tensor, weight: Tensor, targets: Tensor, temperature: float) -> tuple[Tensor, Tensor, Tensor]:
    """Return log-probabilities [rows], and the softmax as odds [rows, vocabulary] over a total [rows, 1]."""
    logits = _project(hidden, weight)
    logits.sub_(logits.amax(1, keepdim=True))
    if temperature != 1:
        logits.div_(temperature)
    picked = logits.gather(1, targets[:, None])
    # The floor keeps out denormal numbers, which many CPUs multiply far more slowly.
    odds = logits.clamp_(min=-60).exp_()
    total = odds.sum(1, keepdim=True)
    return (picked - total.log())[:, 0], odds, total


def _project(hidden: Tensor, weight: Tensor) -> Tensor:
    if weight.dtype == torch.float32:
        return product(hidden, weight)
    # GPT-2's logits are near -100, where bf16 has steps of 0.5. `addmm` moves them near 0 before it rounds.
    offset = (hidden.detach() @ weight[:256].detach().T).amax(1, keepdim=True)
    return torch.addmm(-offset, hidden, weight.T).float().add_(offset)


def chunk_size(is_cpu: bool) -> int:
    return 256 if is_cpu else 1024


def _chunks(hidden: Tensor) -> list[slice]:
    size = chunk_size(hidden.is_cpu)
    return [slice(start, min(start + size, len(hidden))) for start in range(0, len(hidden), size)]
