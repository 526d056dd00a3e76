"""A run's agent: the user's function or program, what it is given, and what it may return."""

import inspect
import math
import os
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from pydantic_core import to_json

from ppo_lightning.config.envs import PROGRAMS_AT_ONCE, AgentSettings
from ppo_lightning.config.rewards import RewardErrorSettings
from ppo_lightning.data.record import Record
from ppo_lightning.envs import protocol
from ppo_lightning.envs.agents.program import Program, reaping
from ppo_lightning.envs.agents.server import Server
from ppo_lightning.envs.base import Env
from ppo_lightning.errors import UserError
from ppo_lightning.user_code.background import in_background
from ppo_lightning.user_code.calling import Failure
from ppo_lightning.user_code.loading import load_function


class Outcome(NamedTuple):
    """What an agent has returned."""

    reward: float | None
    info: protocol.Info


class Launch(NamedTuple):
    """One episode's run of the agent."""

    result: Callable[[], Any]
    """Is called on a thread of its own, and returns when the agent ends."""
    kill: Callable[[], None] = lambda: None


class Agent(Env):
    def __init__(
        self, settings: AgentSettings, on_error: RewardErrorSettings, function: Callable[..., Any] | None = None
    ) -> None:
        """A `function` takes the place of `env.agent` and `env.command`."""
        super().__init__(on_error)
        self.settings = settings
        if function is None and settings.agent:
            function = load_function(settings.agent, "env.agent").function
        if function is None:
            _check_command(settings)
        self.function = function
        self.name = "the agent " + (getattr(function, "__name__", "function") if function else "program")
        self.at_once = settings.concurrency or (sys.maxsize if function else PROGRAMS_AT_ONCE)
        self.server = Server()
        self._marker: dict[str, str] = {}
        """The environment variable by which the processes of a rollout's programs are found."""

    @property
    def may_give_rewards(self) -> bool:
        return True

    @property
    def columns(self) -> list[str]:
        """The columns of the data that the agent is known to read."""
        names = protocol.declared_names(inspect.signature(self.function)) if self.function else []
        return [name for name in names if name not in ("base_url", "api_key")]

    @property
    def how_to_call(self) -> str:
        """What to tell the user of an agent that has never called the policy."""
        if self.function:
            return "It must declare base_url and api_key, and give both to its client."
        return "It must send its requests to OPENAI_BASE_URL, with the key in OPENAI_API_KEY."

    def check_rows(self, records: Iterable[Record], has_other_reward: bool = True) -> None:
        if self.function is None:
            return
        arguments = None
        for record in records:
            arguments = self._arguments(self.function, record, seed=0, key="")
        # Its client would send a whole rollout to some other server before the run stopped.
        if arguments is not None and not {"base_url", "api_key"} <= arguments.keys() and self.on_error.score is None:
            raise UserError(f"With its parameters, {self.name} can never call the policy. {self.how_to_call}")

    @contextmanager
    def serving(self, context: int | None) -> Iterator[None]:
        """Let agents be launched and be answered. `context` is the most tokens in a call."""
        with ExitStack() as stack:
            if self.function is None:
                self._marker = stack.enter_context(reaping())
            in_background(self.server.open(context)).result()
            stack.callback(lambda: in_background(self.server.close()).result())
            yield

    def launch(self, record: Record, seed: int, key: str) -> Launch:
        if self.function:
            return Launch(partial(self.function, **deepcopy(self._arguments(self.function, record, seed, key))))
        # LangChain and LiteLLM read OPENAI_API_BASE first, and the user's own may name another server.
        variables = dict.fromkeys(("OPENAI_BASE_URL", "OPENAI_API_BASE"), self.server.base_url)
        variables |= {"OPENAI_API_KEY": key, "PPO_LIGHTNING_SEED": str(seed), **self._marker}
        row = to_json({**record.row.fields}, inf_nan_mode="null", bytes_mode="base64", fallback=_plain) + b"\n"
        try:
            program = Program(self.settings.command, self.settings.cwd, variables, row)
        except OSError as error:
            raise UserError(f"env.command cannot start {self.settings.command[0]}: {error}. Fix it.") from None
        return Launch(program.result, program.kill)

    def read(self, answer: Any) -> Outcome | Failure:
        """Read what the function has returned, or what the program has printed last."""
        if isinstance(answer, Failure):
            return answer
        is_named = isinstance(answer, Mapping) and "reward" in answer
        reward = answer["reward"] if is_named else answer
        info = protocol.read_info({name: x for name, x in answer.items() if name != "reward"} if is_named else None)
        with suppress(TypeError, ValueError, OverflowError):
            if reward is None or math.isfinite(reward):
                return Outcome(None if reward is None else float(reward), info)
        gave, nothing = ("returned", "None") if self.function else ("ended its output with", "null")
        return Failure(
            f"{gave} {answer!r:.200}, where a finite number is expected, or {nothing} to leave it to reward=."
        )

    def _arguments(self, function: Callable[..., Any], record: Record, seed: int, key: str) -> dict[str, Any]:
        """No column may take the place of the endpoint's address or key."""
        signature = inspect.signature(function)
        endpoint = {"base_url": self.server.base_url, "api_key": key}
        others = endpoint | {"seed": seed} | ({"prompt": record.prompt} if record.prompt else {})
        arguments = protocol.declared_arguments(signature, self.name, record.row, others)
        if any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values()):
            return {"seed": seed} | arguments | endpoint
        return arguments | {name: value for name, value in endpoint.items() if name in arguments}


def _check_command(settings: AgentSettings) -> None:
    if not settings.command:
        raise UserError("env=agent needs an agent. Set env.agent=FILE.py:FUNCTION, or env.command=[PROGRAM,ARGUMENT].")
    if sys.platform == "win32":
        raise UserError("env.command needs process groups, which Windows lacks. Use env.agent, or run under WSL.")
    folder = Path(settings.cwd or ".")
    if not folder.is_dir():
        raise UserError(f"env.cwd={folder} is not a folder. Give the one in which env.command is to run.")
    program = settings.command[0]
    if not shutil.which(folder.absolute() / program if os.sep in program else program):
        raise UserError(
            f"env.command starts with {program!r}, which is not a program that can be run. "
            "List the program and each argument separately, as in env.command=[python,agent.py]."
        )


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
