"""The whole config of each stage: all that its LightningModule and the DataModule need."""

from collections.abc import Iterator, Mapping
from dataclasses import field
from math import ceil
from typing import Any, ClassVar, Literal, Self

from pydantic import model_validator
from pydantic_core import ArgsKwargs

from ppo_lightning.config.base import Count, Natural, NonNegative, Positive, settings
from ppo_lightning.config.engines import BuiltinSettings, EngineSettings, check_engine
from ppo_lightning.config.envs import EnvSettings, NoEnvironment
from ppo_lightning.config.groups import (
    AdapterSettings,
    DataSettings,
    HardwareSettings,
    LoraSettings,
    ModelSettings,
    NoAdapter,
    OptimSettings,
    PromptSettings,
    SamplingSettings,
)
from ppo_lightning.config.ppo import CriticSettings, MixSettings, PPOSettings, SharedCritic
from ppo_lightning.config.rewards import NoReward, RewardErrorSettings, RewardSettings, SentimentReward

FORMAT_VERSION = 1
"""Of run folders and checkpoints."""

USUAL_KL_COEF, USUAL_IMPORTANCE_CAP = 0.04, 2.0
NEW_LORA_BOOST, LORA_DECAY_STEPS = 10 / 3, 100
"""PPO's rate for LoRA starts high and falls, which lets the KL penalty undo the changes that have earned nothing."""

TUNED_WIDTH = 768
"""The model width that the default learning rates suit. Wider models get less, in proportion."""


@settings
class StageConfig:
    stage: str
    seed: Natural = 0
    """Decides new weights, the split, the order of the data and every sample."""
    allow_changes: bool = False
    """Resume although the data, the frozen weights or a setting of the algorithm differs from the checkpoint's."""
    model: ModelSettings = field(default_factory=ModelSettings)
    adapter: AdapterSettings = field(default_factory=NoAdapter)
    data: DataSettings = field(default_factory=DataSettings)
    optim: OptimSettings = field(default_factory=OptimSettings)
    hardware: HardwareSettings = field(default_factory=HardwareSettings)

    default_rates: ClassVar[dict[str, float]]
    default_betas: ClassVar[tuple[float, float]] = (0.9, 0.999)
    most_held_out: ClassVar[int] = 500
    reads_scores: ClassVar[bool] = False
    does_sample: ClassVar[bool] = True

    @property
    def rows_a_step(self) -> int:
        raise NotImplementedError

    def learning_rate(self, width: int) -> float:
        if self.optim.lr is not None:
            return self.optim.lr
        return self.default_rate(self.adapter.kind, width)

    def default_rate(self, adapter: str, width: int) -> float:
        return self.default_rates[adapter] * min(1, TUNED_WIDTH / width)

    @property
    def decay_steps(self) -> int | None:
        return self.optim.decay_steps

    def keep_choices_of(self, saved: Mapping[str, Any]) -> None:
        """Give what is left at null the value with which a run began, since a later release may choose otherwise."""
        if self.optim.lr is None:
            self.optim.lr = saved["optim"]["lr"]
            self.optim.decay_steps = self.optim.decay_steps or saved["optim"]["decay_steps"]

    @property
    def trains_every_weight(self) -> bool:
        return isinstance(self.adapter, NoAdapter)

    def idle_settings(self) -> Iterator[str]:
        """Yield a note for each changed setting that other settings leave without effect."""
        if self.optim.final_lr_share != OptimSettings().final_lr_share and self.decay_steps is None:
            yield "optim.final_lr_share acts only with optim.decay_steps."
        if self.data.val and self.data.val_size is not None:
            yield "data.val_size acts only without data.val."
        if self.data.val and self.data.split_seed is not None:
            yield "data.split_seed acts only without data.val."
        if self.data.score_map and not self.reads_scores:
            yield "data.score_map acts only on the scores that stage=reward trains on."
        # Runs that were stored with the earlier default of max_rows did not choose it.
        for key, unset in {"max_rows": (None, 64), "compile": ("auto",)}.items():
            if not self.does_sample and getattr(self.hardware, key) not in unset:
                yield f"hardware.{key} acts on sampling, of which stage={self.stage} does none."

    @model_validator(mode="after")
    def _check_quantization(self) -> Self:
        if self.model.quantization and self.trains_every_weight:
            raise ValueError(f"model.quantization={self.model.quantization} freezes the weights. Set adapter=lora.")
        if self.model.quantization and self.hardware.strategy == "fsdp":
            raise ValueError("Quantized weights cannot be sharded. Set hardware=ddp, or model.quantization=null.")
        return self


