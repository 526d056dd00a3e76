"""A teacher in this process, which gives the exact reverse KL over the whole vocabulary."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from ppo_lightning.hardware.transfers import upload
from ppo_lightning.kernels.logprobs import chunk_size
from ppo_lightning.models.head import Head
from ppo_lightning.models.micro_batches import for_every_target, score_in_micro_batches, split_further
from ppo_lightning.models.policy import Policy
from ppo_lightning.models.reference import Reference
from ppo_lightning.rl.kl import reverse_kl
from ppo_lightning.teachers.teacher import Teacher, is_read
from ppo_lightning.teachers.vocabulary import UNKNOWN_LOGPROB, TokenMap
from ppo_lightning.text.sequences import Tokens


class LocalTeacher(Teacher):
    """Only a chunk of positions has logits at a time, so memory does not grow with the length of a completion."""

    def __init__(self, model: Reference, tokens: TokenMap) -> None:
        """`model` is a frozen model of its own, or the run's reference."""
        self.model = model
        self.tokens = tokens
        device = model.policy.device
        size = model.policy.head.layer.weight.shape[0]
        self._is_same_vocabulary = tokens.ids == list(range(size)) and len(tokens.teacher_ends) <= 1
        ends = set(tokens.teacher_ends)
        self._columns = upload([id_ or 0 for id_ in tokens.ids], device)
        self._ends = upload(tokens.teacher_ends, device, torch.long)
        self._is_unknown = upload(
            [id_ is None or (id_ in ends and own != tokens.policy_end) for own, id_ in enumerate(tokens.ids)], device
        )

    def micro_batches(self, sequences: Sequence[Tokens]) -> list[list[int]]:
        return self.model.policy.backbone.micro_batches([sequence.as_read_by("teacher") for sequence in sequences])

    @torch.no_grad()
    def states(self, sequences: Sequence[Tokens]) -> Tensor:
        """Return the teacher's hidden states for one micro-batch, [tokens, width]."""
        with self.model.as_it_began():
            states = self.model.policy([sequence.as_read_by("teacher") for sequence in sequences]).states
        return for_every_target(states, sequences, "teacher")

    def kl(self, policy: Policy, sequences: Sequence[Tokens], temperature: float) -> Tensor:
        def plan(rows: Sequence[Tokens]) -> list[list[int]]:
            return split_further(policy.backbone.micro_batches(rows), rows, self.micro_batches)

        def score(rows: list[Tokens]) -> Tensor:
            size = chunk_size(policy.device.type == "cpu")
            chunks = zip(self.states(rows).split(size), policy.backbone.states(rows).split(size), strict=True)
            return torch.cat(
                [
                    reverse_kl(policy.head.logits(own) / temperature, self._logprobs(taught, temperature))[0]
                    for taught, own in chunks
                ]
            )

        kl = score_in_micro_batches(sequences, plan, score, policy.backbone.placement.budget)
        return kl * upload(is_read(sequences), kl.device)

    def loss(
        self, head: Head, states: Tensor, teacher_states: Tensor, weights: Tensor, temperature: float
    ) -> tuple[Tensor, Tensor]:
        """Return the sum of each token's KL times its weight, and the KLs [tokens], for the policy's `states`.

        Each chunk's gradient is computed at once, so that no logits are kept or computed again for the backward pass.
        """
        trained = [weight for weight in head.layer.parameters() if weight.requires_grad]
        # The gradient is computed for weights near 1, and scaled afterwards, since it would underflow in fp16.
        scale = pad(weights, (0, 1), value=1e-30).max()
        size = chunk_size(states.is_cpu)
        kls = []
        of_states = []
        of_head = [torch.zeros_like(weight) for weight in trained]
        for own, taught, shares in zip(
            *(x.split(size) for x in (states, teacher_states, weights / scale)), strict=True
        ):
            own = own.detach().requires_grad_()
            teacher_logprobs = self._logprobs(taught, temperature)
            logits = head.logits(own)
            kl, slope = reverse_kl(logits.detach() / temperature, teacher_logprobs)
            gradient, *others = torch.autograd.grad(logits, [own, *trained], slope.mul_(shares[:, None] / temperature))
            kls.append(kl)
            of_states.append(gradient)
            for total, other in zip(of_head, others, strict=True):
                total += other
        kl = torch.cat(kls)
        value = (kl * weights / scale).sum()
        return scale * _WithGradients.apply(value, [torch.cat(of_states), *of_head], states, *trained), kl

    @torch.no_grad()
    def _logprobs(self, states: Tensor, temperature: float) -> Tensor:
        """Return the teacher's log-probabilities of the policy's tokens, [positions, the policy's vocabulary]."""
        head = self.model.policy.head
        with nullcontext() if type(head.layer) is nn.Linear else self.model.as_it_began():  # It may have an adapter.
            logits = head.logits(states).div_(temperature)
        if self._is_same_vocabulary:
            return logits.log_softmax(1)
        matched = logits.index_select(1, self._columns).masked_fill_(self._is_unknown, -torch.inf)
        if self.tokens.policy_end is not None:
            matched[:, self.tokens.policy_end] = logits.index_select(1, self._ends).logsumexp(1)
        return matched.log_softmax(1).masked_fill_(self._is_unknown, UNKNOWN_LOGPROB)


class _WithGradients(torch.autograd.Function):
    """A scalar whose gradients with respect to some inputs are known already."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, gradients: list[Tensor], *inputs: Tensor) -> Tensor:
        ctx.gradients = gradients
        return value.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *(gradient * upstream for gradient in ctx.gradients)
