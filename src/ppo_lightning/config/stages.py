"""The whole config of each stage: all that its LightningModule and the DataModule need."""

from collections.abc import Iterator
from dataclasses import field
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, model_validator

from ppo_lightning.config.base import Count, Natural, NonNegative, Positive, Share, kind_by_default, settings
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
from ppo_lightning.config.rewards import RewardSettings, SentimentReward

FORMAT_VERSION = 1
"""Of run folders and checkpoints."""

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
    def trains_every_weight(self) -> bool:
        return isinstance(self.adapter, NoAdapter)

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
    """Completions sampled at each validation, for reading."""


@settings
class SFTConfig(SupervisedConfig):
    """Supervised pretraining of the actor."""

    stage: Literal["sft"] = "sft"
    sft: SFTSettings = field(default_factory=SFTSettings)
    sampling: SamplingSettings = field(default_factory=SamplingSettings)

    default_rates: ClassVar[dict[str, float]] = {"none": 5e-5, "lora": 5e-4, "prompt": 1e-2}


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
            raise ValueError("adapter=prompt is for stage=sft and stage=ppo. Set adapter=lora or adapter=none.")
        if self.reward_model.head == "mlp" and isinstance(self.adapter, LoraSettings):
            raise ValueError("reward_model.head=mlp freezes the backbone, so it takes no adapter. Set adapter=none.")
        return self


@settings
class KLSettings:
    coef: NonNegative = 0.03
    """The penalty on each nat of KL from the reference. With a target, this is its first value."""
    term: Literal["reward", "loss"] | None = None
    """Where the penalty goes: the log-ratio in the reward, or k3 in the loss. `null` is `loss` only for `grpo`."""
    target: Positive | None = None
    """Nats a completion towards which the coefficient steers. `null` keeps the coefficient fixed."""
    horizon: Count = 10000
    """The coefficient changes by at most a fifth over this many completions."""
    stop: Positive | None = None
    """Ends a step's updates once the policy is this many nats a token from the rollout's. `null` never does."""


@settings
class PPOSettings:
    rollout_size: Count = 32
    """Completions sampled in a step."""
    minibatch_size: Count | None = None
    """Completions in an update. `null` is the whole rollout."""
    epochs: Count = 1
    """Passes over each rollout."""
    advantage: Literal["gae", "grpo", "rloo"] = "gae"
    """`gae` uses a critic. `grpo` and `rloo` have none, and compare the completions of one prompt."""
    group_size: Count | None = None
    """Completions for each prompt, which must divide `rollout_size`. `null` is 1 for `gae`, and otherwise 4."""
    divide_by_deviation: bool = True
    """For `grpo`: divide advantages by the deviation of the group's rewards."""
    gamma: Share = 1.0
    """The discount for each token."""
    lam: Share = 0.95
    """GAE's lambda: 1 trusts the reward alone, and 0 the critic alone."""
    whiten_advantages: bool = True
    """For `gae`: standardise advantages over the rollout's tokens."""
    clip: Positive = 0.2
    """How far the probability ratio may go from 1."""
    clip_high: Positive | None = None
    """How far it may go above 1. `null` is `clip`."""
    average_by: Literal["token", "sequence"] = "token"
    """Whether every token weighs the same in the loss, or every completion."""
    value_clip: Positive = 0.2
    """How far a value may go from the rollout's."""
    value_coef: Positive = 0.1
    """The weight of the value loss, and so how much it trains the weights that the critic shares with the policy."""
    entropy_coef: NonNegative = 0.0
    """The weight of the entropy bonus."""
    scale_reward: bool = False
    """Standardise rewards by their running mean and deviation."""
    reward_clip: Positive | None = None
    """Limit rewards to this size, after any scaling."""
    cut_penalty: NonNegative = 0.0
    """Taken from the reward of a completion that was cut by length, after scaling and clipping."""
    kl: KLSettings = field(default_factory=KLSettings)


@settings
class MixSettings:
    train: str | None = None
    """Other text, in any layout that SFT reads, on which every update also takes a language-modelling loss."""
    coef: Positive = 0.5
    """The weight of that loss."""
    batch_size: Count = 8
    """Its rows in an update."""
    max_length: Annotated[int, Field(ge=4)] = 256
    """Tokens in a row. A longer text is split into windows."""


