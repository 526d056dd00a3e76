"""`reward=function`: finding the user's own function."""

import importlib
import inspect
import sys
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType

from ppo_lightning.errors import UserError
from ppo_lightning.rewards.protocol import Reward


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
        raise UserError(f"reward.function={reference} failed to load: {describe(error)} Mend it.") from error
    if not callable(reward):
        names = [key for key, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]
        raise UserError(f"reward.function: {where} has no function {name} (it has: {', '.join(names)}). Name one.")
    return reward


def describe(error: Exception) -> str:
    """Return an exception with the first place in the user's own code that it passed."""
    trace = error.__traceback__
    while trace and trace.tb_frame.f_globals.get("__name__", "").startswith(("ppo_lightning.", "importlib", "_frozen")):
        trace = trace.tb_next
    place = f" ({trace.tb_frame.f_code.co_filename}, line {trace.tb_lineno})" if trace else ""
    return f"{type(error).__name__}: {error}{place}."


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
