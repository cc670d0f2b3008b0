"""Opens delimited text, JSON lines, Parquet or a DataFrame as one kind of `Table`."""

import io
import json
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import pandas as pd
import pyarrow as pa
from pyarrow import parquet

from tgplug.errors import DataError
from tgplug.io.parse.files import open_bytes
from tgplug.io.parse.table import Block, ReadOptions, Table, option
from tgplug.io.parse.text_layout import LayoutFinder, find_layout
from tgplug.io.parse.text_table import read_text_table

_BLOCK_ROWS = 100_000
# Numbers stay text, so that a long id keeps every digit.
_JSON = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str)


Source: TypeAlias = str | os.PathLike[str] | pd.DataFrame
Result = TypeVar("Result")


def read_source(
    source: Source,
    options: ReadOptions,
    read: Callable[[Table], Result],
    layout_of: LayoutFinder = find_layout,
) -> Result:
    """What `read` makes of the table in `source`. Its errors name the file."""
    if isinstance(source, pd.DataFrame):
        return read(_frame_table(source))
    if not isinstance(source, str | os.PathLike):
        raise DataError(f"A table comes from a path or a DataFrame, not {type(source).__name__}.")
    path = Path(source).expanduser()
    for encoding in [options.encoding] if options.encoding else [None, "cp1252"]:
        try:
            with open_table(path, replace(options, encoding=encoding), layout_of) as table:
                return read(table)
        except UnicodeError:
            continue
        except DataError as error:
            if str(error).startswith(str(path)):
                raise
            raise DataError(f"{path}: {error}") from None
    raise DataError(
        f"{path} is not text in {options.encoding or 'UTF-8, UTF-16 or Windows-1252'}. "
        f"Save it as UTF-8, or give {option('encoding')}."
    )


@contextmanager
def open_table(
    path: Path, options: ReadOptions, layout_of: LayoutFinder = find_layout
) -> Iterator[Table]:
    """The table in a file, whose format is told from its content."""
    with open_bytes(path) as raw:
        magic = raw.read(4)
    with open_bytes(path) as raw:
        if magic == b"PAR1":
            try:
                yield _parquet_table(parquet.ParquetFile(raw))
            except pa.ArrowInvalid as error:
                raise DataError(f"The Parquet file is damaged ({error}). Copy it again.") from error
            return
        stream = io.TextIOWrapper(raw, options.encoding or json.detect_encoding(magic))
        head = [stream.readline().removeprefix("\ufeff")]
        while head[-1] and (head[-1].isspace() or head[-1].startswith(("# ", "//", "```"))):
            head.append(stream.readline())
        first = head[-1].replace(" ", "").strip()
        if "\0" in first:
            raise DataError(
                "This is neither text nor Parquet. Save the table as CSV, JSON lines or Parquet; "
                f"if it is text, give {option('encoding')}."
            )
        if first in ("[", "{") or first.startswith("[{"):
            raise DataError("This is one JSON document. Write one object a line (JSON lines).")
        if first.startswith('{"'):
            yield _json_table(chain(head, stream))
        else:
            yield read_text_table(stream, head, options, layout_of)


def _frame_table(frame: pd.DataFrame) -> Table:
    if any(name is not None and name not in frame.columns for name in frame.index.names) or (
        isinstance(frame.index, pd.DatetimeIndex) and frame.index.name is None
    ):
        frame = frame.reset_index(allow_duplicates=True)
    columns = [_from_pandas(frame.iloc[:, index]) for index in range(frame.shape[1])]
    unnamed = list(frame.columns) == list(range(frame.shape[1]))
    names = None if unnamed else [str(name).strip() for name in frame.columns]
    return Table(names, iter([Block(columns, range(1, len(frame) + 1))]), "DataFrame", "row")


def _from_pandas(series: pd.Series) -> pa.Array:
    if isinstance(series.dtype, pd.PeriodDtype):
        series = series.dt.start_time
    try:
        column = pa.array(series, from_pandas=True)
    except (pa.ArrowException, OverflowError):  # cells of mixed types
        column = pa.array(series.astype(str).where(series.notna()), pa.string(), from_pandas=True)
    return _plain(column)


def _plain(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    if isinstance(column, pa.ChunkedArray):
        column = column.combine_chunks()
    return column.dictionary_decode() if pa.types.is_dictionary(column.type) else column


def _parquet_table(file: parquet.ParquetFile) -> Table:
    def blocks() -> Iterator[Block]:
        row = 1
        for batch in file.iter_batches(_BLOCK_ROWS):
            yield Block(list(map(_plain, batch.columns)), range(row, row + len(batch)))
            row += len(batch)
        if row == 1:
            yield Block(list(map(_plain, file.schema_arrow.empty_table().columns)), [])

    return Table(file.schema_arrow.names, blocks(), "Parquet", "row")


def _json_table(lines: Iterable[str]) -> Table:
    numbered = enumerate(lines, 1)
    first = _json_records(numbered)
    names = list(dict.fromkeys(name for record in first[0].values() for name in record))

    def blocks() -> Iterator[Block]:
        records, broken = first
        while records or broken:
            columns = [_json_column([row.get(name) for row in records.values()]) for name in names]
            yield Block(columns, list(records), broken)
            records, broken = _json_records(numbered)

    if not names:
        raise DataError("No line is a whole JSON object. Write one object a line (JSON lines).")
    return Table(names, blocks(), "JSON lines")


def _json_records(
    numbered: Iterator[tuple[int, str]],
) -> tuple[dict[int, dict[str, Any]], list[tuple[int, str]]]:
    """The next objects by line number, and the lines that hold none."""
    records, broken = {}, []
    stripped = ((number, line.strip()) for number, line in numbered)
    content = (item for item in stripped if item[1] and not item[1].startswith(("#", "//", "```")))
    for number, line in islice(content, _BLOCK_ROWS):
        try:
            record = _JSON.decode(line)
        except (ValueError, RecursionError):
            record = None
        if isinstance(record, dict):
            records[number] = record
        else:
            broken.append((number, "it is not a whole JSON object"))
    return records, broken


def _json_column(values: list[Any]) -> pa.Array:
    for kind in (pa.string(), pa.list_(pa.string())):
        if kind == pa.string() or not any(isinstance(value, str) for value in values):
            try:
                return pa.array(values, kind)
            except (pa.ArrowException, UnicodeError):
                continue
    text = [None if value is None else str(value) for value in values]
    return pa.array([cell and cell.encode(errors="backslashreplace") for cell in text], pa.string())
