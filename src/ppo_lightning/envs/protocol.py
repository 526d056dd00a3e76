"""What the user's environment is given, and what its methods may return."""

import inspect
import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from ppo_lightning.data.rows import MISSING, Row, lookup
from ppo_lightning.errors import UserError
from ppo_lightning.text.parsing import Turn
from ppo_lightning.user_code.values import plain_value

STEP_FORMS = (
    "Return (observation, reward, done), an object with those three, or (observation, reward, terminated, truncated, "
    "info)."
)


Info = dict[str, Any]
"""What an environment reports beside an observation, as plain values. The policy never sees it."""


class Step(NamedTuple):
    observation: str
    reward: float
    terminated: bool
    truncated: bool
    info: Info


def check_methods(environment: Any, name: str, has_tools: bool) -> None:
    """Refuse a class or an object whose methods do not make it an environment."""
    if not callable(getattr(environment, "reset", None)):
        raise UserError(f"The environment {name} has no reset method. Add one, which may return None.")
    if not hasattr(environment, "step") and not has_tools:
        raise UserError(
            f"The environment {name} has neither step nor a public method to be a tool, so nothing could answer the "
            "model. Add step(self, action)."
        )
    if hasattr(environment, "step"):
        extras = dict.fromkeys(_turn_parameters(environment))
        if not _accepts(environment, "step", "action", **extras):
            raise UserError(f"{name}.step has other parameters than it is given. Write step(self, action).")
    if hasattr(environment, "get_reward") and not _accepts(environment, "get_reward"):
        raise UserError(f"{name}.get_reward has other parameters than it is given. Write get_reward(self).")


def gives_rewards(environment: Any) -> bool:
    return hasattr(environment, "step") or hasattr(environment, "get_reward")


def is_reusable(environment: Any) -> bool:
    """Tell whether an object can be reset for another episode, as in TRL. One with `step` or `close` cannot."""
    return environment is not None and not hasattr(environment, "step") and not can_close(environment)


def takes_tools(environment: Any) -> bool:
    return "tools" in _signature(environment, "reset").parameters


def step_arguments(environment: Any, turn: Turn) -> dict[str, Any]:
    """Return the parts of the turn that `step` declares, besides the action."""
    return {name: getattr(turn, name) for name in _turn_parameters(environment)}


def _turn_parameters(environment: Any) -> list[str]:
    after_action = [*_signature(environment, "step").parameters][1:] if callable(environment.step) else []
    return [name for name in after_action if name in ("reasoning", "finish", "stop")]


def can_close(environment: Any) -> bool:
    """Tell whether there is a `close` without arguments. A `close` that needs arguments is a tool."""
    return hasattr(environment, "close") and _accepts(environment, "close")


def _accepts(environment: Any, method: str, *arguments: Any, **keywords: Any) -> bool:
    try:
        _signature(environment, method).bind(*arguments, **keywords)
    except TypeError:
        return False
    return True


def check_factory(factory: Callable[..., Any], name: str) -> None:
    try:
        inspect.signature(factory).bind()
    except TypeError as error:
        raise UserError(
            f"The environment {name} is made without arguments, but is {error}. Give it a default, or take it in "
            "reset, which gets the row's columns."
        ) from None


def reset_arguments(environment: Any, name: str, row: Row, seed: int) -> dict[str, Any]:
    """Return the columns that `reset` declares, or all for `**kwargs`. A column called seed overrides `seed`."""
    return declared_arguments(_signature(environment, "reset"), f"{name}.reset", row, {"seed": seed})


def reset_columns(environment: Any) -> list[str]:
    return declared_names(_signature(environment, "reset"))


