"""Models that give a whole text a score: the reward stage's, and any sequence classifier."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModel, AutoModelForSequenceClassification, PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

from ppo_lightning.budget import Budget
from ppo_lightning.config.groups import AdapterSettings, LoraSettings
from ppo_lightning.errors import UserError
from ppo_lightning.fast_paths import Status, checked, is_close
from ppo_lightning.models.adapters import add_lora, merge_adapter
from ppo_lightning.models.loading import Placement, load_weights
from ppo_lightning.pretrained import Source
from ppo_lightning.sequences import PASS_COST, Rows, padded_groups
from ppo_lightning.transfers import upload

CARD_FILE = "reward_model.json"
HEAD_FILE = "head.safetensors"
CARD_VERSION = 1


@dataclass
class RewardCard:
    """What a reward model's folder records beside its weights."""

    head: str
    mean: float
    std: float
    text_format: dict[str, Any]
    format_version: int = CARD_VERSION

    @classmethod
    def read(cls, source: Source) -> "RewardCard | None":
        if (path := source.file(CARD_FILE)) is None:
            return None
        fields = json.loads(path.read_bytes())
        if fields["format_version"] > CARD_VERSION:
            raise UserError(f"{path} has format {fields['format_version']}, from a later release. Upgrade to read it.")
        return cls(**fields)

    def write(self, folder: Path) -> None:
        (folder / CARD_FILE).write_text(json.dumps(vars(self), indent=2) + "\n", encoding="utf-8")


class Scorer(nn.Module):
    """A sequence classifier or, with a two-layer `head`, a frozen backbone under it."""

    mean: Tensor
    std: Tensor

    def __init__(self, model: PreTrainedModel | PeftModel, budget: Budget, head: nn.Module | None = None) -> None:
        super().__init__()
        self.model, self.head, self.budget = model, head, budget
        self.needs_mask = True
        self.register_buffer("mean", torch.zeros(()))
        self.register_buffer("std", torch.ones(()))

    def micro_batches(self, lengths: Sequence[int]) -> list[list[int]]:
        return padded_groups(lengths, self.budget.max_tokens, PASS_COST)

    def forward(self, rows: Rows, segments: Rows | None = None, one_pass: bool = False) -> Tensor:
        """Return float32 outputs, [rows, labels], from passes of like lengths. `segments` are a pair's token types."""
        lengths = [len(row) for row in rows]

        def score() -> Tensor:
            groups = [[*range(len(rows))]] if one_pass else self.micro_batches(lengths)
            outputs = torch.cat(
                [self._outputs([rows[i] for i in own], segments and [segments[i] for i in own]) for own in groups]
            )
            order = torch.tensor([index for group in groups for index in group]).argsort()
            return outputs[upload(order, outputs.device)].float()

        if torch.is_grad_enabled():
            return score()  # An update repeats itself as a whole.
        return self.budget.retrying("scoring", score, partial(self.budget.halve_tokens, lengths))

    @torch.no_grad()
    def try_without_mask(self) -> Status:
        """Leave the padding unmasked from now on, if no token looks ahead at it. A mask rules out flash attention."""
        if is_encoder(config := self.model.config) or config.is_encoder_decoder:
            return "the model is not causal"
        backbone = (self.model.get_base_model() if isinstance(self.model, PeftModel) else self.model).base_model

        def first_state(second_token: int) -> Tensor:
            return backbone(input_ids=upload([[1, second_token]], self.model.device)).last_hidden_state[0, 0]

        status = checked(lambda: is_close(first_state(0), first_state(1), is_float32=True))
        self.needs_mask = status is not True
        return status

    def _outputs(self, rows: Rows, segments: Rows | None) -> Tensor:
        config, device = self.model.config.get_text_config(), self.model.device
        stated_pad = getattr(config, "pad_token_id", None)
        # A causal classifier reads the last token that is not its pad. With no pad, that must be each row's last.
        pad = min(set(range(len(rows) + 1)) - {row[-1] for row in rows}) if stated_pad is None else stated_pad
        ids, types = _padded(rows, pad, device), {"token_type_ids": _padded(segments, 0, device)} if segments else {}
        lengths = upload([len(row) for row in rows], device)
        mask = (torch.arange(ids.shape[1], device=device) < lengths[:, None]).long()
        config.pad_token_id = pad
        try:
            output = self.model(
                input_ids=ids, attention_mask=mask if self.needs_mask else torch.ones_like(mask), **types
            )
        finally:
            config.pad_token_id = stated_pad
        if self.head is None:
            return output.logits
        hidden = output.last_hidden_state.float()
        if is_encoder(config):
            return self.head((hidden * mask[..., None]).sum(1) / lengths[:, None])
        return self.head(hidden[torch.arange(len(rows), device=device), lengths - 1])


