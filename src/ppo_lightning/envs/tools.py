"""Python functions as tools: describing them to the model, and fitting its calls to them."""

import inspect
import json
import re
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial, wraps
from typing import Any

from transformers.utils import get_json_schema

from ppo_lightning.envs.protocol import can_close
from ppo_lightning.errors import UserError, first_line


class BadCall(Exception):
    """The model's mistake. The message is what it is told."""


class Toolbox:
    def __init__(self, functions: Iterable[Callable[..., Any]]) -> None:
        self.functions: dict[str, Callable[..., Any]] = {}
        self.schemas: list[dict[str, Any]] = []
        for function in functions:
            self.schemas.append(schema := _schema(inspect.unwrap(getattr(function, "__func__", function))))
            if (name := schema["function"]["name"]) in self.functions:
                raise UserError(f"Two tools are called {name}, so the model could not tell them apart. Rename one.")
            self.functions[name] = function

    def bound(self, name: str, arguments: Any) -> Callable[[], Any]:
        """Return the call that the model has asked for. Its arguments are values, and are never evaluated."""
        if name not in self.functions:
            raise BadCall(f"There is no tool {name}. The tools are: {', '.join(self.functions)}.")
        try:
            inspect.signature(self.functions[name]).bind(**arguments)
        except TypeError as error:
            raise BadCall(f"Wrong arguments for {name}: {error}.") from None
        return partial(self.functions[name], **arguments)


def methods_as_tools(environment: Any) -> list[Callable[..., Any]]:
    """Return the tools of a class or an object in TRL's form: its public methods. One with `step` has none."""
    if hasattr(environment, "step"):
        return []
    kind = environment if inspect.isclass(environment) else type(environment)
    methods = (name for name, member in inspect.getmembers(kind, callable) if inspect.isroutine(inspect.unwrap(member)))
    left_out = ("reset", "get_reward", *["close"] * can_close(environment))
    return [getattr(environment, name) for name in methods if not name.startswith("_") and name not in left_out]


def result_text(result: Any) -> str:
    def plain(value: Any) -> Any:
        return (
            value.tolist() if hasattr(value, "tolist") else list(value) if isinstance(value, Iterator) else str(value)
        )

    return result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=plain)


@cache
def _schema(function: Callable[..., Any]) -> dict[str, Any]:
    if not inspect.isfunction(function) or function.__name__ == "<lambda>":
        raise UserError(f"The tool {function!r} is no plain function with a name. Write it with def.")
    name, about = function.__name__, inspect.getdoc(function)
    parameters = [x for x in inspect.signature(function).parameters.values() if x.name not in ("self", "cls")]
    if not about:
        raise UserError(f"The tool {name} has no docstring, which is how the model learns what it does. Add one.")
    for parameter in parameters:
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise UserError(f"The tool {name} takes `{parameter}`, which a call cannot name. Give it named parameters.")
        if parameter.annotation is parameter.empty:
            raise UserError(
                f"The tool {name} has no type for `{parameter.name}`, which the model must be told. "
                f"Add one, as in `{parameter.name}: int`."
            )
    # transformers insists on a line for each parameter. Without any, the names and types say enough.
    is_brief = bool(parameters) and not re.search(r"(?m)^\s*Args:", about)
    described = wraps(function)(lambda: None)
    described.__doc__ = about + "\n\nArgs:\n" + "".join(f"    {x.name}: -\n" for x in parameters) if is_brief else about
    try:
        schema: dict[str, Any] = get_json_schema(described)
    except Exception as error:
        raise UserError(
            f"The tool {name} cannot be described: {first_line(error)}. Mend its docstring or types."
        ) from None
    for parameter in schema["function"]["parameters"]["properties"].values() if is_brief else ():
        del parameter["description"]
    schema["function"].pop("return", None)
    return schema
