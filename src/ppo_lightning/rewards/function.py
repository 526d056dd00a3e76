"""`reward=function`: finding the user's own function, and giving it the arguments that it asks for."""

import asyncio
import importlib
import inspect
import sys
import traceback
from collections.abc import Iterable, Iterator, Sequence
from copy import deepcopy
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

from ppo_lightning.data.conversations import message
from ppo_lightning.data.layouts import Record
from ppo_lightning.data.rows import MISSING, lookup
from ppo_lightning.errors import UserError
from ppo_lightning.rewards.protocol import Reward
from ppo_lightning.rewards.term import RewardTerm


class Raised(UserError):
    """The user's function raised, on a row that is not yet known."""


class Misfit(UserError):
    """The function's arguments or its answer have the wrong form, which no other try will mend."""


class Function(RewardTerm[None]):
    state = SimpleNamespace(global_step=0, max_steps=0)
    """What TRL calls `trainer_state`."""

    def __init__(self, reward: Reward) -> None:
        self.settings, reward = None, reward() if inspect.isclass(reward) else reward
        self.reward, self.name = reward, getattr(reward, "__name__", type(reward).__name__)

    def __call__(self, records: Sequence[Record]) -> list[Any]:
        arguments = deepcopy(self._arguments(records))
        try:
            answer: Any = self.reward(**arguments)
            answer = asyncio.run(answer) if inspect.iscoroutine(answer) else answer
            answer = list(answer) if isinstance(answer, Iterator) else answer
        except Exception as error:
            if isinstance(error, KeyError) and self._is_withheld(key := str(error).strip("'"), arguments, records):
                raise Misfit(
                    f"The reward {self.name} looked for `{key}`, which only comes by name. Declare it as an argument."
                ) from error
            raise Raised(f"the reward {self.name} raised {describe(error)}\nMend it, and run again.") from error
        is_scalar = isinstance(answer, str | dict) or getattr(answer, "ndim", None) == 0
        is_list = isinstance(answer, Iterable) and not is_scalar
        values = list(answer) if is_list else []
        if len(values) != len(records):
            gave = f"{len(values)} scores" if is_list else f"a {type(answer).__name__}"
            raise Misfit(
                f"The reward {self.name} returned {gave} for {len(records)} completions. Return a list with one each."
            )
        return values

    def _arguments(self, records: Sequence[Record]) -> dict[str, Any]:
        batch, parameters = _batch(records), inspect.signature(self.reward).parameters.values()
        on_request = self._on_request(records)
        arguments = dict(batch) if any(p.kind is p.VAR_KEYWORD for p in parameters) else {}
        for parameter in parameters:
            if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                continue
            if (column := lookup(on_request | batch, parameter.name)) is not MISSING:
                arguments[parameter.name] = column
            elif parameter.default is parameter.empty:
                raise Misfit(
                    f"The reward {self.name} takes `{parameter.name}`, which is not among {', '.join(batch)}. "
                    f"Rename the argument, or add that column to the data ({records[0].row.where})."
                )
        return arguments

    def _on_request(self, records: Sequence[Record]) -> dict[str, Any]:
        return {"completion_ids": [list(record.ids) for record in records], "trainer_state": self.state}

    def _is_withheld(self, key: str, arguments: dict[str, Any], records: Sequence[Record]) -> bool:
        """Tell whether the function has `**columns`, and would get `key` only by declaring it."""
        takes_all = any(p.kind is p.VAR_KEYWORD for p in inspect.signature(self.reward).parameters.values())
        offered = self._on_request(records) | _batch(records)
        return takes_all and key not in arguments and lookup(offered, key) is not MISSING


def _batch(records: Sequence[Record]) -> dict[str, list[Any]]:
    names = dict.fromkeys(name for record in records for name in record.row.fields)
    batch: dict[str, list[Any]] = {
        "prompts": [record.prompt for record in records],
        "completions": [
            record.completion if isinstance(record.prompt, str) else [message("assistant", record.completion)]
            for record in records
        ],
    }
    # A column that is called like one of our own arguments gets a prefix.
    columns = {name: f"data_{name}" if name in batch else name for name in names}
    return batch | {key: [record.row.fields.get(name) for record in records] for name, key in columns.items()}


def load_function(reference: str) -> Reward:
    """Return what `FILE.py:NAME` or `package.module:NAME` names. A class is called once, without arguments."""
    where, _, name = reference.rpartition(":")
    if where.endswith(".py") and not Path(where).expanduser().is_file():
        raise UserError(f"reward.function: {where} does not exist (looked from {Path.cwd()}). Give the file's path.")
    try:
        module = _import_file(Path(where).expanduser()) if where.endswith(".py") else _import_module(where)
        found = getattr(module, name, None)
        reward = found() if inspect.isclass(found) else found
    except Exception as error:
        raise UserError(f"reward.function={reference} failed to load: {describe(error)}\nMend it.") from error
    if not callable(reward):
        names = [key for key, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]
        raise UserError(f"reward.function: {where} has no function {name} (it has: {', '.join(names)}). Name one.")
    return reward


def describe(error: Exception) -> str:
    """Return an exception with the frames that it passed, from the user's own code on."""
    trace = error.__traceback__
    while trace and trace.tb_frame.f_globals.get("__name__", "").startswith(
        ("ppo_lightning.", "importlib", "_frozen", "asyncio")
    ):
        trace = trace.tb_next
    return f"{type(error).__name__}: {error}\n{''.join(traceback.format_tb(trace))}".rstrip()


def _import_file(path: Path) -> ModuleType:
    spec = spec_from_file_location(f"_reward_{path.stem}", path.resolve())
    assert spec is not None and spec.loader is not None
    _search_in(path.resolve().parent)
    module = sys.modules[spec.name] = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _import_module(name: str) -> ModuleType:
    _search_in(Path.cwd())
    return importlib.import_module(name)


def _search_in(folder: Path) -> None:
    """Let the user's code import its neighbours, as it could if they ran it themselves."""
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
