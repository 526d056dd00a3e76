"""Writing files and folders so that a reader finds the old one or the new one, and never a part."""

import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a path beside `path` at which to make a file or a folder, and move that into place on success."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.partial")
    remove(draft)
    try:
        yield draft
        if draft.is_dir():
            for file in draft.iterdir():
                flush(file)
            remove(path)
        else:
            flush(draft)
        draft.replace(path)
        flush(path.parent)
    finally:
        remove(draft)


def flush(path: Path) -> None:
    """Wait until a file's content, or a folder's list of names, is on the disk."""
    if path.is_dir() and os.name != "posix":
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    with replacing(path) as draft:
        draft.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")


def json_line(value: Any) -> str:
    """Return one line of JSON Lines. Text is readable, but for what would break a line or steer a terminal."""
    line = json.dumps(value, ensure_ascii=False, default=str)
    return "".join(c if c.isprintable() else json.dumps(c)[1:-1] for c in line) + "\n"


def write_rows(path: Path, rows: Iterable[Any]) -> None:
    """Write JSON Lines or, under a name that ends in `.json`, an array."""
    with replacing(path) as draft, draft.open("w", encoding="utf-8") as file:
        if path.suffix == ".json":
            file.write("[\n" + ",\n".join(json_line(row).rstrip() for row in rows) + "\n]\n")
        else:
            file.writelines(map(json_line, rows))
