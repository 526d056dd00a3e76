"""Making a saved model mean the same to transformers 4.57, Ollama and llama.cpp as it does to transformers 5.

The older loaders silently use a default for a key that transformers 5 has renamed, so both names are written.
"""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from transformers import CONFIG_MAPPING, PreTrainedTokenizerBase

from ppo_lightning.text.formatter import Formatter

VOCABULARIES = (
    *("tokenizer.model*", "spiece.model", "spm.model", "sentencepiece*.model"),
    *("*.tiktoken", "tekken.json", "vocab.json", "vocab.txt", "merges.txt"),
)
OTHER_FILES = ("*processor_config.json", "LICENSE*", "LICENCE*", "NOTICE*", "USE_POLICY*")
"""A base model's folder may hold private files, so only these and its vocabularies are copied."""
LOCAL_ROPE_KEYS = {
    "gemma3_text": ("rope_theta", "rope_local_base_freq"),
    "gemma3n_text": ("rope_theta", "rope_local_base_freq"),
    "modernbert": ("global_rope_theta", "local_rope_theta"),
    "modernbert-decoder": ("global_rope_theta", "local_rope_theta"),
    "olmo3": ("rope_theta", None),
}
"""For families with separate RoPEs for global and local layers, the keys that transformers 4 uses for their bases."""
EARLIER_LAYER_TYPES = {"linear_attention": "mamba", "full_attention": "attention"}
"""transformers 5 reads these names too."""


def make_portable(folder: Path, formatter: Formatter, base: str) -> None:
    if (folder / "config.json").exists():
        with _edited(folder / "config.json") as config:
            _add_earlier_keys(config)
    if (folder / "tokenizer.json").exists():
        with _edited(folder / "tokenizer_config.json") as config:
            _in_both_forms(config, formatter)
    origins = [formatter.tokenizer.name_or_path]
    # An adapter's tokenizer is its base's, though other trainers save it without these files.
    if Path(origins[0], "adapter_config.json").exists():
        origins.append(base)
    for origin in origins:
        _copy_missing(origin, folder, (*VOCABULARIES, *OTHER_FILES))


@contextmanager
def _edited(path: Path) -> Iterator[dict[str, Any]]:
    values = json.loads(path.read_bytes(), object_hook=_with_plain_floats)
    yield values
    path.write_text(json.dumps(values, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def _with_plain_floats(value: dict[str, Any]) -> Any:
    """transformers 5 writes infinity as an object, as in Mamba 2's config. Both versions read a bare `Infinity`."""
    return float(value["__float__"]) if value.keys() == {"__float__"} else value


def _add_earlier_keys(config: dict[str, Any]) -> None:
    for inner in config.values():
        if isinstance(inner, dict) and "model_type" in inner:
            _add_earlier_keys(inner)
    if config.get("dtype"):
        config["torch_dtype"] = config["dtype"]
    model_type = config.get("model_type")
    if model_type not in CONFIG_MAPPING:
        return
    if config.get("rope_parameters"):
        config |= _earlier_rope_keys(config["model_type"], config["rope_parameters"])
    if (renamed := CONFIG_MAPPING[model_type].attribute_map.get("num_experts")) in config:
        config["num_experts"] = config[renamed]
    if model_type == "granitemoehybrid" and config.get("layer_types"):
        config["layer_types"] = [EARLIER_LAYER_TYPES.get(kind, kind) for kind in config["layer_types"]]


def _earlier_rope_keys(model_type: str, rope: dict[str, Any]) -> dict[str, Any]:
    base_key, local_key = LOCAL_ROPE_KEYS.get(model_type, ("rope_theta", None))
    keys = {}
    if model_type in LOCAL_ROPE_KEYS:
        if local_key and rope.get("sliding_attention"):
            keys[local_key] = rope["sliding_attention"]["rope_theta"]
        rope = rope.get("full_attention") or {}
    if "rope_theta" not in rope:
        return keys  # The earlier loaders do not know any other family with several RoPEs.
    scaling = dict(rope)
    is_neox = model_type.startswith("gpt_neox")
    keys["rotary_emb_base" if is_neox else base_key] = scaling.pop("rope_theta")
    if share := scaling.pop("partial_rotary_factor", None):
        keys["rotary_pct" if is_neox else "partial_rotary_factor"] = share
    if model_type == "phi3":  # Its config accepts exactly three keys.
        scaling = {"type": scaling["rope_type"]} | {x: scaling[x] for x in ("short_factor", "long_factor") if x in rope}
    return keys | {"rope_scaling": None if rope.get("rope_type", "default") == "default" else scaling}


def _in_both_forms(config: dict[str, Any], formatter: Formatter) -> None:
    tokenizer: PreTrainedTokenizerBase = formatter.tokenizer
    if isinstance(config.get("extra_special_tokens"), list):
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    if named := config.pop("model_specific_special_tokens", None):
        config["extra_special_tokens"] = named
    template = tokenizer.chat_template
    if isinstance(template, dict):
        config["chat_template"] = [{"name": name, "template": text} for name, text in template.items()]
    elif template:
        config["chat_template"] = template
    added = tokenizer.added_tokens_decoder
    config["added_tokens_decoder"] = {str(id_): token.__getstate__() for id_, token in sorted(added.items())}
    config["add_bos_token"] = formatter.opening[:1] == [tokenizer.bos_token_id]
    config["add_eos_token"] = formatter.closing[-1:] == [tokenizer.eos_token_id]
    if "auto_map" not in config:
        # A family's own class would rebuild the tokenizer by that version's rules. This one reads tokenizer.json.
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
        config |= {name: getattr(tokenizer, name) for name in ("model_input_names", "padding_side")}
    for name in [name for name in config if name.endswith(("_file", "_path")) or name in ("is_local", "cache_dir")]:
        del config[name]


def _copy_missing(origin: str, folder: Path, patterns: tuple[str, ...]) -> None:
    if origin and not Path(origin).is_dir():
        # Without a network, the files that are cached will do.
        for is_offline in (False, True):
            with suppress(Exception):
                origin = snapshot_download(origin, allow_patterns=[*patterns], local_files_only=is_offline)
                break
    for file in (file for pattern in patterns if origin for file in Path(origin).glob(pattern)):
        if file.is_file() and not (folder / file.name).exists():
            shutil.copyfile(file, folder / file.name)