def new_scorer(source: Source, adapter: AdapterSettings, head: str, placement: Placement, pad: int | None) -> Scorer:
    """Return a reward model to train, with one output, on the backbone of `source`."""
    if head == "mlp":
        model = load_backbone(source, placement).requires_grad_(False)
        return Scorer(model, placement.budget, _two_layers(model))
    is_lora = isinstance(adapter, LoraSettings)
    model, new_weights = _classifier(source, placement, tuned=not is_lora, num_labels=1, ignore_mismatched_sizes=True)
    if getattr(model.config, "pad_token_id", None) is None:
        model.config.pad_token_id = pad  # Without one, transformers cannot score a batch with the export.
    heads = [name for name, child in model.named_children() if child is not model.base_model and [*child.parameters()]]
    for name, weight in model.named_parameters():
        # A causal backbone's states are large, so a random single-layer head would start with scores far from 0.
        if name in new_weights and name == "score.weight":
            nn.init.zeros_(weight)
    if not isinstance(adapter, LoraSettings):
        return Scorer(placement.unfreeze(model), placement.budget)
    if any(".pooler." in name for name in new_weights):
        heads.append("pooler")
    return Scorer(add_lora(model, adapter, "SEQ_CLS", heads), placement.budget)


def load_scorer(source: Source, card: RewardCard | None, placement: Placement) -> Scorer:
    """Return a trained scorer, frozen."""
    if card and card.head == "mlp":
        head = _two_layers(model := load_backbone(source, placement))
        head.load_state_dict(load_file(str(source.file(HEAD_FILE))))
        return Scorer(model, placement.budget, head).requires_grad_(False)
    options = {"num_labels": 1, "ignore_mismatched_sizes": True} if source.adapter and _has_one_output(source) else {}
    model, new_weights = _classifier(source, placement, **options)
    if new_weights and not _adapts_classifier(source):
        raise UserError(
            f"{source.key}={source.top} has no trained scoring head (it lacks {min(new_weights)}), so its scores would "
            "be random. Give a sequence classifier, or train one with stage=reward."
        )
    if card and getattr(model.config, "pad_token_id", None) is None:
        model.config.pad_token_id = padding_id(source.tokenizer())
    return Scorer(model, placement.budget).requires_grad_(False)


def is_encoder(config: Any) -> bool:
    return config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES


def state_width(model: PreTrainedModel) -> int:
    width = model.get_input_embeddings().embedding_dim
    return getattr(model.config, "word_embed_proj_dim", None) or getattr(model.config, "hidden_size", width)


def padding_id(tokenizer: Any) -> int | None:
    return tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id


def _padded(rows: Rows, pad: int, device: torch.device) -> Tensor:
    return upload(pad_sequence([torch.tensor(list(row)) for row in rows], batch_first=True, padding_value=pad), device)


def _classifier(source: Source, placement: Placement, **options: Any) -> tuple[PreTrainedModel, set[str]]:
    model, new_weights = load_weights(AutoModelForSequenceClassification, source, placement, merges=True, **options)
    if _adapts_classifier(source):
        return merge_adapter(model, source), set()
    return _with_lm_adapter(model, source), new_weights


def load_backbone(source: Source, placement: Placement) -> PreTrainedModel:
    if source.adapter:
        return _classifier(source, placement, num_labels=1, ignore_mismatched_sizes=True)[0].base_model
    return load_weights(AutoModel, source, placement)[0]


def _with_lm_adapter(model: PreTrainedModel, source: Source) -> PreTrainedModel:
    """Merge a language model's adapter into a classifier. Their blocks have the same names."""
    if source.adapter is None:
        return model
    # peft's wrapper for language models asks for this, and a classifier has none.
    model.prepare_inputs_for_generation = None
    return merge_adapter(model, source)


def _adapts_classifier(source: Source) -> bool:
    config = source.file("adapter_config.json") if source.adapter else None
    return config is not None and json.loads(config.read_bytes()).get("task_type") == "SEQ_CLS"


def _has_one_output(source: Source) -> bool:
    weights = load_file(str(source.file("adapter_model.safetensors")))
    return any(
        name.endswith(".weight") and "lora_" not in name and len(weight) == 1 for name, weight in weights.items()
    )


def _two_layers(model: PreTrainedModel) -> nn.Module:
    width = state_width(model)
    return nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.GELU(), nn.Linear(width, 1)).to(model.device)
