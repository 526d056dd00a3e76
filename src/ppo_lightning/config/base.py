"""How settings are declared: dataclasses that check their values when they are made."""

from collections.abc import Iterator, Mapping
from dataclasses import is_dataclass, replace
from functools import wraps
from itertools import pairwise
from typing import Annotated, Any, TypeVar, dataclass_transform

from pydantic import BeforeValidator, ConfigDict, Field, ValidationError
from pydantic.dataclasses import dataclass
from pydantic_core import ErrorDetails

from ppo_lightning.errors import UserError

T = TypeVar("T")

Count = Annotated[int, Field(gt=0)]
Natural = Annotated[int, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(ge=0, le=1)]

_RULES = ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)


class ConfigError(UserError, ValueError):
    """A config has a key that does not exist or a value that is impossible. The message lists every such mistake."""


@dataclass_transform(kw_only_default=True, frozen_default=True)
def settings(cls: type[T]) -> type[T]:
    """Declare a frozen group of settings. A nested group may be a dict, and a field's docstring is its manual entry."""
    schema: Any = dataclass(cls, config=_RULES, kw_only=True, frozen=True)
    validate = schema.__init__

    @wraps(validate)
    def __init__(self: Any, /, *args: Any, **values: Any) -> None:
        try:
            validate(self, *args, **values)
        except ValidationError as error:
            problems = dict.fromkeys(_explain(problem, values) for problem in error.errors())
            raise ConfigError("\n".join(problems)) from None

    schema.__init__ = __init__
    return schema


def parse(schema: type[T], values: Mapping[str, Any]) -> T:
    return schema(**values)


def with_values(config: T, values: Mapping[str, Any]) -> T:
    """Return a copy of `config` with other values for some dotted keys, such as `model.name`."""
    changes: dict[str, Any] = {}
    nested: dict[str, dict[str, Any]] = {}
    for key, value in values.items():
        name, _, rest = key.partition(".")
        if rest:
            nested.setdefault(name, {})[rest] = value
        else:
            changes[name] = value
    fields = config if isinstance(config, dict) else vars(config)
    changes |= {name: with_values(fields[name], inner) for name, inner in nested.items()}
    return config | changes if isinstance(config, dict) else replace(config, **changes)  # type: ignore[return-value, type-var]


def values_of(config: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the dotted key and the value of each setting. The plain entries of a free-form dict are not settings."""
    for name, value in (config if isinstance(config, dict) else vars(config)).items():
        if is_dataclass(value) or isinstance(value, dict):
            yield from values_of(value, f"{prefix}{name}.")
        elif is_dataclass(config):
            yield f"{prefix}{name}", value


def _explain(problem: ErrorDetails, values: Any) -> str:
    # pydantic's location also names the members of unions, which mean nothing to the user. Keep only the keys.
    path = []
    for part, following in pairwise([*problem["loc"], None]):
        # A kind may have the name of one of its own keys, as `env=agent` has. The key at fault then follows it.
        if (
            isinstance(values, Mapping)
            and part in values
            and (isinstance(values[part], Mapping) or following not in values)
        ):
            path.append(str(part))
            values = values[part]
    key = ".".join(path)
    reason = problem["msg"]
    match problem["type"]:
        case "string_type" if values is None:
            return f"{key} is needed. Set it."
        case "string_pattern_mismatch":  # Do not print the value: it may be an API key, pasted by mistake.
            return f"{key} is not possible: {reason.lower()[0]}{reason[1:]}."
        case "unexpected_positional_argument":
            return "Settings are given by name, as in PPOConfig(seed=1)."
        case "unexpected_keyword_argument" if key in ("max_steps", "max_epochs"):
            return f"{key} is not a setting here. In Python, pass it to the Trainer."
        case "unexpected_keyword_argument":
            return f"{key} is not a setting here. Remove it; --help and docs/config.md list the settings."
        case "missing":
            return f"{'.'.join([*path, str(problem['loc'][-1])])} is needed. Set it."
        case "union_tag_not_found":
            return f"{key} needs a kind. Set {key}.kind."
        case "model_attributes_type" | "dataclass_type":
            return f"{key}={values!r} is not possible: it is a group of settings. In Python, give it as a dict."
        case "int_parsing":
            return f"{key}={values!r} is not possible: it should be a whole number."
        case "union_tag_invalid":
            return f"There is no {key}={problem['ctx']['tag']}. Choose one of: {problem['ctx']['expected_tags']}."
        case "value_error":
            return reason.removeprefix("Value error, ")
    return f"{key}={values!r} is not possible: it {reason.removeprefix('Input ')}."


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return nested settings under their dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
    return flat


def kind_by_default(kind: str) -> BeforeValidator:
    """Allow the dict for a group that has several kinds to leave out its `kind`."""
    return BeforeValidator(lambda value: {"kind": kind, **value} if isinstance(value, Mapping) else value)
