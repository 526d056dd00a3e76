"""Finding what a model name stands for, and loading its config and tokenizer, with errors that name the cure."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.errors import GatedRepoError
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.utils import cached_file

from ppo_lightning.config.groups import ModelSettings
from ppo_lightning.config.rewards import ModelTerm
from ppo_lightning.errors import UserError, first_line
from ppo_lightning.origins import as_it_was

# These count positions from 2, so their context is that much shorter than their table of positions.
OFFSET_POSITIONS = {"camembert", "longformer", "mpnet", "roberta", "xlm-roberta"}


@dataclass(frozen=True)
class Source:
    """A model's whereabouts: full weights and, perhaps, an adapter over them."""

    key: str
    """The setting that named it, for messages."""
    base: str
    adapter: str | None = None
    trusted: bool = False
    """Whether its own code may run."""
    soft_tokens: int = 0
    """How much of the context a soft prompt takes."""
    model: Any = None
    own_tokenizer: Any = None
    """With `model`: what the user has loaded, in place of the files of `base`."""

    @classmethod
    def of(cls, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase | None) -> "Source":
        if hasattr(model, "peft_config"):
            raise UserError("The model has an adapter. Save it and give its folder as model.name, or merge it first.")
        if tokenizer is None and not model.name_or_path:
            raise UserError("The model has no name by which to find its tokenizer. Pass tokenizer= as well.")
        tokenizer = deepcopy(tokenizer) if tokenizer else cls("model", model.name_or_path).tokenizer()
        name = model.name_or_path
        return cls(
            "model",
            str(Path(name).resolve()) if name and Path(name).is_dir() else name,
            model=model,
            own_tokenizer=tokenizer,
        )

    @property
    def top(self) -> str:
        return self.adapter or self.base

    def file(self, name: str) -> Path | None:
        """Return one of the model's own files, or None if it has none of that name."""
        if self.model is not None:
            return None
        with self.loading():
            found = cached_file(self.top, name, _raise_exceptions_for_missing_entries=False)
        return Path(found) if found else None

    def meta_model(self, auto_class: Any = None) -> PreTrainedModel:
        """Return the model's shape, without any weights. By default it has the LM head that it was saved with."""
        config = self.config()
        is_lm = any(name.endswith(("CausalLM", "LMHeadModel")) for name in config.architectures or ())
        with self.loading(), torch.device("meta"):
            auto_class = auto_class or (AutoModelForCausalLM if is_lm else AutoModel)
            return auto_class.from_config(config, trust_remote_code=self.trusted)

    def config(self) -> PreTrainedConfig:
        if self.model is not None:
            return deepcopy(self.model.config)
        with self.loading():
            return AutoConfig.from_pretrained(self.base, trust_remote_code=self.trusted)

    def context(self) -> int | None:
        """Return the most tokens that the model can see, or None if it states no limit."""
        config = self.config().get_text_config()
        positions = getattr(config, "max_position_embeddings", None)
        return positions and positions - self.soft_tokens - 2 * (config.model_type in OFFSET_POSITIONS)

    def tokenizer(self) -> PreTrainedTokenizerBase:
        if self.own_tokenizer is not None:
            return self.own_tokenizer
        name = self.top if self.file("tokenizer_config.json") else self.base
        with self.loading():
            tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=self.trusted)
        # Given a folder without tokenizer files, transformers makes up a tokenizer that knows only special tokens.
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise UserError(f"{self.key}={name} has no tokenizer. Save one there with tokenizer.save_pretrained.")
        if tokenizer.eos_token is None and (stated := [id_ for id_ in self.eos_ids() if id_ < len(tokenizer)]):
            tokenizer.eos_token = tokenizer.convert_ids_to_tokens(min(stated))  # Galactica's names none itself.
        return tokenizer

    def eos_ids(self) -> set[int]:
        """Return the ids that the model's configs call EOS. No other generation default is ever read."""
        stated = [getattr(self.config().get_text_config(), "eos_token_id", None)]
        with suppress(OSError):
            defaults = self.model.generation_config if self.model else GenerationConfig.from_pretrained(self.base)
            stated.append(defaults.eos_token_id)
        return {id_ for ids in stated if ids is not None for id_ in (ids if isinstance(ids, list) else [ids])}

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Turn a library's failure to fetch or read this model into a `UserError`."""
        try:
            yield
        except UserError:
            raise
        except Exception as error:
            raise UserError(f"Cannot load {self.key}={self.top}: {self._explain(error)}") from error

    def _explain(self, error: Exception) -> str:
        if isinstance(error.__cause__ or error, GatedRepoError):
            return "it is gated. Accept its licence on huggingface.co, and set HF_TOKEN to a token of that account."
        if "trust_remote_code" in str(error):
            key = "reward" if self.key == "reward.name" else "model"
            return f"it comes with its own code. Read that, and set {key}.trust_remote_code=true if you trust it."
        if Path(self.top).is_dir():
            return f"{first_line(error)}\nGive a complete folder, as save_pretrained or a finished run writes it."
        return (
            f"it is no folder here, and the Hub did not give it ({first_line(error)})\n"
            f"Check the name and the network, set HF_TOKEN if the model is gated or private, "
            f"or download it elsewhere and set {self.key} to its folder."
        )


def locate_model(settings: ModelSettings | ModelTerm, group: str = "model") -> Source:
    return locate(settings.name, f"{group}.name", settings.trust_remote_code)


def locate(name: str, key: str = "model.name", trusted: bool = False) -> Source:
    """Resolve a Hub id, a model folder, an adapter folder or a run folder."""
    folder = Path(name).expanduser()
    if (folder / "config.yaml").is_file() and not (folder / "config.json").is_file():
        if not (folder / "model").is_dir():
            raise UserError(f"{key}={name} is a run with no model yet. Resume it, or use `ppo-export run={name}`.")
        folder /= "model"
    if folder.is_dir():
        name = str(folder.resolve())
    elif folder.exists() or name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise UserError(f"{key}={name} is not a folder. Give a model's or a run's folder, or a Hub id.")
    source = Source(key, name, trusted=trusted)
    if adapter_config := source.file("adapter_config.json"):
        adapter = json.loads(adapter_config.read_bytes())
        base = as_it_was(adapter["base_model_name_or_path"], name)
        return Source(key, base, name, trusted, adapter.get("num_virtual_tokens") or 0)
    return source
