"""Where a command's results go. Nothing that exists is overwritten."""

import logging
import sys
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from ppo_lightning.data.rows import Row, plain_name
from ppo_lightning.errors import UserError

if TYPE_CHECKING:
    from ppo_lightning.generation.chat import Journal

log = logging.getLogger(__name__)


def new_path(given: str | None, default: Path, key: str) -> Path:
    """Return the path `given`, or else `default`, numbered if need be."""
    if given is None:
        numbered = (default.with_stem(f"{default.stem}_{n}") if n > 1 else default for n in range(1, sys.maxsize))
        return next(path for path in numbered if not path.exists())
    path = Path(given).expanduser()
    if path.exists() and (path.is_file() or path.samefile(Path.cwd()) or any(path.iterdir())):
        raise UserError(f"{key}={given} already exists. Give a new name.")
    return path


def new_data_file(given: str | None, source: str | None, ending: str) -> Path:
    """Return the file `given`, or else one that is named after `source`."""
    stem = f"{Path(source.removeprefix('sample:')).stem}_" if source else ""
    path = new_path(given, Path(f"{stem}{ending}.jsonl"), "output")
    if path.suffix not in (".jsonl", ".json") or path.is_dir():
        raise UserError(f"output={path} will hold JSON. Give a file name that ends in .jsonl or .json.")
    return path


def refuse_taken_columns(rows: Iterable[Row], columns: Collection[str], cure: str) -> None:
    """Refuse to add `columns` to rows that have one of them, in any spelling that is read as the same."""
    wanted = {*map(plain_name, columns)}
    for row in rows:
        if taken := next((name for name in row.fields if plain_name(name) in wanted), None):
            raise row.error(f"there is a column {taken} already. {cure}")


@contextmanager
def journal_for(output: Path) -> Iterator["Journal"]:
    """Keep replies beside `output` until that is written, so that the same command can go on after a stop."""
    from ppo_lightning.generation.chat import Journal

    output.parent.mkdir(parents=True, exist_ok=True)
    journal = Journal(path := output.with_name(f"{output.name}.replies"))
    if journal.replies:
        log.info("Going on with the %d replies in %s", len(journal.replies), path)
    yield journal
    path.unlink(missing_ok=True)
