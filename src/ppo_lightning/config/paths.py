"""The local paths in a config. They are stored as absolute paths, and published without their folders."""

import glob
import os
from pathlib import Path, PurePath
from typing import Any

from ppo_lightning.config.base import T, values_of, with_values

PATH_KEYS = ("name", "train", "val", "template", "chat_template", "weights_dir", "context", "cwd")
CODE_KEYS = ("function", "factory", "tools", "agent")
"""The settings whose value is `FILE.py:NAME`, or a list of such names."""


def with_absolute_paths(config: T) -> T:
    values = dict(values_of(config))
    absolute = {key: resolved(key, value) for key, value in values.items() if value}
    return with_values(config, {key: path for key, path in absolute.items() if path != values[key]})


def resolved(key: str, value: Any) -> Any:
    """Return the value of a setting, with any file that it names as an absolute path."""
    name = key.rpartition(".")[2]
    if name in (*CODE_KEYS, *PATH_KEYS) and isinstance(value, list | tuple):
        return [resolved(key, item) for item in value]
    if name in CODE_KEYS and isinstance(value, str):
        path, colon, attribute = value.rpartition(":")
        return _absolute(path) + colon + attribute if path.endswith(".py") else value
    if name in ("train", "val") and isinstance(value, str) and is_glob(value) and glob_matches(value):
        return os.path.join(glob.escape(os.getcwd()), os.path.expanduser(value))  # noqa: PTH109, PTH111, PTH118
    if name in PATH_KEYS and isinstance(value, str) and (name, value) != ("chat_template", "auto"):
        return _absolute(value)
    return value


def is_glob(path: str) -> bool:
    """A file's own name may hold brackets or a star."""
    return glob.escape(path) != path and not os.path.exists(os.path.expanduser(path))  # noqa: PTH110, PTH111


def glob_matches(pattern: str) -> list[Path]:
    """Return the files that match, in order of their names. `**` reaches into folders, and hidden files are skipped."""
    paths = map(Path, sorted(glob.glob(os.path.expanduser(pattern), recursive=True)))  # noqa: PTH111, PTH207
    return [path for path in paths if path.is_file()]


def listed(location: str | list[str]) -> list[str]:
    return [location] if isinstance(location, str) else location


def public_name(name: str) -> str:
    """Return the last part of a local path. A Hub id or any other text is returned as it is."""
    path, colon, function = name.rpartition(":") if ".py:" in name else (name, "", "")
    is_local = os.path.isabs(path) or path.startswith(("~", "./", "../")) or os.path.exists(path)  # noqa: PTH110, PTH117
    return PurePath(path).name + colon + function if is_local else name


def _absolute(path: str) -> str:
    # pathlib would raise on a template that is too long to be a path.
    return os.path.realpath(path) if os.path.exists(path) else path  # noqa: PTH110
