"""From a file, a folder or a Hub data set to rows."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ppo_lightning.data.json_rows import as_row, read_json
from ppo_lightning.data.rows import Row, within_limits
from ppo_lightning.data.tables import read_table
from ppo_lightning.errors import UserError, first_line

SAMPLES = Path(__file__).parent.parent / "samples"
SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".txt")
SPLIT_NAMES = {"data.train": ("train",), "data.val": ("validation", "valid", "val", "dev", "test")}
HUB_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::(.+))?")


def find_files(source: str, key: str) -> list[Path]:
    """Return the files that `source` stands for, which are none for a Hub data set."""
    path = SAMPLES / source.removeprefix("sample:") if source.startswith("sample:") else Path(source).expanduser()
    if path.is_dir():
        return _files_in(path, key)
    if path.exists():
        return [path]
    if HUB_NAME.fullmatch(source) and path.suffix.lower() not in SUFFIXES and not path.parent.exists():
        return []
    raise UserError(f"{key}={source} does not exist (looked from {Path.cwd()}). Give a file, a folder or a Hub id.")


def read_rows(source: str, key: str, known: Collection[str], subset: str | None = None) -> Iterator[Row]:
    """Yield the rows of `source` in order. `known` are the plain column names by which a header is recognised."""
    if not (files := find_files(source, key)):
        yield from map(within_limits, _read_hub(source, key, subset))
    elif subset and key == "data.train":
        raise UserError(f"data.subset is for Hub data sets, and {source} is not one. Remove it.")
    for path in files:
        yield from map(within_limits, _read_file(path, known))


def rows_of(items: Iterable[Any], key: str) -> list[Row]:
    """Return the rows of data that the user holds in memory."""
    if isinstance(items, str | Path | Mapping):
        raise UserError(f"Give rows, such as a list or one split of a data set. A file's name belongs in {key}.")
    return [as_row(item, f"{key}, row {number}") for number, item in enumerate(items, 1)]


def files_left_out(source: str, key: str) -> list[str]:
    """Return the data files in the folder `source` that are not read for `key`."""
    if not (folder := Path(source).expanduser()).is_dir():
        return []
    return sorted(str(path.relative_to(folder)) for path in {*_data_files(folder)} - {*_files_in(folder, key)})


def _files_in(folder: Path, key: str) -> list[Path]:
    """Return the files whose names mark the split that `key` asks for, or else those that mark no split."""
    words = {path: re.split(r"[\W_\d]+", str(path.relative_to(folder)).lower()) for path in _data_files(folder)}
    if not words:
        raise UserError(f"{key}={folder} holds no data file. They end in {', '.join(SUFFIXES)}.")
    marks = {name for names in SPLIT_NAMES.values() for name in names}
    splits = [[path for path in words if name in words[path]] for name in SPLIT_NAMES[key]]
    if files := next(filter(None, [*splits, [path for path in words if marks.isdisjoint(words[path])]]), None):
        return files
    raise UserError(f"{key}={folder} holds only files of another split, such as {min(words).name}. Name a file.")


def _data_files(folder: Path) -> list[Path]:
    return [
        path
        for path in sorted(folder.rglob("*"))
        if path.suffix.lower() in SUFFIXES
        and path.stem.lower() not in ("readme", "license", "licence", "dataset_info", "dataset_infos")
        and not any(part.startswith(".") for part in path.relative_to(folder).parts)
    ]


def _read_file(path: Path, known: Collection[str]) -> Iterator[Row]:
    match path.suffix.lower():
        case ".jsonl" | ".ndjson" | ".json":
            return read_json(_text(path), str(path), known)
        case ".csv":
            return read_table(_text(path), str(path), known, ",")
        case ".tsv":
            return read_table(_text(path), str(path), known, "\t")
        case ".txt":
            lines = enumerate(_text(path).split("\n"), 1)
            return (Row({"text": line}, f"{path}, line {number}") for number, line in lines if line.strip())
        case ".parquet":
            return _read_parquet(path)
    raise UserError(f"{path} is of no known kind. Save it as one of {', '.join(SUFFIXES)}.")


def _text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8.") from None


def _read_parquet(path: Path) -> Iterator[Row]:
    from pyarrow import ArrowException, parquet

    try:
        rows = (row for batch in parquet.ParquetFile(path).iter_batches() for row in batch.to_pylist())
        yield from (Row(fields, f"{path}, row {number}") for number, fields in enumerate(rows, 1))
    except ArrowException as error:
        raise UserError(f"{path} is not a whole Parquet file ({first_line(error)}). Save it again.") from None


def _read_hub(source: str, key: str, subset: str | None) -> Iterator[Row]:
    import datasets

    name, _, split = source.partition(":")
    try:
        if not split:
            present = datasets.get_dataset_split_names(name, subset)
            split = next((split for split in SPLIT_NAMES[key] if split in present), present[0])
        dataset = datasets.load_dataset(name, subset, split=split)
    except Exception as error:
        raise UserError(
            f"{key}={source} is no file or folder here, and the Hub did not give it ({first_line(error)})\n"
            "Check the name and the network, set data.subset if it has several, and HF_TOKEN if it is gated."
        ) from error
    return (Row(fields, f"{name}:{split}, row {number}") for number, fields in enumerate(dataset, 1))