@settings
class SupervisedConfig(StageConfig):
    batch_size: Count = 16
    """Rows in a step."""
    dropout: bool = False
    """Train with the model's own dropout. The result then depends on `hardware.max_tokens`."""

    @property
    def rows_a_step(self) -> int:
        return self.batch_size

    def idle_settings(self) -> Iterator[str]:
        yield from super().idle_settings()
        if self.trains_every_weight and self.model.dtype in ("bfloat16", "float16"):
            yield "model.dtype acts on frozen weights, and adapter=none has none. hardware.precision=bf16 acts on all."

    @model_validator(mode="after")
    def _check_turns(self) -> Self:
        if self.data.every_turn:
            raise ValueError("data.every_turn cuts prompts for stage=ppo, and does nothing here. Remove it.")
        return self


@settings
class SFTSettings:
    loss_on: Literal["completion", "all"] = "completion"
    """`completion` covers the completion or the assistant's turns, with the EOS; `all` covers the prompt too."""
    samples: Natural = 4
    """Completions sampled at each validation, for reading. The logs keep the first `log_samples`."""


@settings
class SFTConfig(SupervisedConfig):
    """Supervised pretraining of the actor."""

    stage: Literal["sft"] = "sft"
    sft: SFTSettings = field(default_factory=SFTSettings)
    sampling: SamplingSettings = field(default_factory=SamplingSettings)

    default_rates: ClassVar[dict[str, float]] = {"none": 5e-5, "lora": 5e-4, "prompt": 1e-2}

    def idle_settings(self) -> Iterator[str]:
        yield from super().idle_settings()
        if not self.sft.samples and self.sampling != SamplingSettings():
            yield "The settings of sampling act only with sft.samples above 0."
        if not self.sft.samples and self.hardware.compile != "auto":
            yield "hardware.compile acts on sampling, and so only with sft.samples above 0."


@settings
class RewardModelSettings:
    head: Literal["linear", "mlp"] = "linear"
    """`linear` is the architecture's own classification head. `mlp` is two layers over a frozen backbone."""
    margin: NonNegative = 0.0
    """How far the chosen side's score should exceed the rejected side's."""


@settings
class RewardConfig(SupervisedConfig):
    """Training a reward model."""

    stage: Literal["reward"] = "reward"
    reward_model: RewardModelSettings = field(default_factory=RewardModelSettings)

    default_rates: ClassVar[dict[str, float]] = {"none": 3e-5, "lora": 3e-4}
    reads_scores: ClassVar[bool] = True
    does_sample: ClassVar[bool] = False

    def learning_rate(self, width: int) -> float:
        if self.reward_model.head == "mlp" and self.optim.lr is None:
            return 3e-4
        return super().learning_rate(width)

    @property
    def trains_every_weight(self) -> bool:
        return super().trains_every_weight and self.reward_model.head != "mlp"

    @model_validator(mode="after")
    def _check(self) -> Self:
        if isinstance(self.adapter, PromptSettings):
            raise ValueError(
                "adapter=prompt is for stages that train a language model. Set adapter=lora or adapter=none."
            )
        if self.reward_model.head == "mlp" and isinstance(self.adapter, LoraSettings):
            raise ValueError("reward_model.head=mlp freezes the backbone, so it takes no adapter. Set adapter=none.")
        return self


@settings
class DPOSettings:
    beta: Positive = 0.1
    """The price of a nat of KL from the reference, as `ppo.kl.coef` is in PPO. A higher one keeps the policy nearer."""


@settings
class DPOConfig(SupervisedConfig):
    """Direct preference optimisation."""

    stage: Literal["dpo"] = "dpo"
    adapter: AdapterSettings = field(default_factory=LoraSettings)
    dpo: DPOSettings = field(default_factory=DPOSettings)

    default_rates: ClassVar[dict[str, float]] = {"none": 1e-5, "lora": 1e-4, "prompt": 3e-3}
    does_sample: ClassVar[bool] = False


