"""Writes a table in the format that its file's name asks for. Ids stay exact, and stay text."""

import io
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from tgplug.errors import SettingError
from tgplug.storage.files import write_whole

# A spreadsheet may also begin a cell after a semicolon, a tab or a line end, in spite of quotes.
_FORMULA = re.compile(r'(?:^|(?<=[;\t\r\n]))(?=[ "]*[-+=@＝＋－＠])(?![-+]?[\d.]*\Z)')
_NOT_IN_XML = re.compile("[\0-\x08\x0b-\x1f\ufffe\uffff]")
_SHEET_ROWS = 1_048_575


def _text(table: Any, separator: str = ",") -> bytes:
    escaped = table.replace(_FORMULA, "'", regex=True)
    return escaped.to_csv(sep=separator, index=False, lineterminator="\r\n").encode("utf-8-sig")


def _workbook(table: Any) -> bytes:
    import pandas as pd

    if len(table) > _SHEET_ROWS:
        raise SettingError(f"A sheet holds {_SHEET_ROWS:,} rows. Write .parquet or .csv instead.")
    with pd.ExcelWriter(file := io.BytesIO(), engine="openpyxl") as writer:
        table.replace(_NOT_IN_XML, "\ufffd", regex=True).to_excel(writer, index=False)
        cells = (cell for row in writer.book.active for cell in row)
        for cell in (cell for cell in cells if isinstance(cell.value, str)):
            cell.data_type = "s"  # Not a formula, as openpyxl makes of "=1+1".
            cell.number_format = "@"
    return file.getvalue()


FORMATS: dict[str, Callable[[Any], bytes]] = {
    ".csv": _text,
    ".txt": _text,
    ".tsv": partial(_text, separator="\t"),
    ".parquet": lambda table: table.to_parquet(index=False),
    ".json": lambda table: table.to_json(orient="records").encode(),
    ".jsonl": lambda table: table.to_json(orient="records", lines=True).encode(),
    ".xlsx": _workbook,
}


def write_table(path: Path, table: Any) -> None:
    write_whole(path, FORMATS[path.suffix.lower()](table))
