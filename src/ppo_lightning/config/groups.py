"""The groups of settings that several stages and commands share."""

from dataclasses import field
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, field_validator

from ppo_lightning.config.base import Count, Natural, NonNegative, Positive, Share, settings

Strings = Annotated[
    list[Annotated[str, Field(min_length=1)]], BeforeValidator(lambda v: [v] if isinstance(v, str) else v)
]


@settings
class ModelSettings:
    name: str = "distilbert/distilgpt2"
    """A Hub id, a model folder, an adapter folder or an earlier run's folder."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """Of the frozen weights; trained ones are float32. `auto` follows the precision on a GPU, else float32."""

    @field_validator("dtype", mode="before")
    @classmethod
    def _accept_short_names(cls, dtype: Any) -> Any:
        return {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16", "None": "auto"}.get(str(dtype), dtype)


@settings
class NoAdapter:
    kind: Literal["none"] = "none"
    """Train every weight."""


@settings
class LoraSettings:
    kind: Literal["lora"] = "lora"
    """Train low-rank updates over frozen weights."""
    r: Count | None = None
    """The rank. `null` is 16, or that of the adapter which training continues."""
    alpha: Positive | None = None
    """Updates are scaled by alpha / r. `null` is twice the rank."""
    target_modules: Strings | None = None
    """Names of the linear layers to adapt. `null` is all of those inside the transformer's blocks."""
    layers: Count | None = None
    """Adapt only the top N blocks. `null` is all."""


AdapterSettings = Annotated[NoAdapter | LoraSettings, Field(discriminator="kind")]


@settings
class Columns:
    prompt: str | None = None
    """The prompt's column, where it is not recognised. In all columns, dots reach nested fields."""
    completion: str | None = None
    """The completion's column."""
    score: str | None = None
    """The score's column."""
    chosen: str | None = None
    """The column of a pair's better side."""
    rejected: str | None = None
    """The column of a pair's worse side."""


@settings
class Roles:
    user: str | None = None
    """The speaker whom the model answers, where the data does not say `user` or `human`."""
    assistant: str | None = None
    """The speaker whom the model plays, where the data does not say `assistant`, `gpt`, `bot` or `model`."""


@settings
class DataSettings:
    train: str | None = None
    """A file, a folder or a Hub data set (`owner/name`, or `owner/name:split`)."""
    val: str | None = None
    """Validation data, used as given. `null` holds out a seeded share of the prompts in `data.train`."""
    val_size: Natural | None = None
    """Prompts to hold out without `data.val`. `null` is a tenth, up to 64 in PPO and 500 otherwise."""
    subset: str | None = None
    """The configuration of a Hub data set that has several."""
    columns: Columns = field(default_factory=Columns)
    roles: Roles = field(default_factory=Roles)
    template: str | None = None
    """Jinja text, or a file of it, that builds the prompt from a row."""
    chat_template: Literal["auto", True, False] = "auto"
    """Whether a prompt is a user's turn in a chat. `auto`: if the tokenizer has a template or the data is a chat."""
    max_length: Annotated[int, Field(ge=4)] | None = None
    """Tokens in a supervised row, or in a prompt to sample from. `null` cuts only to fit the model's context."""


@settings
class HardwareSettings:
    accelerator: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    """The kind of device. `auto` takes the best one present."""
    devices: Literal[1] = 1
    """How many devices. Training runs on one."""
    precision: Literal["auto", "32-true", "bf16-mixed", "16-mixed"] = "auto"
    """Lightning's precision; `fp32`, `bf16` and `fp16` are short for these. `auto` is mixed on CUDA, else fp32."""
    max_tokens: Count | None = None
    """Tokens in a forward pass; a longer sequence runs alone. `null` is 512 on a CPU and 4096 on a GPU."""
    max_rows: Count = 64
    """Completions decoded at once, which bounds the KV cache."""
    activation_checkpointing: bool = False
    """Recompute each block in the backward pass, in place of keeping its activations."""

    @field_validator("precision", mode="before")
    @classmethod
    def _accept_short_names(cls, precision: Any) -> Any:
        short = {"32": "32-true", "fp32": "32-true", "bf16": "bf16-mixed", "16": "16-mixed", "fp16": "16-mixed"}
        return short.get(str(precision), precision)


@settings
class SamplingSettings:
    max_new_tokens: Count = 64
    """The longest completion, in tokens."""
    temperature: NonNegative = 1.0
    """Divides the logits. 0 takes the likeliest token, and is refused in PPO."""
    stop: Strings = field(default_factory=list)
    """Strings that end a completion. They are left out of its text."""
    stop_at_eos: bool = True
    """With `false`, EOS is an ordinary token."""


@settings
class OptimSettings:
    lr: NonNegative | None = None
    """AdamW's learning rate. `null` chooses one by stage, adapter and model width."""
    warmup_steps: Natural = 0
    """Steps over which the rate rises to `lr`. The first step is already above 0."""
    decay_steps: Count | None = None
    """Steps after warm-up over which the rate falls linearly. `null` keeps it constant."""
    final_lr_share: Share = 0.1
    """The share of `lr` at which the decay ends and stays."""
    betas: tuple[Annotated[float, Field(ge=0, lt=1)], Annotated[float, Field(ge=0, lt=1)]] = (0.9, 0.999)
    """AdamW's averaging rates."""
    weight_decay: NonNegative = 0.0
    """AdamW's decoupled weight decay."""
    max_grad_norm: Positive | None = 1.0
    """Gradients are clipped to this norm. `null` does not clip."""
