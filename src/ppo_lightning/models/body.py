"""Running a causal transformer below its head: whole sequences without padding, or cached steps."""

import inspect
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel
from transformers.cache_utils import DynamicCache, DynamicLayer

from ppo_lightning.models.attention import LENGTHS
from ppo_lightning.sequences import Tokens, packed_groups, padded_groups

CACHE_NAMES = ("cache", "past_key_values", "cache_params")
"""transformers 5.27 renamed the second to the first. State-space models use the third."""


class Body:
    """Turns token ids into hidden states. It owns no weights."""

    def __init__(self, model: PreTrainedModel, max_tokens: int) -> None:
        self.model = model.base_model
        arguments = inspect.signature(self.model.forward).parameters
        self._cache_name = next((name for name in CACHE_NAMES if name in arguments), CACHE_NAMES[0])
        self._takes_positions = "position_ids" in arguments
        self.max_tokens = max_tokens
        self.prefix: nn.Embedding | None = None
        """A soft prompt. Its tokens have the ids from minus its length to -1."""
        self._context = getattr(model.config.get_text_config(), "max_position_embeddings", None) or max_tokens
        self._takes_lengths = any(argument.kind is argument.VAR_KEYWORD for argument in arguments.values())
        self.packs = self.has_plain_cache = False

    @torch.no_grad()
    def try_fast_paths(self) -> None:
        if self._takes_positions:
            self.packs = self._packing_is_exact()
            one = torch.ones(1, 1, dtype=torch.long, device=self.model.device)
            _, cache = self.step(one, one, None)
            is_plain = (
                type(layer) is DynamicLayer and layer.get_seq_length() == 1 for layer in getattr(cache, "layers", ())
            )
            self.has_plain_cache = type(cache) is DynamicCache and all(is_plain)

    def prefixed(self, ids: Sequence[int]) -> Sequence[int]:
        return ids if self.prefix is None else [*range(-self.prefix.num_embeddings, 0), *ids]

    def micro_batches(self, sequences: Sequence[Tokens]) -> list[list[int]]:
        """Return the rows that go through `states` together."""
        lengths = [len(self.prefixed(sequence.ids)) - 1 for sequence in sequences]
        if self.packs:
            return packed_groups(lengths, min(self.max_tokens, self._context))
        return padded_groups(lengths, self.max_tokens)

    def states(self, sequences: Sequence[Tokens]) -> Tensor:
        """Return the hidden states from which the tokens in the sequences' spans are predicted: [tokens, width]."""
        # A token is predicted from the state before it, so the last token need not be fed.
        rows = [self.prefixed(sequence.ids[:-1]) for sequence in sequences]
        places: list[int] = []
        for sequence, row_end in zip(sequences, accumulate(map(len, rows)), strict=True):
            offset = row_end - len(sequence.ids)
            places += [place for start, end in sequence.spans for place in range(offset + start, offset + end)]
        return self.hidden(rows)[places]

    def hidden(self, rows: Sequence[Sequence[int]]) -> Tensor:
        """Return the hidden states of all tokens of `rows`, end to end: [tokens, width]."""
        return self._packed(rows) if self.packs else self._padded(rows)

    def step(self, ids: Tensor, mask: Tensor, cache: Any) -> tuple[Tensor, Any]:
        """Feed `ids` [rows, new] after `cache`. Return the last hidden states [rows, width], and the longer cache.

        `mask` [rows, cached + new] is 0 on the left padding.
        """
        inputs = {**self._inputs(ids), "attention_mask": mask, self._cache_name: cache}
        if self._takes_positions:
            inputs["position_ids"] = (mask.cumsum(1)[:, -ids.shape[1] :] - 1).clamp(min=0)
        output = self.model(**inputs, use_cache=True)
        return output.last_hidden_state[:, -1], next(output[name] for name in CACHE_NAMES if name in output)

    def _inputs(self, ids: Tensor) -> dict[str, Tensor]:
        # peft's own forward pass would drop the positions, and put the soft prompt before every cached step.
        if self.prefix is None:
            return {"input_ids": ids}
        words = self.model.get_input_embeddings()(ids.clamp(min=0))
        soft = self.prefix(ids.clamp(max=-1) + self.prefix.num_embeddings).to(words.dtype)
        return {"inputs_embeds": soft.where(ids[..., None] < 0, words)}

    def _packed(self, rows: Sequence[Sequence[int]]) -> Tensor:
        # transformers keeps sequences apart where positions restart, but only with no mask and no cache.
        ids = torch.tensor([[token for row in rows for token in row]], device=self.model.device)
        positions = torch.cat([torch.arange(len(row)) for row in rows])[None].to(ids.device)
        lengths = {LENGTHS: [len(row) for row in rows]} if self._takes_lengths and ids.is_cpu else {}
        return self.model(**self._inputs(ids), **lengths, position_ids=positions, use_cache=False).last_hidden_state[0]

    def _padded(self, rows: Sequence[Sequence[int]]) -> Tensor:
        # Padding on the right needs no mask: no real token looks that way.
        ids = pad_sequence([torch.tensor(list(row)) for row in rows], batch_first=True).to(self.model.device)
        hidden = self.model(**self._inputs(ids), use_cache=False).last_hidden_state
        return torch.cat([states[: len(row)] for states, row in zip(hidden, rows, strict=True)])

    def _packing_is_exact(self) -> bool:
        """Try it, since an architecture that ignores the borders between packed sequences does so silently."""
        row = [1, 0]
        alone = self._padded([row]).float()
        first, second = (self._packed([before, row])[-len(row) :].float() for before in ([1, 1], [0, 1]))
        size = alone.abs().max()
        return bool((first - second).abs().max() <= 1e-6 * size and (first - alone).abs().max() <= 0.05 * size)
