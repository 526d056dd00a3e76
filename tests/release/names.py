"""The names that release 0.1.0 made public, from names.yaml."""

from pathlib import Path

import yaml

NAMES = yaml.safe_load(Path(__file__).with_suffix(".yaml").read_text())


def dotted(values: dict, prefix: str = "") -> dict:
    """Return nested settings under their dotted keys."""
    flat = {}
    for key, value in values.items():
        flat |= dotted(value, f"{prefix}{key}.") if isinstance(value, dict) and value else {f"{prefix}{key}": value}
    return flat


def released_keys(stage: str) -> set[str]:
    """Return the dotted keys of a stage or of a command, with those of every adapter, critic and reward it takes."""
    keys = set(dotted(NAMES["keys"][stage]))
    for group, kinds in NAMES["kinds_taken"].get(stage, {}).items():
        for kind in kinds:
            keys |= dotted(NAMES["kinds"][group][kind], f"{group}.").keys()
    return keys