def declared_arguments(signature: inspect.Signature, name: str, row: Row, others: Mapping[str, Any]) -> dict[str, Any]:
    """Return the columns that a function declares, or all for `**kwargs`. `others` stand in for missing columns."""
    arguments: dict[str, Any] = {}
    for parameter in signature.parameters.values():
        if parameter.kind is parameter.VAR_KEYWORD:
            return {**row.fields, **arguments}
        if parameter.kind is parameter.VAR_POSITIONAL:
            continue
        value = lookup(row.fields, parameter.name)
        value = others.get(parameter.name, MISSING) if value is MISSING else value
        if value is not MISSING:
            arguments[parameter.name] = value
        elif parameter.default is parameter.empty:
            raise row.error(
                f"{name} takes `{parameter.name}`, which is not among the columns ({', '.join(row.fields)}). "
                "Rename it, give it a default, or give rows that have it."
            )
    return arguments


def declared_names(signature: inspect.Signature) -> list[str]:
    """Return the names under which a function may be given a column of its own."""
    parameters = signature.parameters.values()
    return [each.name for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)]


def read_reset(answer: Any, name: str) -> tuple[str, Info]:
    is_pair = isinstance(answer, tuple) and len(answer) == 2
    observation, info = answer if is_pair else (answer, _named(answer).get("info"))
    observation = _named(observation).get("observation", observation)
    if not isinstance(observation, str | None):
        raise UserError(f"{name}.reset returned {answer!r:.200}. Return text, None, or (text, info).")
    return observation or "", read_info(info)


def read_info(info: Any) -> Info:
    """Copy the values now, since an environment may change them in its next step."""
    if isinstance(info, Mapping):
        return {str(key): plain_value(value) for key, value in info.items()}
    return {} if info is None else {"info": plain_value(info)}


def _named(answer: Any) -> dict[str, Any]:
    """Return the named values of a step's result, from an object's attributes or a dict's keys."""
    names = ("observation", "reward", "done", "terminated", "truncated", "info")
    if isinstance(answer, Mapping):
        return {name: answer[name] for name in names if name in answer}
    return {name: getattr(answer, name) for name in names if hasattr(answer, name)}


def read_step(answer: Any, name: str) -> Step:
    named = _named(answer)
    if named.keys() >= {"observation", "reward"} and named.keys() & {"done", "terminated"}:
        reward = 0.0 if named["reward"] is None else named["reward"]  # OpenEnv gives None for no reward.
        terminated = named.get("terminated", named.get("done"))
        answer = named["observation"], reward, terminated, named.get("truncated", False), named.get("info")
    if not isinstance(answer, tuple | list) or len(answer) not in (3, 5):
        raise UserError(f"{name}.step returned {answer!r:.200}. {STEP_FORMS}")
    observation, reward, terminated = answer[:3]
    truncated, info = answer[3:] or (False, None)
    if not isinstance(observation, str | None):
        problem = f"{name}.step returned the observation {observation!r:.200}"
        raise UserError(f"{problem}, and the model reads only text. Use str.")
    if _is_truth_value(reward) and not _is_truth_value(terminated):
        raise UserError(f"{name}.step returned {answer!r:.200}, in another order than is read. {STEP_FORMS}")
    if not all(isinstance(flag, int) or _is_truth_value(flag) for flag in (terminated, truncated)):
        raise UserError(f"{name}.step returned {terminated!r:.200} for whether the episode has ended. Return a bool.")
    reward = read_reward(reward, f"{name}.step")
    return Step(observation or "", reward, bool(terminated), bool(truncated), read_info(info))


def read_reward(answer: Any, method: str) -> float:
    with suppress(TypeError, ValueError):
        if not isinstance(answer, str) and math.isfinite(answer):
            return float(answer)
    raise UserError(f"{method} returned the reward {answer!r:.200}. Return a finite number, such as 0.0.")


def _is_truth_value(value: Any) -> bool:
    return isinstance(value, bool) or "bool" in str(getattr(value, "dtype", ""))


def _signature(environment: Any, method: str) -> inspect.Signature:
    """Return a method's signature without `self`, from a class or from an object."""
    function = getattr(environment, method)
    is_unbound = inspect.isclass(environment) and inspect.isfunction(inspect.getattr_static(environment, method))
    signature = inspect.signature(function)
    return signature.replace(parameters=[*signature.parameters.values()][1:]) if is_unbound else signature
