"""Finding the function that a setting names."""

import contextlib
import importlib
import inspect
import sys
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from ppo_lightning.errors import UserError
from ppo_lightning.user_code.calling import UserFunction, describe


def load_function(reference: str, key: str) -> UserFunction:
    """Return what `FILE.py:NAME` or `package.module:NAME` names. `key` is the setting, for messages."""
    where, _, name = reference.rpartition(":")
    if where.endswith(".py") and not Path(where).expanduser().is_file():
        raise UserError(f"{key}: {where} does not exist (looked from {Path.cwd()}). Give the file's path.")
    try:
        with contextlib.chdir(Path.cwd()):
            module = _import_file(Path(where).expanduser()) if where.endswith(".py") else _import_module(where)
            found, folder = instantiated(getattr(module, name, None)), Path.cwd()
    except (Exception, SystemExit) as error:
        raise UserError(f"{key}={reference} failed to load: {describe(error)}\nMend it.") from error
    if not callable(found):
        names = [own for own, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]
        raise UserError(f"{key}: {where} has no function {name} (it has: {', '.join(names)}). Name one.")
    return UserFunction(found, folder, reference)


def instantiated(function: Any) -> Any:
    """A class is called once, without arguments, and its object is the function."""
    return function() if inspect.isclass(function) else function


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
