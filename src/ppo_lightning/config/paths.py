"""Making the local paths in a config absolute, so that later commands find them from any folder."""

import os
from dataclasses import is_dataclass
from typing import Any

PATH_KEYS = ("name", "train", "val", "template", "chat_template", "function")


def make_paths_absolute(settings: Any) -> None:
    for key, value in (settings if isinstance(settings, dict) else vars(settings)).items():
        if is_dataclass(value) or isinstance(value, dict):
            make_paths_absolute(value)
        elif key in PATH_KEYS and isinstance(value, str) and (key, value) != ("chat_template", "auto"):
            path, colon, name = value.rpartition(":") if key == "function" else (value, "", "")
            # pathlib would raise on a template that is too long to be a path.
            if os.path.exists(path) and (key != "function" or path.endswith(".py")):  # noqa: PTH110
                setattr(settings, key, os.path.realpath(path) + colon + name)