@settings
class PPOConfig(StageConfig):
    """Actor-critic PPO."""

    stage: Literal["ppo"] = "ppo"
    adapter: AdapterSettings = field(default_factory=LoraSettings)
    critic: CriticSettings = field(default_factory=SharedCritic)
    reward: RewardSettings = field(default_factory=SentimentReward)
    env: EnvSettings = field(default_factory=NoEnvironment)
    engine: EngineSettings = field(default_factory=BuiltinSettings)
    sampling: SamplingSettings = field(default_factory=SamplingSettings)
    ppo: PPOSettings = field(default_factory=PPOSettings)
    mix: MixSettings = field(default_factory=MixSettings)
    reward_errors: RewardErrorSettings = field(default_factory=RewardErrorSettings)

    default_rates: ClassVar[dict[str, float]] = {"none": 3e-5, "lora": 3e-4, "prompt": 1e-2}
    default_betas: ClassVar[tuple[float, float]] = (0.7, 0.99)
    most_held_out: ClassVar[int] = 64

    @property
    def rows_a_step(self) -> int:
        return self.ppo.rollout_size // self.group_size

    def learning_rate(self, width: int, is_new_adapter: bool = False) -> float:
        """A new adapter's product is zero, so the same rate moves it far less than one that has been trained."""
        return super().learning_rate(width) * (NEW_LORA_BOOST if self._has_usual_lora_rate and is_new_adapter else 1)

    @property
    def decay_steps(self) -> int | None:
        return self.optim.decay_steps or (LORA_DECAY_STEPS if self._has_usual_lora_rate else None)

    @property
    def _has_usual_lora_rate(self) -> bool:
        return self.optim.lr is None and isinstance(self.adapter, LoraSettings)

    @property
    def kl_coef(self) -> float:
        return USUAL_KL_COEF if self.ppo.kl.coef is None else self.ppo.kl.coef

    def keep_choices_of(self, saved: Mapping[str, Any]) -> None:
        super().keep_choices_of(saved)
        if self.ppo.kl.coef is None:
            self.ppo.kl.coef = saved["ppo"]["kl"]["coef"]

    @property
    def has_env(self) -> bool:
        return self.env.kind != "none"

    @property
    def samples_here(self) -> bool:
        return isinstance(self.engine, BuiltinSettings)

    @property
    def importance_cap(self) -> float | None:
        """None means no correction, which only samples of the very policy that is trained can do without."""
        is_on_policy = self.samples_here and not self.ppo.staleness
        return self.ppo.importance_cap or (None if is_on_policy else USUAL_IMPORTANCE_CAP)

    @property
    def has_critic(self) -> bool:
        return self.ppo.advantage == "gae"

    @property
    def group_size(self) -> int:
        return self.ppo.group_size or (1 if self.has_critic else 4)

    @property
    def kl_term(self) -> str:
        return self.ppo.kl.term or ("loss" if self.ppo.advantage == "grpo" else "reward")

    @property
    def minibatch_size(self) -> int:
        return self.ppo.minibatch_size or self.ppo.rollout_size

    @property
    def updates_a_step(self) -> int:
        return self.ppo.epochs * ceil(self.ppo.rollout_size / self.minibatch_size)

    def idle_settings(self) -> Iterator[str]:
        yield from super().idle_settings()
        ppo, plain = self.ppo, PPOSettings()
        if ppo.epochs == 1 and self.minibatch_size == ppo.rollout_size:
            changed = {
                "clip": ppo.clip != plain.clip,
                "clip_high": ppo.clip_high,
                "loss": ppo.loss != plain.loss,
                "value_clip": ppo.value_clip != plain.value_clip,
                "kl.stop": ppo.kl.stop,
            }
            for key in filter(changed.get, changed):
                yield f"ppo.{key} acts from a step's second update on. Raise ppo.epochs, or set ppo.minibatch_size."
        if self.critic.kind == "separate" and ppo.value_coef != plain.value_coef:
            yield "ppo.value_coef hardly acts on a separate critic, whose pace is set by critic.lr and critic.head_lr."
        if ppo.average_by == "prompt" and self.group_size == 1:
            yield "ppo.average_by=prompt differs from sequence only with ppo.group_size above 1."
        if not self.samples_here and self.hardware.max_rows:
            yield "hardware.max_rows bounds the built-in engine's cache. For a server, set engine.concurrency."
        if ppo.kl.horizon != plain.kl.horizon and ppo.kl.target is None:
            yield "ppo.kl.horizon acts only with ppo.kl.target."

    @model_validator(mode="after")
    def _check(self) -> Self:
        ppo = self.ppo
        if self.sampling.temperature == 0:
            raise ValueError("sampling.temperature=0 leaves PPO nothing to explore. Set it above 0.")
        if self.sampling.top_k == 1:
            raise ValueError("sampling.top_k=1 leaves PPO nothing to explore. Raise it, or set it to null.")
        if self.minibatch_size > ppo.rollout_size:
            raise ValueError(
                f"ppo.minibatch_size={ppo.minibatch_size} is more than ppo.rollout_size={ppo.rollout_size}. Lower it."
            )
        if ppo.kl.target is not None and ppo.kl.coef == 0:
            raise ValueError("ppo.kl.target cannot steer a coefficient of 0. Raise ppo.kl.coef, or remove the target.")
        check_engine(self.engine, self.hardware, self.sampling)
        if isinstance(self.adapter, PromptSettings) and not self.samples_here:
            raise ValueError("A vLLM server cannot be given a soft prompt. Set adapter=lora, or engine=builtin.")
        if self.mix.train is None and self.mix != MixSettings():
            raise ValueError("The settings of mix do nothing without its text. Set mix.train.")
        return self

    @model_validator(mode="before")
    @classmethod
    def _leave_the_reward_to_an_environment(cls, given: Any) -> Any:
        values = (given.kwargs or {}) if isinstance(given, ArgsKwargs) else given
        if not isinstance(values, Mapping) or "reward" in values or "env" not in values:
            return given
        if values["env"] in (NoEnvironment(), {"kind": "none"}):
            return given
        values = {**values, "reward": NoReward()}
        return ArgsKwargs((), values) if isinstance(given, ArgsKwargs) else values

    @model_validator(mode="after")
    def _check_env(self) -> Self:
        if not self.has_env and self.ppo.turn_gamma != 1:
            raise ValueError("ppo.turn_gamma discounts between turns, and without an env there is one. Remove it.")
        if self.has_env and self.data.chat_template is False:
            raise ValueError("An env holds a conversation, which needs a chat template. Remove data.chat_template.")
        return self

    @model_validator(mode="after")
    def _check_advantage(self) -> Self:
        ppo, plain = self.ppo, PPOSettings()
        if ppo.rollout_size % self.group_size:
            raise ValueError(
                f"ppo.rollout_size={ppo.rollout_size} is not a whole number of groups of {self.group_size}. "
                "Change it, or ppo.group_size."
            )
        if ppo.advantage != "grpo" and not ppo.divide_by_deviation:
            raise ValueError("ppo.divide_by_deviation is for ppo.advantage=grpo. Remove it.")
        if ppo.resample_rounds and self.group_size == 1:
            raise ValueError("ppo.resample_rounds compares a prompt's completions. Raise ppo.group_size.")
        if self.has_critic:
            return self
        if self.group_size == 1:
            raise ValueError(f"ppo.advantage={ppo.advantage} compares a prompt's completions. Raise ppo.group_size.")
        of_gae = ("gamma", "turn_gamma", "lam", "critic_lam", "whiten_advantages", "value_clip", "value_coef")
        changed = [f"ppo.{key}" for key in of_gae if getattr(ppo, key) != getattr(plain, key)]
        if changed := changed + ["critic"] * (self.critic != SharedCritic()):
            raise ValueError(f"ppo.advantage={ppo.advantage} has no critic, so {changed[0]} does nothing. Remove it.")
        return self


STAGE_CONFIGS: dict[str, type[StageConfig]] = {
    "sft": SFTConfig,
    "reward": RewardConfig,
    "dpo": DPOConfig,
    "ppo": PPOConfig,
}
