"""The settings of `env`: what responds to the policy's turns."""

from collections.abc import Mapping
from dataclasses import field
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from ppo_lightning.config.base import Count, settings
from ppo_lightning.config.groups import DEFAULT_NEW_TOKENS, EndpointSettings, Strings

CURIOUS_PERSON = (
    "You are a curious person who is chatting with an assistant. Write only your own next message: "
    "one short question or remark."
)
PROGRAMS_AT_ONCE = 32
USUAL_AGENT_CALLS = 8


@settings
class NoEnvironment:
    kind: Literal["none"] = "none"
    """There is no environment, so each episode is a single turn."""


@settings
class EpisodeSettings:
    tools: Strings = field(default_factory=list)
    """Functions that the policy may call, each as `FILE.py:NAME` or `package.module:NAME`."""
    max_turns: Count = 8
    """After this many turns of the policy, an episode ends as truncated."""
    max_tokens: Count | None = None
    """At this many tokens, counting the prompt, an episode ends as truncated. `null` is the model's context."""
    max_observation_tokens: Count = 1024
    """The most tokens in an observation or the text from `reset`. The middle of a longer text is replaced by a note."""
    concurrency: Count | None = None
    """The most calls of tools and environments that run at once. `null` allows one call per episode."""

    @property
    def planned_turns(self) -> int:
        """How many turns the memory plan expects in a sequence."""
        return self.max_turns

    @model_validator(mode="after")
    def _check_tools(self) -> Self:
        for tool in self.tools:
            if ":" not in tool:
                raise ValueError(f"env.tools has {tool}, which names no function. Write it as FILE.py:NAME.")
        return self


@settings
class PythonEnvironment(EpisodeSettings):
    kind: Literal["python"] = "python"
    """Your own environment, your own tools, or both."""
    factory: str | None = None
    """A class with `reset`, or a function that returns such an object, as `FILE.py:NAME` or `package.module:NAME`."""

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        if self.factory is not None and ":" not in self.factory:
            raise ValueError(f"env.factory={self.factory} names no class. Write it as FILE.py:NAME or module:NAME.")
        return self


@settings
class SimulatedUser(EpisodeSettings):
    kind: Literal["user"] = "user"
    """A model plays the user, and replies to each of the policy's turns."""
    name: str | None = None
    """The model that plays the user. It is loaded in this process unless `env.endpoint.url` names a server. `null` is a
    frozen copy of `model.name`."""
    endpoint: EndpointSettings = field(default_factory=EndpointSettings)
    instruction: str = CURIOUS_PERSON
    """The simulated user's system message, as a Jinja template over the row's columns."""
    max_new_tokens: Count = DEFAULT_NEW_TOKENS
    """The most tokens in one of the simulated user's messages."""
    farewell: str | None = None
    """A text with which the simulated user can end the episode, so `instruction` should mention it. An empty message
    also ends the episode."""

    @model_validator(mode="after")
    def _check_name(self) -> Self:
        if self.endpoint.url and self.name is None:
            raise ValueError("env.endpoint needs the name of a model there. Set env.name.")
        return self


@settings
class AgentSettings:
    kind: Literal["agent"] = "agent"
    """Your own agent plays each episode, and reaches the policy through an OpenAI-compatible endpoint."""
    agent: str | None = None
    """A function that plays one episode, as `FILE.py:NAME` or `package.module:NAME`."""
    command: Strings = field(default_factory=list)
    """A program that plays one episode, and its arguments, such as `[python,agent.py]`. No shell reads them."""
    cwd: str | None = None
    """The folder in which `env.command` runs. `null` is the folder in which the run was started."""
    max_turns: Count = 32
    """The most calls of the policy in an episode. A further call is refused, and the episode counts as truncated."""
    max_tokens: Count | None = None
    """The most tokens in a call, counting its prompt and its reply. `null` is the model's context."""
    concurrency: Count | None = None
    """The most agents that a process runs at once. `null` is all of a rollout for a function, and 32 for a program."""

    @property
    def planned_turns(self) -> int:
        """An agent usually ends long before `max_turns`, which is only a guard against a loop."""
        return min(self.max_turns, USUAL_AGENT_CALLS)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.agent is not None and ":" not in self.agent:
            raise ValueError(f"env.agent={self.agent} names no function. Write it as FILE.py:NAME or module:NAME.")
        if self.agent and self.command:
            raise ValueError("env.agent and env.command both name an agent. Give one of them.")
        if self.cwd and not self.command:
            raise ValueError("env.cwd is the folder of env.command, which is not set. Remove it.")
        if self.command and not self.cwd:
            object.__setattr__(self, "cwd", ".")  # A run stores it as an absolute path, like any other.
        return self


def _with_kind(value: Any) -> Any:
    if not isinstance(value, Mapping):
        return value
    return {"kind": "agent" if value.keys() & {"agent", "command"} else "python", **value}


EnvSettings = Annotated[
    NoEnvironment | PythonEnvironment | SimulatedUser | AgentSettings,
    Field(discriminator="kind"),
    BeforeValidator(_with_kind),
]


def makes_prompts(env: EnvSettings | EpisodeSettings | None) -> bool:
    """Tell whether the user's code may write an episode's prompt, so that a row needs none."""
    return isinstance(env, AgentSettings) or (isinstance(env, PythonEnvironment) and env.factory is not None)
