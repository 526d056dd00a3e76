"""The policy: a causal language model that scores and samples, with its value head and its reference."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from typing import NamedTuple

import torch
from peft import PeftModel
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, PreTrainedModel

from ppo_lightning.blocks import checkpoint_activations
from ppo_lightning.config.groups import AdapterSettings, LoraSettings, NoAdapter, PromptSettings
from ppo_lightning.errors import UserError
from ppo_lightning.models.adapters import (
    add_lora,
    continue_lora,
    load_adapter,
    merge_adapter,
    soft_prompt,
    with_soft_prompt,
)
from ppo_lightning.models.backbone import Backbone
from ppo_lightning.models.critic import CriticBackbone, ValueHead
from ppo_lightning.models.head import Head, spare_a_dense_gradient
from ppo_lightning.models.loading import Placement, load_weights
from ppo_lightning.models.quantization import is_quantized
from ppo_lightning.pretrained import Source
from ppo_lightning.sequences import Tokens


class TokenScores(NamedTuple):
    """For each token in the sequences' spans, in order. All tensors are float32 [tokens]."""

    logprobs: Tensor
    values: Tensor
    """0 without a value head."""
    entropy: Tensor
    """0 unless asked for."""


class Policy(nn.Module):
    def __init__(self, model: PreTrainedModel | PeftModel, source: Source, placement: Placement) -> None:
        super().__init__()
        self.model, self.device = model.eval(), placement.device
        self.value_head: ValueHead | None = None
        self.critic: CriticBackbone | None = None
        """What the value head reads, unless that is the policy's own hidden states."""
        self.frozen_copy: Policy | None = None
        self.frozen_prefix: nn.Embedding | None = None
        self.backbone, self.head = Backbone(self.lm, placement.max_tokens), Head(self.lm)
        self.eos_ids, self.context = source.eos_ids(), source.context()
        self.width: int = self.head.layer.in_features
        if isinstance(model, PeftModel) and model.active_peft_config.is_prompt_learning:
            self.backbone.prefix = soft_prompt(model)
            self.context = replace(source, soft_tokens=self.backbone.prefix.num_embeddings).context()

    @property
    def lm(self) -> PreTrainedModel:
        return self.model.get_base_model() if isinstance(self.model, PeftModel) else self.model

    @property
    def is_float32(self) -> bool:
        """Whether all of a pass is float32, in which cached decoding and a full pass agree."""
        is_rounded = is_quantized(self.lm) or torch.is_autocast_enabled(self.device.type)
        return self.backbone.model.dtype == torch.float32 and not is_rounded

    def forward(
        self,
        sequences: Sequence[Tokens],
        temperature: float = 1.0,
        entropy: bool = False,
        reference: bool = False,
        valued: bool = True,
    ) -> TokenScores:
        """Score the sequences' spans, one micro-batch at a time, under the policy or its `reference`."""
        if not reference:
            return TokenScores(
                *self._by_micro_batch(sequences, lambda rows: self._score(rows, temperature, entropy, valued))
            )
        with torch.no_grad(), self.as_reference() as policy:
            return TokenScores(
                *policy._by_micro_batch(sequences, lambda rows: policy._score(rows, temperature, valued=False))
            )

    def separate_values(self, sequences: Sequence[Tokens]) -> Tensor:
        """Return a separate critic's values alone, [tokens]."""
        return self._by_micro_batch(sequences, lambda rows: self._values(self._critic_backbone.states(rows))[None])[0]

    def micro_batches(self, sequences: Sequence[Tokens]) -> list[list[int]]:
        """Return the rows that go through together, in groups that suit a separate critic too."""
        groups = self.backbone.micro_batches(sequences)
        if self.critic is None:
            return groups
        parts = ((rows, self.critic.backbone.micro_batches([sequences[row] for row in rows])) for rows in groups)
        return [[rows[row] for row in part] for rows, own in parts for part in own]

    def predict(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """Return the next token's logits [rows, vocabulary] and a shared critic's values [rows]."""
        return self.head.logits(hidden), self._values(hidden, valued=self.critic is None)

    @contextmanager
    def as_reference(self) -> Iterator["Policy"]:
        """Yield the policy as it was when training began, or without the adapter that training added."""
        if self.frozen_copy is not None:
            yield self.frozen_copy
        elif (prefix := self.backbone.prefix) is not None:
            self.backbone.prefix = self.frozen_prefix
            try:
                yield self
            finally:
                self.backbone.prefix = prefix
        elif "reference" in self.model.peft_config:
            self.model.set_adapter("reference", inference_mode=True)
            try:
                yield self
            finally:
                self.model.set_adapter("default")
        else:
            with self.model.disable_adapter():
                yield self

    def checkpoint_activations(self) -> None:
        checkpoint_activations(self.lm)
        if self.critic is not None:
            checkpoint_activations(self.critic.model)

    @torch.no_grad()
    def calibrate_value_head(self, sequences: Sequence[Tokens]) -> None:
        assert self.value_head is not None
        for rows in self.micro_batches(sequences):
            self.value_head.moments.update(self._critic_backbone.states([sequences[row] for row in rows]).float())

    @property
    def _critic_backbone(self) -> Backbone:
        return self.backbone if self.critic is None else self.critic.backbone

    def _by_micro_batch(self, sequences: Sequence[Tokens], score: Callable[[list[Tokens]], Tensor]) -> Tensor:
        """Return the results of `score`, each [measures, tokens], joined in the order of `sequences`."""
        scored: dict[int, Tensor] = {}
        for rows in self.micro_batches(sequences):
            scores = score([sequences[row] for row in rows])
            scored |= zip(rows, scores.split([sequences[row].targets for row in rows], dim=1), strict=True)
        return torch.cat([scored[row] for row in range(len(sequences))], dim=1)

    def _score(self, sequences: list[Tokens], temperature: float, entropy: bool = False, valued: bool = True) -> Tensor:
        weight = self.head.late_weight()  # Before the embeddings are looked up.
        hidden = self.backbone.states(sequences)
        targets = torch.tensor([id_ for sequence in sequences for id_ in sequence.target_ids], device=self.device)
        if entropy:
            logprobs, entropies = self.head.logprobs_and_entropy(hidden, targets, temperature)
        else:
            logprobs = self.head.logprobs(hidden, weight, targets, temperature)
            entropies = torch.zeros_like(logprobs)
        if valued and self.critic is not None:
            hidden = self.critic.backbone.states(sequences)
        return torch.stack([logprobs, self._values(hidden, valued), entropies])

    def _values(self, hidden: Tensor, valued: bool = True) -> Tensor:
        if self.value_head is None or not valued:
            return torch.zeros(len(hidden), device=hidden.device)
        return self.value_head(hidden)

    @torch.no_grad()
    def probe(self, source: Source) -> None:
        """Find out which fast paths suit, and make sure that the head by hand gives the model's own logits."""
        for part in (self, self.critic, self.frozen_copy):
            if part is not None:
                part.backbone.try_fast_paths()
        hidden = self.backbone.hidden([[0, 1]])
        own = self.lm(input_ids=torch.tensor([[0, 1]], device=self.device), use_cache=False).logits[0].float()
        if (self.head.logits(hidden) - own).abs().max() > 0.02 * own.abs().max():
            raise UserError(
                f"{source.key}={source.top} changes its logits in a way that the scoring pass does not know "
                f"({self.lm.config.model_type}), so it would be trained wrongly. Use another architecture."
            )


def load_policy(source: Source, placement: Placement, adapter: AdapterSettings | None = None) -> Policy:
    """Return a policy to train with `adapter` or, without one, only to run."""
    return _finish(Policy(_load(source, placement, adapter), source, placement), source, placement)


def load_ppo_policy(
    source: Source, placement: Placement, adapter: AdapterSettings, critic: Callable[[Policy], None]
) -> Policy:
    """Return a policy with its reference. `critic` gives it a value head and a backbone for that, if it needs them."""
    policy = Policy(model := _load(source, placement, adapter), source, placement)
    if isinstance(adapter, NoAdapter):
        policy.frozen_copy = Policy(_merged(source, placement).requires_grad_(False), source, placement)
    elif source.soft_tokens:
        policy.frozen_prefix = deepcopy(soft_prompt(model)).requires_grad_(False)
    elif source.adapter:
        model.load_adapter(source.adapter, "reference", torch_device="cpu")
        model.set_adapter("default")
    critic(policy)
    return _finish(policy, source, placement)


def _finish(policy: Policy, source: Source, placement: Placement) -> Policy:
    placement.shard(policy)
    if not placement.for_export:
        with placement.unsharded():
            policy.probe(source)
    return policy


def _load(source: Source, placement: Placement, adapter: AdapterSettings | None) -> PreTrainedModel | PeftModel:
    if isinstance(adapter, NoAdapter):
        model = placement.unfreeze(_merged(source, placement, tuned=True))
        if placement.device.type == "cpu" and not placement.shards:
            spare_a_dense_gradient(model)
        return model
    model = _language_model(source, placement)
    match adapter:
        case PromptSettings():
            return with_soft_prompt(model, source, adapter)
        case LoraSettings():
            return continue_lora(model, source, adapter) if source.adapter else add_lora(model, adapter, "CAUSAL_LM")
    return (load_adapter(model, source) if source.adapter else model).requires_grad_(False)


def _merged(source: Source, placement: Placement, tuned: bool = False) -> PreTrainedModel:
    return merge_adapter(_language_model(source, placement, tuned=tuned, merges=True), source)


def _language_model(source: Source, placement: Placement, **options: bool) -> PreTrainedModel:
    model, new_weights = load_weights(AutoModelForCausalLM, source, placement, **options)
    is_classifier = any("Classification" in name for name in model.config.architectures or ())
    if new_weights or is_classifier or model.get_output_embeddings() is None:
        raise UserError(f"{source.key}={source.top} is not a whole causal language model. Give one, such as gpt2.")
    return model
