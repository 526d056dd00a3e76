"""The policy: a causal language model that scores spans of sequences."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from peft import PeftModel
from torch import Tensor, nn
from transformers import PreTrainedModel

from ppo_lightning.config.groups import AdapterSettings, LoraSettings, NoAdapter, PromptSettings
from ppo_lightning.errors import UserError
from ppo_lightning.hardware.placement import Placement
from ppo_lightning.hardware.transfers import upload
from ppo_lightning.kernels.fast_paths import TURNED_OFF, FastPaths
from ppo_lightning.kernels.logprobs import use_sparse_embedding_gradient
from ppo_lightning.kernels.lora import fuse_lora
from ppo_lightning.models.adapters import (
    add_lora,
    continue_lora,
    load_adapter,
    merge_adapter,
    soft_prompt,
    with_soft_prompt,
)
from ppo_lightning.models.backbone import Backbone
from ppo_lightning.models.head import Head
from ppo_lightning.models.loading import load_weights, unfreeze
from ppo_lightning.models.micro_batches import score_in_micro_batches
from ppo_lightning.pretrained.families import language_model_class
from ppo_lightning.pretrained.source import Source
from ppo_lightning.text.sequences import Tokens


class PolicyScores(NamedTuple):
    """For each token in the sequences' spans, in order."""

    logprobs: Tensor
    """float32 [tokens]"""
    entropy: Tensor
    """float32 [tokens], and 0 unless asked for."""
    states: Tensor
    """The hidden states that the tokens are predicted from, [tokens, width]."""


class Policy(nn.Module):
    def __init__(self, model: PreTrainedModel | PeftModel, source: Source, placement: Placement) -> None:
        super().__init__()
        self.model = model.eval()
        self.source = source
        self.device = placement.compute.device
        self.backbone = Backbone(self.lm, placement)
        self.head = Head(self.lm, placement)
        self.eos_ids = source.eos_ids()
        self.context = source.sampling_context()
        self.has_adapter_embeddings = source.adapter_embeddings() is not None
        self.width: int = self.head.layer.weight.shape[1]
        self.fast_paths: FastPaths = dict(self.lm.fast_paths)
        self.fast_paths["fused_lora"] = fuse_lora(model) if placement.compute.kernels else TURNED_OFF
        if isinstance(model, PeftModel) and model.active_peft_config.is_prompt_learning:
            self.backbone.soft_prompt = soft_prompt(model)
            self.context = replace(source, soft_tokens=soft_prompt(model).num_embeddings).sampling_context()

    @property
    def lm(self) -> PreTrainedModel:
        return self.model.get_base_model() if isinstance(self.model, PeftModel) else self.model

    def forward(self, sequences: Sequence[Tokens], temperature: float = 1.0, entropy: bool = False) -> PolicyScores:
        """Score one micro-batch, in one pass."""
        weight = self.head.late_weight()  # This must come before the embeddings are looked up.
        states = self.backbone.states(sequences)
        targets = upload([id_ for sequence in sequences for id_ in sequence.target_ids], self.device)
        masks = [tokens for sequence in sequences for tokens in sequence.sampling_masks or ()] or None
        if not len(targets):  # The head still gets a gradient, as FSDP expects of every rank.
            nothing = self.head.logits(states).sum(1)
            return PolicyScores(nothing, nothing, states)
        if entropy:
            return PolicyScores(*self.head.logprobs_and_entropy(states, targets, temperature, masks), states)
        logprobs = self.head.logprobs(states, weight, targets, temperature, masks)
        return PolicyScores(logprobs, torch.zeros_like(logprobs), states)

    def logprobs(self, sequences: Sequence[Tokens], temperature: float = 1.0) -> Tensor:
        """Score any number of sequences, without gradients: [tokens]."""
        plan = self.backbone.micro_batches
        budget = self.backbone.placement.budget
        return score_in_micro_batches(sequences, plan, lambda rows: self(rows, temperature).logprobs, budget)

    @torch.no_grad()
    def probe(self, source: Source) -> None:
        """Turn on the fast paths that suit the model, and check that `Head` reproduces the model's own logits."""
        self.fast_paths |= self.backbone.try_fast_paths()
        row = self.backbone.probe_rows()[-1]
        hidden = self.backbone.hidden([row])
        self.fast_paths["fused_head"] = self.head.try_fusing(hidden)
        expected = self.lm(input_ids=upload([row], self.device), use_cache=False).logits[0].float()
        tolerance = 0.02 if self.backbone.is_float32 else 0.05
        if (self.head.logits(hidden) - expected).abs().max() > tolerance * expected.abs().max():
            raise UserError(
                f"{source.key}={source.top} changes its logits in a way that the scoring pass does not know "
                f"({self.lm.config.model_type}), so it would be trained wrongly. Use another architecture."
            )


def load_policy(source: Source, placement: Placement, adapter: AdapterSettings | None = None) -> Policy:
    """Return a policy that is trained through `adapter`. With `None`, the policy is frozen."""
    return placed_policy(load_language_model(source, placement, adapter), source, placement)


def placed_policy(model: PreTrainedModel | PeftModel, source: Source, placement: Placement) -> Policy:
    """Wrap a model that already has all its adapters, shard it if the run is sharded, and turn on its fast paths."""
    policy = placement.shard(Policy(model, source, placement))
    if not placement.for_export:
        with placement.parallel.unsharded(), placement.compute.autocast():
            policy.probe(source)
    return policy


def load_language_model(
    source: Source, placement: Placement, adapter: AdapterSettings | None
) -> PreTrainedModel | PeftModel:
    if isinstance(adapter, NoAdapter):
        model = unfreeze(load_merged(source, placement, tuned=True), placement.parallel)
        if placement.compute.device.type == "cpu" and placement.compute.kernels and not placement.parallel.is_sharded:
            use_sparse_embedding_gradient(model)
        return model
    model = _language_model(source, placement)
    match adapter:
        case PromptSettings():
            return with_soft_prompt(model, source, adapter)
        case LoraSettings():
            return continue_lora(model, source, adapter) if source.adapter else add_lora(model, adapter, "CAUSAL_LM")
    return (load_adapter(model, source) if source.adapter else model).requires_grad_(False)


def load_merged(source: Source, placement: Placement, tuned: bool = False) -> PreTrainedModel:
    return merge_adapter(_language_model(source, placement, tuned=tuned, merges=True), source)


def _language_model(source: Source, placement: Placement, **options: bool) -> PreTrainedModel:
    source.require_a_decoder()
    model, new_weights = load_weights(language_model_class(source.config()), source, placement, **options)
    is_classifier = any("Classification" in name for name in model.config.architectures or ())
    if new_weights or is_classifier or model.get_output_embeddings() is None:
        raise UserError(f"{source.key}={source.top} is not a whole causal language model. Give one, such as gpt2.")
    return model
