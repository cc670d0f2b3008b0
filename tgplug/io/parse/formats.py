"""Opens delimited text, JSON lines, Parquet or a DataFrame as one kind of `Table`.

Format and compression are told from the content, since file names often mislead.
"""

import bz2
import gzip
import io
import json
import lzma
import os
import sys
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import Any, BinaryIO, TextIO, TypeAlias, TypeVar

import pandas as pd
import pyarrow as pa
from pyarrow import parquet

from tgplug.errors import DataError
from tgplug.io.parse.table import Block, ReadOptions, Table, option
from tgplug.io.parse.text import LayoutFinder, find_layout, read_text_table

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

Source: TypeAlias = str | os.PathLike[str] | pd.DataFrame
Result = TypeVar("Result")

_BLOCK_ROWS = 100_000
_WORKBOOK = "is a spreadsheet workbook. Save its sheet as CSV and read that."
_MARKED_ENCODINGS = ("utf-8-sig", "utf-16", "utf-32")
# Numbers stay text, so that a long id keeps every digit.
_JSON = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str)
_DAMAGE = (EOFError, OSError, lzma.LZMAError, zipfile.BadZipFile, zlib.error, zstd.ZstdError)
# The Pushshift dumps were packed with the longest window that zstd has.
_LONG_WINDOW: dict[int, int] = {zstd.DecompressionParameter.window_log_max: 31}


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
    try:
        with open_table(path, options, layout_of) as table:
            return read(table)
    except DataError as error:
        if str(error).startswith(str(path)):
            raise
        raise DataError(f"{path}: {error}") from None


@contextmanager
def open_table(
    path: Path, options: ReadOptions, layout_of: LayoutFinder = find_layout
) -> Iterator[Table]:
    """The table in a file, whose format is told from its content."""
    with open_bytes(path) as raw:
        magic = raw.read(4)
        raw.seek(0)
        if magic == b"PAR1":
            try:
                file = parquet.ParquetFile(raw)
                yield Table(file.schema_arrow.names, _parquet_blocks(file), "Parquet", "row")
            except pa.ArrowInvalid as error:
                raise DataError(f"The Parquet file is damaged ({error}). Copy it again.") from error
            return
        # JSON's rule suits any text: what a byte-order mark says, or else UTF-8.
        encoding: str = json.detect_encoding(magic)
        if options.encoding and encoding not in _MARKED_ENCODINGS:
            encoding = options.encoding
        try:
            with io.TextIOWrapper(raw, encoding) as stream:
                yield _text_or_json_table(stream, options, layout_of)
        except UnicodeError as error:
            raise DataError(
                f"{path} is neither Parquet nor text in the encoding {encoding}. Save it as CSV in "
                f"UTF-8, or name its encoding with {option('encoding')}: cp1252 for Western "
                "Windows, cp1251 for Cyrillic, cp932 for Japanese and so on."
            ) from error


def _text_or_json_table(stream: TextIO, options: ReadOptions, layout_of: LayoutFinder) -> Table:
    head = [stream.readline().removeprefix("\ufeff")]
    while head[-1] and (head[-1].isspace() or head[-1].startswith(("# ", "//", "```"))):
        head.append(stream.readline())
    first = head[-1].replace(" ", "").strip()
    if "\0" in first:
        raise UnicodeError("no text holds a NUL")
    if first in ("[", "{") or first.startswith("[{"):
        raise DataError("This is one JSON document. Write one object a line (JSON lines).")
    if first.startswith('{"'):
        return _json_table(chain(head, stream))
    return read_text_table(stream, head, options, layout_of)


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
    return _plain_array(column)


def _plain_array(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    if isinstance(column, pa.ChunkedArray):
        column = column.combine_chunks()
    return column.dictionary_decode() if pa.types.is_dictionary(column.type) else column


def _parquet_blocks(file: parquet.ParquetFile) -> Iterator[Block]:
    row = 1
    for batch in file.iter_batches(_BLOCK_ROWS):
        yield Block(list(map(_plain_array, batch.columns)), range(row, row + len(batch)))
        row += len(batch)
    if row == 1:
        yield Block(list(map(_plain_array, file.schema_arrow.empty_table().columns)), [])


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
    records = {}
    broken = []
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


@contextmanager
def open_bytes(path: Path) -> Iterator[BinaryIO]:
    """The unpacked bytes of `path`. Damage met while reading them raises `DataError`."""
    if not path.is_file():
        cause = "is not a regular file" if path.exists() else "does not exist"
        raise DataError(f"{path} {cause}. Give the path of a file.")
    try:
        with path.open("rb") as raw, _unpacked(raw, path) as stream:
            yield stream
    except _DAMAGE as error:
        raise DataError(
            f"{path} cannot be read: {error}. If it is damaged or cut off, copy it again."
        ) from error


def _unpacked(raw: BinaryIO, path: Path) -> Any:
    magic = raw.read(10)
    raw.seek(0)
    if magic.startswith(b"\x1f\x8b"):
        return gzip.open(raw)
    if magic.startswith(b"BZh") and magic.endswith(b"1AY&SY"):
        return bz2.open(raw)
    if magic.startswith(b"\xfd7zXZ"):
        return lzma.open(raw)
    if magic.startswith(b"\x28\xb5\x2f\xfd"):
        return zstd.open(raw, options=_LONG_WINDOW)
    if magic.startswith(b"PK\x03\x04"):
        return _only_member(zipfile.ZipFile(raw), path)
    if magic.startswith(b"\xd0\xcf\x11\xe0"):
        raise DataError(f"{path} {_WORKBOOK}")
    return raw


def _only_member(archive: zipfile.ZipFile, path: Path) -> Any:
    names = [name for name in archive.namelist() if not name.endswith("/")]
    names = [name for name in names if not name.startswith("__MACOSX/")]
    if {"[Content_Types].xml", "content.xml"} & set(names):
        raise DataError(f"{path} {_WORKBOOK}")
    if len(names) != 1:
        raise DataError(f"{path} holds {len(names)} files. Unpack it and name the one to read.")
    try:
        return archive.open(names[0])
    except RuntimeError as error:  # a password, or a method that Python lacks
        raise DataError(f"{path} cannot be unpacked: {error}. Unpack it first.") from error