@settings
class RewardErrorSettings:
    retries: Natural = 0
    """Further tries, with growing pauses, for rows on which a reward raised or gave no finite number."""
    score: float | None = None
    """What such a row then gets from that reward. `null` stops the run, which can be resumed."""


@settings
class SharedCritic:
    kind: Literal["shared"] = "shared"
    """A value head on the policy's own hidden states."""
    lr: NonNegative = 3e-2
    """The value head's learning rate. It suits rewards of about size 1; for others see `ppo.scale_reward`."""
    warmup_steps: Natural = 0
    """First steps in which only the critic learns."""


@settings
class SeparateCritic:
    kind: Literal["separate"] = "separate"
    """A value head on a backbone of its own: fully tuned if the policy is, else with LoRA."""
    name: str | None = None
    """A causal model with the policy's tokenizer, such as a `stage=reward` run. `null` is `model.name`."""
    lr: NonNegative | None = None
    """The backbone's learning rate. `null` chooses one as for the policy."""
    head_lr: NonNegative = 3e-2
    """The value head's learning rate."""
    warmup_steps: Natural = 0
    """First steps in which only the critic learns."""


CriticSettings = Annotated[SharedCritic | SeparateCritic, Field(discriminator="kind"), kind_by_default("shared")]


@settings
class PPOConfig(StageConfig):
    """Actor-critic PPO."""

    stage: Literal["ppo"] = "ppo"
    adapter: AdapterSettings = field(default_factory=LoraSettings)
    critic: CriticSettings = field(default_factory=SharedCritic)
    reward: RewardSettings = field(default_factory=SentimentReward)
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

    def idle_settings(self) -> Iterator[str]:
        """Yield a note for each changed setting that other settings leave without effect."""
        ppo, plain = self.ppo, PPOSettings()
        if ppo.epochs == 1 and self.minibatch_size == ppo.rollout_size:
            changed = {
                "clip": ppo.clip != plain.clip,
                "clip_high": ppo.clip_high,
                "value_clip": ppo.value_clip != plain.value_clip,
                "kl.stop": ppo.kl.stop,
            }
            for key in filter(changed.get, changed):
                yield f"ppo.{key} acts from a step's second update on. Raise ppo.epochs, or set ppo.minibatch_size."
        if ppo.kl.horizon != plain.kl.horizon and ppo.kl.target is None:
            yield "ppo.kl.horizon acts only with ppo.kl.target."

    @model_validator(mode="after")
    def _check(self) -> Self:
        ppo = self.ppo
        if self.sampling.temperature == 0:
            raise ValueError("sampling.temperature=0 leaves PPO nothing to explore. Set it above 0.")
        if self.minibatch_size > ppo.rollout_size:
            raise ValueError(
                f"ppo.minibatch_size={ppo.minibatch_size} is more than ppo.rollout_size={ppo.rollout_size}. Lower it."
            )
        if ppo.kl.target is not None and ppo.kl.coef == 0:
            raise ValueError("ppo.kl.target cannot steer a coefficient of 0. Raise ppo.kl.coef, or remove the target.")
        if self.mix.train is None and self.mix != MixSettings():
            raise ValueError("The settings of mix do nothing without its text. Set mix.train.")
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
        if self.has_critic:
            return self
        if self.group_size == 1:
            raise ValueError(f"ppo.advantage={ppo.advantage} compares a prompt's completions. Raise ppo.group_size.")
        of_gae = ("gamma", "lam", "whiten_advantages", "value_clip", "value_coef")
        changed = [f"ppo.{key}" for key in of_gae if getattr(ppo, key) != getattr(plain, key)]
        if changed := changed + ["critic"] * (self.critic != SharedCritic()):
            raise ValueError(f"ppo.advantage={ppo.advantage} has no critic, so {changed[0]} does nothing. Remove it.")
        return self


STAGE_CONFIGS: dict[str, type[StageConfig]] = {"sft": SFTConfig, "reward": RewardConfig, "ppo": PPOConfig}
