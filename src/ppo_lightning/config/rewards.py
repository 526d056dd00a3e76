"""The settings of each kind of reward."""

from typing import Annotated, Literal

from pydantic import Field, model_validator

from ppo_lightning.config.base import settings


@settings
class Term:
    weight: float = 1.0
    """Multiplies the reward."""


@settings
class SentimentReward(Term):
    kind: Literal["sentiment"] = "sentiment"
    """P(positive) for prompt and completion together."""
    name: str = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    """The classifier."""
    label: str | None = None
    """The class to reward. `null` is the one called positive."""


@settings
class ModelReward(Term):
    kind: Literal["model"] = "model"
    """A reward model's score, or a classifier's probability for one class."""
    name: str | None = None
    """A `stage=reward` run, or a sequence classifier's folder or Hub id."""
    label: str | None = None
    """The class to reward, by name. Needed if the model has several."""

    @model_validator(mode="after")
    def _needs_a_model(self) -> "ModelReward":
        if not self.name:
            raise ValueError("reward=model needs a model. Set reward.name to a stage=reward run or a classifier.")
        return self


@settings
class FunctionReward(Term):
    kind: Literal["function"] = "function"
    """The user's own function, or class with `__call__`."""
    function: str | None = None
    """`FILE.py:NAME` or `package.module:NAME`."""

    @model_validator(mode="after")
    def _needs_a_function(self) -> "FunctionReward":
        if ":" not in (self.function or ""):
            raise ValueError("reward=function needs a function. Set reward.function=FILE.py:NAME or module:NAME.")
        return self


TermSettings = SentimentReward | ModelReward | FunctionReward


@settings
class SumReward:
    kind: Literal["sum"] = "sum"
    """A weighted sum of other rewards."""
    terms: Annotated[dict[str, Annotated[TermSettings, Field(discriminator="kind")]], Field(min_length=1)]
    """The rewards, by the names under which they are logged."""


RewardSettings = Annotated[TermSettings | SumReward, Field(discriminator="kind")]
