"""Excel workbooks. A sheet gives the rows that it would give if it were saved as CSV."""

import warnings
from collections.abc import Collection, Iterator
from datetime import datetime, time
from io import BytesIO
from pathlib import Path
from typing import Any

from ppo_lightning.data.rows import Row
from ppo_lightning.data.tables import find_header, rows_below
from ppo_lightning.errors import UserError, first_line


def read_sheet(content: Path | BytesIO, file: str, known: Collection[str], name: str | None) -> Iterator[Row]:
    """Yield the rows of the sheet `name` or, without one, of the only sheet that is not empty."""
    values, formulas = (_load(content, file, computed) for computed in (True, False))
    filled = [sheet.title for sheet in formulas.worksheets if any(x is not None for row in sheet.values for x in row)]
    if not filled:
        return
    if name not in filled and (name or len(filled) > 1):
        raise UserError(f"{file} has the sheets {', '.join(filled)}. Set data.subset to the one to read.")
    name = name or filled[0]
    place, records = f"{file}, sheet {name}, row", []
    for number, row in enumerate(formulas[name].iter_rows(min_row=1), 1):
        cells = [values[name].cell(number, cell.column) for cell in row]
        for written, cell in zip(row, cells, strict=True):
            # A formula that gives an empty text has no value either, but it has the type of text.
            if cell.data_type == "e" or (written.data_type == "f" and cell.value is None and cell.data_type == "n"):
                raise UserError(
                    f"{place} {number}: the formula in {cell.coordinate} has no result ({cell.value or 'none saved'}). "
                    "Mend it in a spreadsheet program, and save the file there."
                )
        if any(map(str.strip, texts := [_as_text(cell.value) for cell in cells])):
            records.append((number, texts))
    if header := find_header(records, known):
        yield from rows_below(header, records, place)


def _load(content: Path | BytesIO, file: str, computed: bool) -> Any:
    from openpyxl import load_workbook

    try:
        with warnings.catch_warnings(action="ignore"):  # They are about styles and charts.
            return load_workbook(content, data_only=computed)
    except Exception as error:
        raise UserError(f"{file} is not a whole Excel workbook ({first_line(error)}). Save it again.") from None


def _as_text(value: Any) -> str:
    from openpyxl.utils.escape import unescape

    match value:
        case None:
            return ""
        case float():
            return f"{value:.15g}"  # Excel shows this many digits.
        case datetime() if value.time() == time():
            return str(value.date())
        case str():
            return unescape(value).replace("\r\n", "\n")
    return str(value)
