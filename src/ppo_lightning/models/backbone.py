"""Running a causal transformer below its head: whole sequences without padding, or cached steps."""

import inspect
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel
from transformers.cache_utils import DynamicCache, DynamicLayer

from ppo_lightning.kernels.attention import TREE
from ppo_lightning.kernels.tree import Tree
from ppo_lightning.sequences import Rows, Tokens, packed_groups, padded_groups, sharing_groups

CACHE_NAMES = ("cache", "past_key_values", "cache_params")
"""transformers 5.27 renamed the second to the first. State-space models use the third."""


class Backbone:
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
        self.packs = self.has_plain_cache = self._trees_are_exact = False

    @torch.no_grad()
    def try_fast_paths(self) -> None:
        if self._takes_positions:
            self.packs = self._is_exact(self._end_to_end, [[1, 1], [0, 1], [1, 0]])
            one = torch.ones(1, 1, dtype=torch.long, device=self.model.device)
            _, cache = self.step(one, one, None)
            is_plain = (
                type(layer) is DynamicLayer and layer.get_seq_length() == 1 for layer in getattr(cache, "layers", ())
            )
            self.has_plain_cache = type(cache) is DynamicCache and all(is_plain)
            # A mask of ours would take the place of a sliding window, which shows in the kind of cache.
            if self.has_plain_cache and self.model.is_backend_compatible():
                is_sdpa = self.model.config._attn_implementation == "sdpa"
                self._trees_are_exact = is_sdpa and self._is_exact(self._as_tree, [[1, 0, 0], [1, 0, 1], [1, 1, 0]])

    @property
    def takes_trees(self) -> bool:
        """Whether rows that begin alike can go through as one `Tree`."""
        return self.packs and self.has_plain_cache and self._trees_are_exact

    def prefixed(self, ids: Sequence[int]) -> Sequence[int]:
        return ids if self.prefix is None else [*range(-self.prefix.num_embeddings, 0), *ids]

    def micro_batches(self, sequences: Sequence[Tokens]) -> list[list[int]]:
        """Return the rows that go through `states` together."""
        return self.groups([self.prefixed(sequence.ids[:-1]) for sequence in sequences])

    def groups(self, rows: Rows) -> list[list[int]]:
        """Return the rows that go through `hidden` together."""
        if self.takes_trees:
            return sharing_groups(rows, self.max_tokens)
        lengths = [len(row) for row in rows]
        if self.packs:
            # Attention that is not sdpa may slice its causal mask from a buffer as long as the context.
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

    def hidden(self, rows: Rows) -> Tensor:
        """Return the hidden states of all tokens of `rows`, end to end: [tokens, width]."""
        return self._as_tree(rows) if self.takes_trees else self._end_to_end(rows) if self.packs else self._padded(rows)

    def feed(self, tree: Tree, use_cache: bool = False) -> tuple[Tensor, Any]:
        """Return the hidden states of the tree's tokens, [tokens, width], and if asked their cache."""
        ids, positions = (torch.tensor([values], device=self.model.device) for values in (tree.ids, tree.positions))
        inputs = {**self._inputs(ids), "position_ids": positions, "attention_mask": tree.mask, TREE: tree}
        output = self.model(**inputs, use_cache=use_cache)
        return output.last_hidden_state[0], _cache_of(output) if use_cache else None

    def step(self, ids: Tensor, mask: Tensor, cache: Any) -> tuple[Tensor, Any]:
        """Feed `ids` [rows, new] after `cache`. Return the last hidden states [rows, width], and the longer cache.

        `mask` [rows, cached + new] is 0 on the left padding.
        """
        inputs = {**self._inputs(ids), "attention_mask": mask, self._cache_name: cache}
        if self._takes_positions:
            inputs["position_ids"] = (mask.cumsum(1)[:, -ids.shape[1] :] - 1).clamp(min=0)
        output = self.model(**inputs, use_cache=True)
        return output.last_hidden_state[:, -1], _cache_of(output)

    def _inputs(self, ids: Tensor) -> dict[str, Tensor]:
        # peft's own forward pass would drop the positions, and put the soft prompt before every cached step.
        if self.prefix is None:
            return {"input_ids": ids}
        words = self.model.get_input_embeddings()(ids.clamp(min=0))
        soft = self.prefix(ids.clamp(max=-1) + self.prefix.num_embeddings).to(words.dtype)
        return {"inputs_embeds": soft.where(ids[..., None] < 0, words)}

    def _as_tree(self, rows: Rows) -> Tensor:
        tree = Tree(rows, self.model.device)
        places = torch.tensor([place for row in tree.places for place in row], device=tree.device)
        return self.feed(tree)[0].index_select(0, places)  # Plain indexing adds gradients up in no fixed order.

    def _end_to_end(self, rows: Rows) -> Tensor:
        # transformers keeps sequences apart where positions restart, but only with no mask and no cache.
        ids = torch.tensor([[token for row in rows for token in row]], device=self.model.device)
        positions = torch.cat([torch.arange(len(row)) for row in rows])[None].to(ids.device)
        return self.model(**self._inputs(ids), position_ids=positions, use_cache=False).last_hidden_state[0]

    def _padded(self, rows: Rows) -> Tensor:
        # Padding on the right needs no mask: no real token looks that way.
        ids = pad_sequence([torch.tensor(list(row)) for row in rows], batch_first=True).to(self.model.device)
        hidden = self.model(**self._inputs(ids), use_cache=False).last_hidden_state
        return torch.cat([states[: len(row)] for states, row in zip(hidden, rows, strict=True)])

    def _is_exact(self, hidden: Callable[[Rows], Tensor], rows: Rows) -> bool:
        """Try the last of three rows after each of the others, since a model that mixes rows up does so silently."""
        *others, row = rows
        alone = self._padded([row]).float()
        first, second = (hidden([other, row])[-len(row) :].float() for other in others)
        size = alone.abs().max()
        return bool((first - second).abs().max() <= 1e-6 * size and (first - alone).abs().max() <= 0.05 * size)


def _cache_of(output: Any) -> Any:
    return next((output[name] for name in CACHE_NAMES if name in output), None)
