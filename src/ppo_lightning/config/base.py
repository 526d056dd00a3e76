"""How settings are declared: dataclasses that check their values when they are made."""

from collections.abc import Mapping
from typing import Annotated, Any, TypeVar, dataclass_transform

from pydantic import BeforeValidator, ConfigDict, Field, TypeAdapter, ValidationError
from pydantic.dataclasses import dataclass
from pydantic_core import ErrorDetails

from ppo_lightning.errors import UserError

T = TypeVar("T")

Count = Annotated[int, Field(gt=0)]
Natural = Annotated[int, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(ge=0, le=1)]

_RULES = ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True, use_attribute_docstrings=True)


@dataclass_transform(kw_only_default=True)
def settings(cls: type[T]) -> type[T]:
    """Declare a group of settings. Nested groups may be given as dicts; a field's docstring is its manual entry."""
    return dataclass(cls, config=_RULES, kw_only=True)  # type: ignore[return-value]


def parse(schema: type[T], values: Mapping[str, Any]) -> T:
    """Build `schema` from plain values, or raise a `UserError` that names each bad key."""
    try:
        return TypeAdapter(schema).validate_python(values)
    except ValidationError as error:
        problems = dict.fromkeys(_explain(problem, values) for problem in error.errors())
        raise UserError("\n".join(problems)) from None


def _explain(problem: ErrorDetails, values: Any) -> str:
    # A location also names the members of unions, which mean nothing to the user. Keep the parts that are keys.
    path = []
    for part in problem["loc"]:
        if isinstance(values, Mapping) and part in values:
            path.append(str(part))
            values = values[part]
    key, reason = ".".join(path), problem["msg"]
    match problem["type"]:
        case "string_type" if values is None:
            return f"{key} is needed. Set it."
        case "string_pattern_mismatch":  # The value is not repeated, since it may be a key given in place of its name.
            return f"{key} is not possible: {reason.lower()[0]}{reason[1:]}."
        case "unexpected_keyword_argument":
            return f"{key} is not a setting here. Remove it; --help lists the settings."
        case "missing":
            return f"{'.'.join([*path, str(problem['loc'][-1])])} is needed. Set it."
        case "union_tag_not_found":
            return f"{key} needs a kind. Set {key}.kind."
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
    """Let a dict for a group of several kinds leave `kind` out."""
    return BeforeValidator(lambda value: {"kind": kind, **value} if isinstance(value, Mapping) else value)
