"""The groups of settings that only `stage=ppo` has: the algorithm, the supervised mix and the critic."""

from dataclasses import field
from typing import Annotated, Literal

from pydantic import Field

from ppo_lightning.config.base import Count, Natural, NonNegative, Positive, Share, kind_by_default, settings


@settings
class KLSettings:
    coef: NonNegative | None = None
    """The penalty per nat of KL from the reference. With `target`, this is the starting value. `null` is 0.04, or 0
    with a teacher."""
    term: Literal["reward", "loss"] | None = None
    """`reward` subtracts the penalty from each token's reward, as a log-ratio. `loss` adds it to the loss, as the k3
    estimate. `null` is `loss` for `grpo` or with a teacher, and otherwise `reward`."""
    target: Positive | None = None
    """The KL, in nats per completion, towards which the coefficient is adapted. `null` keeps the coefficient fixed."""
    horizon: Count = 10000
    """With `target`, the coefficient changes by at most a fifth over this many completions."""
    stop: Positive | None = None
    """Skip the rest of a step's updates once the policy is this many nats per token away from the policy that sampled
    the rollout. `null` never skips any."""
    per_step: Positive | None = None
    """How far one step may move the policy, in nats per completion. A step that goes over twice as far is scaled back,
    and the learning rate is lowered to match. `null` is 0.2, or no limit if `optim.lr` is given."""


@settings
class PPOSettings:
    rollout_size: Count = 32
    """How many completions are sampled per step."""
    minibatch_size: Count | None = None
    """How many completions each update learns from. `null` is the whole rollout."""
    epochs: Count = 1
    """How many passes the updates make over each rollout."""
    advantage: Literal["gae", "grpo", "rloo"] = "gae"
    """The advantage estimator. `gae` uses a critic. `grpo` and `rloo` instead compare the completions of one prompt."""
    group_size: Count | None = None
    """How many completions each prompt gets. It must divide `rollout_size`. `null` is 1 for `gae`, and otherwise 4."""
    divide_by_deviation: bool = True
    """With `grpo`, divide each advantage by the standard deviation of its group's rewards."""
    gamma: Share = 1.0
    """The discount factor per token."""
    turn_gamma: Share = 1.0
    """A further discount factor, which applies from each turn of an episode to the next."""
    lam: Share = 0.95
    """GAE's lambda. At 1, advantages come from the observed rewards, and at 0 from the critic's next value."""
    critic_lam: Share | None = None
    """The lambda of the critic's targets. `null` is `lam`. At 1, the targets hold none of the critic's own errors."""
    prefix_rewards: Literal[False] | None = None
    """With `gae`, a causal reward model and no `env`, what that model gives the text so far is added to the critic's
    value. `false` turns this off."""
    whiten_advantages: bool = True
    """With `gae`, scale the advantages to a mean of 0 and a standard deviation of 1 over the rollout's tokens."""
    loss: Literal["ppo", "cispo"] = "ppo"
    """The policy loss. `ppo` drops the gradient of a token whose probability ratio has passed the clip range. `cispo`
    keeps that gradient, weighted by the clipped ratio."""
    clip: Positive = 0.2
    """The clip range: how far a token's probability ratio may move from 1."""
    clip_high: Positive | None = None
    """A separate clip range for ratios above 1. `null` is `clip`."""
    average_by: Literal["token", "sequence", "prompt"] = "token"
    """What has equal weight in the loss: every token, every completion or episode, or every prompt's group of them."""
    mask_truncated: bool = False
    """Leave truncated completions out of the policy loss. They still count for the critic and for group baselines."""
    resample_rounds: Natural = 0
    """How many times a step may replace the groups whose rewards are all equal with groups for other prompts."""
    value_clip: Positive = 0.2
    """The clip range of the value loss: how far a value may move from its estimate at the time of the rollout."""
    value_coef: Positive = 0.1
    """The weight of the value loss, which decides how much it trains the weights that critic and policy share."""
    entropy_coef: NonNegative = 0.0
    """The weight of the entropy bonus."""
    scale_reward: bool = False
    """Standardise rewards by their running mean and standard deviation."""
    reward_clip: Positive | None = None
    """Clip rewards to plus or minus this value, after any scaling. `null` turns clipping off."""
    cut_penalty: NonNegative = 0.0
    """A penalty that is subtracted from the reward of a truncated completion, after scaling and clipping."""
    staleness: Annotated[int, Field(ge=0, le=1)] = 0
    """With 1, the next rollout is sampled and scored during the current step's updates, so it is one step old."""
    importance_cap: Annotated[float, Field(ge=1)] | None = None
    """The cap on a token's importance weight, which is the trainer's probability over the sampler's. `null` is 2. In
    fp32, with the built-in engine and no staleness, there is [nothing to correct](vllm.md#the-correction)."""
    kl: KLSettings = field(default_factory=KLSettings)


@settings
class MixSettings:
    train: str | None = None
    """Text, in any layout that SFT reads, on which every update also takes a language-modelling loss."""
    coef: Positive = 0.5
    """The weight of the language-modelling loss."""
    batch_size: Count = 8
    """How many rows of `mix.train` each update uses."""
    max_length: Annotated[int, Field(ge=4)] = 256
    """The most tokens in a row of `mix.train`. A longer text is split into windows."""


@settings
class SharedCritic:
    kind: Literal["shared"] = "shared"
    """A value head on the policy's own hidden states."""
    lr: NonNegative = 3e-2
    """The value head's learning rate. It suits rewards of a size near 1. For other sizes, set `ppo.scale_reward`."""
    warmup_steps: Natural = 0
    """For this many steps at the start, only the critic learns."""


@settings
class SeparateCritic:
    kind: Literal["separate"] = "separate"
    """A value head on a backbone of its own. The backbone is fully tuned if the policy is, and otherwise gets LoRA."""
    name: str | None = None
    """A causal model with the policy's tokenizer, such as a `stage=reward` run. `null` is `model.name`."""
    lr: NonNegative | None = None
    """The backbone's learning rate. The default depends on the adapter, and is lower for wider models."""
    head_lr: NonNegative = 3e-2
    """The value head's learning rate."""
    context: str | None = None
    """Jinja text over the row, or a file of it, which only the critic reads, such as `The answer is {{ answer }}`."""
    warmup_steps: Natural = 0
    """For this many steps at the start, only the critic learns."""


CriticSettings = Annotated[SharedCritic | SeparateCritic, Field(discriminator="kind"), kind_by_default("shared")]
