"""Opens text, JSON lines, Parquet, workbooks, folders and tables in memory as one kind of `Table`.

A file's compression and format are told from its content, since names often mislead. One that is
beyond the reader's limits is refused.
"""

import bz2
import gzip
import io
import json
import lzma
import os
import re
import sys
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any, BinaryIO, TextIO, TypeAlias
from urllib.parse import unquote

import pandas as pd
import pyarrow as pa
from pyarrow import parquet

from tgplug.errors import DataError
from tgplug.io.parse import cells
from tgplug.io.parse.column_names import key
from tgplug.io.parse.table import Block, Question, ReadOptions, Table, option, require_within
from tgplug.io.parse.text import first_lines, read_text_table

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

File: TypeAlias = str | os.PathLike[str]
Source: TypeAlias = File | Sequence[File] | pd.DataFrame | pa.RecordBatchReader
"""The last stands for anything with Arrow's stream interface."""

_PATH = (str, os.PathLike)
_BLOCK_ROWS = 100_000
_MARKED_ENCODINGS = ("utf-8-sig", "utf-16", "utf-32")
_NO_TABLE = re.compile(r"(^|/)([._~]|readme)|\.(md|crc)$", re.IGNORECASE)
# Numbers stay text, so that a long id keeps every digit.
_JSON = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str)
_PARQUET = b"PAR1"
_WORKBOOK = b"PK\x03\x04"
_DAMAGE = (EOFError, OSError, lzma.LZMAError, zipfile.BadZipFile, zlib.error, zstd.ZstdError)
# The Pushshift dumps were packed with the longest window that zstd has.
_LONG_WINDOW: dict[int, int] = {zstd.DecompressionParameter.window_log_max: 31}
_SMALL_BYTES = 32_000_000


@contextmanager
def open_table(source: Any, options: ReadOptions) -> Iterator[Table]:
    """The table in a `Source`. Errors name its file."""
    try:
        if isinstance(source, pd.DataFrame):
            yield _frame_table(source)
        elif hasattr(source, "__arrow_c_stream__"):
            reader = pa.RecordBatchReader.from_stream(source)
            yield _arrow_table(reader.schema, reader, "Arrow")
        elif isinstance(source, list | tuple) and all(isinstance(one, _PATH) for one in source):
            yield _joined(list(map(Path, source)), options)
        elif not isinstance(source, _PATH):
            kinds = "a path, a list of paths, a DataFrame or an Arrow stream"
            raise DataError(f"A table comes from {kinds}, not {type(source).__name__}.")
        elif (path := Path(source).expanduser()).is_dir():
            inside = (file.relative_to(path).as_posix() for file in sorted(path.rglob("*")))
            named = (path / name for name in inside if not _NO_TABLE.search(name))
            files = [file for file in named if file.is_file() and file.stat().st_size]
            yield _joined(files, options)
        else:
            name, mark, sheet = str(path).partition(".xlsx#")
            with open_bytes(Path(name + mark[:-1]), checked=not options.rehearsal) as raw:
                yield from _file_table(raw, sheet, options)
    except MemoryError:
        raise DataError("The table does not fit in memory. Split it into several.") from None


def _file_table(raw: BinaryIO, sheet: str, options: ReadOptions) -> Iterator[Table]:
    magic = raw.read(4)
    raw.seek(0)
    # JSON's rule suits any text: what a byte-order mark says, or else UTF-8.
    encoding: str = json.detect_encoding(magic)
    if options.encoding and encoding not in _MARKED_ENCODINGS:
        encoding = options.encoding
    try:
        if magic == _PARQUET:
            file = parquet.ParquetFile(raw)
            require_within("rows", file.metadata.num_rows)
            _require_plausible_packing(8 * file.metadata.num_rows, raw.seek(0, 2))
            yield _arrow_table(file.schema_arrow, file.iter_batches(_BLOCK_ROWS), "Parquet")
        elif magic == _WORKBOOK:
            text = io.StringIO(_sheet_as_csv(raw, sheet), newline=None)
            table = _text_table(text, replace(options, separator=","))
            yield replace(table, description="workbook")
        else:
            with io.TextIOWrapper(raw, encoding) as stream:
                yield _text_table(stream, options)
    except pa.ArrowInvalid as error:
        raise DataError(f"The file is damaged ({error}). Copy it again.") from error
    except UnicodeError:
        cause = f"This is neither Parquet nor text in the encoding {encoding}. Save it in UTF-8"
        usual = "cp1252 for Western Windows, cp1251 for Cyrillic, cp932 for Japanese and so on"
        raise Question(
            f"{cause}, or give {option('encoding')}: {usual}.", encoding="cp850"
        ) from None


def _joined(files: list[Path], options: ReadOptions) -> Table:
    """The rows of all `files`, in the columns of the first. A folder `day=3` adds a column."""
    if not files:
        raise DataError("The folder or list holds no file. Give one that has a table.")
    with open_table(files[0], options) as first:
        names = first.names or list(map(str, range(len(next(first.blocks).columns))))
    added = [name for name in _partitions(files[0]) if first.names and name not in names]

    def blocks(file: Path) -> Iterator[Block]:
        with open_table(file, options) as table:
            for block in table.blocks:
                own = table.names or list(map(str, range(len(block.columns))))
                named = dict(zip([*map(key, own), *own], 2 * block.columns, strict=True))
                found = [named.get(name, named.get(key(name))) for name in names]
                if sum(column is not None for column in found) < 2:
                    raise DataError(f"Its columns are not those of {files[0]}. Leave it out.")
                blank = pa.nulls(len(block.lines), pa.string())
                columns = [blank if column is None else column for column in found]
                columns += [blank.fill_null(_partitions(file).get(name, "")) for name in added]
                yield replace(block, columns=columns, file=file)

    rows = chain.from_iterable(map(blocks, dict.fromkeys(files)))
    return replace(first, names=first.names and names + added, blocks=rows, partitions=added)


def _partitions(file: Path) -> dict[str, str]:
    pairs = re.findall(
        r"([^/=]+)=(?!__HIVE_DEFAULT)([^/]*)/(?=(?:[^/]+=[^/]*/)*[^/]*$)", file.as_posix()
    )
    return {name: unquote(value) for name, value in pairs}


def _sheet_as_csv(raw: BinaryIO, name: str) -> str:
    """As text, a sheet has its titles and its header found like any other."""
    try:
        with pd.ExcelFile(raw, engine="openpyxl") as book:
            sheets = [sheet for sheet in book.book.worksheets if name in ("", sheet.title)]
            # A sheet of notes has one cell to a row.
            chosen = [s for s in sheets if any(len(r) - r.count(None) > 1 for r in s.values)]
            if len(chosen) != 1:
                cure = "Name the one with the table after the file, as in book.xlsx#Sheet1."
                raise DataError(f"Its sheets are {book.sheet_names}. {cure}")
            require_within("cells", (chosen[0].max_row or 0) * (chosen[0].max_column or 0))
            frame = pd.read_excel(book, chosen[0].title, header=None, dtype=object, na_filter=False)
    except (KeyError, SyntaxError) as error:
        raise DataError(f"The workbook is damaged ({error}). Save it again.") from error

    def spelled(cell: Any) -> str:
        is_rounded = isinstance(cell, int) and cell >= 10**15  # A sheet keeps 15 digits.
        return f"{cell:.15E}" if is_rounded else str(cell).removesuffix(" 00:00:00")

    return str(frame.loc[:, (frame != "").any()].map(spelled).to_csv(header=False, index=False))


def _text_table(stream: TextIO, options: ReadOptions) -> Table:
    head = first_lines(stream)
    content = (line for line in head if line.strip() and not line.startswith(("# ", "//", "```")))
    first = next(content, "").replace(" ", "").strip()
    if "\0" in first:
        raise UnicodeError("no text holds a NUL")
    if first in ("[", "{") or first.startswith("[{"):
        raise DataError("This is one JSON document. Write one object a line (JSON lines).")
    if first.startswith('{"'):
        return _json_table(chain(head, stream))
    return read_text_table(stream, head, options)


def _frame_table(frame: pd.DataFrame) -> Table:
    is_dated = isinstance(frame.index, pd.DatetimeIndex)
    if any(name not in frame and (name is not None or is_dated) for name in frame.index.names):
        frame = frame.reset_index(allow_duplicates=True)
    columns = [_from_pandas(series) for _, series in frame.items()]
    whole = pa.table(columns, [str(name) for name in frame.columns])
    table = _arrow_table(whole.schema, [whole], "DataFrame")
    return replace(table, names=None) if list(frame) == list(range(len(columns))) else table


def _from_pandas(series: pd.Series) -> pa.Array:
    if isinstance(series.dtype, pd.PeriodDtype):
        series = series.dt.start_time
    try:
        return pa.array(series, from_pandas=True)
    except (pa.ArrowException, OverflowError):  # cells of mixed types
        return pa.array(series.astype(str).where(series.notna()), pa.string(), from_pandas=True)


def _arrow_table(schema: pa.Schema, batches: Iterable[Any], description: str) -> Table:
    def flat(table: pa.Table) -> pa.Table:
        return flat(table.flatten()) if any(map(pa.types.is_struct, table.schema.types)) else table

    def blocks() -> Iterator[Block]:
        row = 1
        for batch in chain(batches, [empty]):
            parts = (c.chunks or [pa.nulls(0, c.type)] for c in flat(pa.table(batch)).columns)
            columns = [pa.concat_arrays(list(map(cells.plain, chunks))) for chunks in parts]
            yield Block(columns, range(row, row + len(batch)), word="row")
            row += len(batch)

    empty = flat(pa.table([pa.nulls(0, kind) for kind in schema.types], schema.names))
    return Table([name.strip() for name in empty.column_names], blocks(), description)


def _json_table(lines: Iterable[str]) -> Table:
    stripped = ((number, line.strip()) for number, line in enumerate(lines, 1))
    content = (item for item in stripped if item[1] and not item[1].startswith(("#", "//", "```")))
    batches = iter(lambda: {n: _record(line) for n, line in islice(content, _BLOCK_ROWS)}, {})
    first = next(batches)
    names = list(dict.fromkeys(name for record in first.values() for name in record or ()))
    if not names:
        raise DataError("No line is a whole JSON object. Write one object a line (JSON lines).")

    def block(batch: dict[int, Any]) -> Block:
        whole = {number: record for number, record in batch.items() if record is not None}
        columns = [_json_column([row.get(name) for row in whole.values()]) for name in names]
        broken = [(n, "it is not a whole JSON object") for n in batch if n not in whole]
        return Block(columns, list(whole), broken)

    return Table(names, map(block, chain([first], batches)), "JSON lines")


def _record(line: str) -> dict[str, Any] | None:
    """The line's object, with the keys of nested ones joined by points."""
    try:
        record = _JSON.decode(line)
    except (ValueError, RecursionError):
        return None
    while line[0] == "{" and (nested := [k for k, v in record.items() if isinstance(v, dict)]):
        for outer in nested:
            record |= {f"{outer}.{key}": value for key, value in record.pop(outer).items()}
    return record if line[0] == "{" else None


def _json_column(values: list[Any]) -> pa.Array:
    is_list = {type(value) for value in values if value is not None} == {list}
    try:
        return pa.array(values, pa.list_(pa.string()) if is_list else pa.string())
    except (pa.ArrowException, UnicodeError):
        text = [None if v is None else str(v).encode(errors="backslashreplace") for v in values]
        return pa.array(text, pa.string())


@contextmanager
def open_bytes(path: Path, *, checked: bool = False) -> Iterator[BinaryIO]:
    """The unpacked bytes of `path`. Each `DataError` meanwhile names it, and damage raises one."""
    if not path.is_file():
        cause = "is not a regular file" if path.exists() else "does not exist"
        raise DataError(f"{path} {cause}. Give the path of a file.")
    try:
        with path.open("rb") as raw, _unpacked(raw) as stream:
            if checked:
                _check_limits(stream, raw, path.stat().st_size)
            yield stream
    except _DAMAGE as error:
        cure = "If it is damaged or cut off, copy it again."
        raise DataError(f"{path} cannot be read: {error}. {cure}") from error
    except DataError as error:
        error.args = (f"{path}: " + str(error).removeprefix(f"{path}: "),)
        raise


def _require_plausible_packing(unpacked: int, packed: int) -> None:
    if unpacked > _SMALL_BYTES:
        require_within("times its packed size", unpacked // packed)


def _check_limits(stream: BinaryIO, raw: BinaryIO, size: int) -> None:
    """One quick pass, before anything is held in memory. The first part tells how much follows."""
    is_text = stream.read(4) not in (_PARQUET, _WORKBOOK)
    lines = line = 0
    while (is_text or stream is not raw) and (data := stream.read(1 << 16)):
        _require_plausible_packing(stream.tell(), raw.tell())
        if is_text:
            last = max(data.rfind(b"\n"), data.rfind(b"\r"))
            line = len(data) - last - 1 + (line if last < 0 else 0)
            lines += data.count(b"\n")
            require_within("bytes in a line", line)
            require_within("rows", lines * size // raw.tell() * (stream.tell() > _SMALL_BYTES))
    stream.seek(0)


def _unpacked(raw: BinaryIO) -> Any:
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
    if magic.startswith(b"\xd0\xcf\x11\xe0"):
        raise DataError("This is an old or locked workbook. Save it as plain .xlsx or as CSV.")
    return _member(zipfile.ZipFile(raw), raw) if magic.startswith(_WORKBOOK) else raw


def _member(archive: zipfile.ZipFile, raw: BinaryIO) -> Any:
    """The archive's one file, or all of it for a workbook."""
    names = [name for name in archive.namelist() if not name.endswith("/")]
    names = [name for name in names if not name.startswith("__MACOSX/")]
    if "xl/workbook.xml" in names:
        _require_plausible_packing(sum(part.file_size for part in archive.filelist), raw.seek(0, 2))
        raw.seek(0)
        return raw
    if len(names) != 1:
        raise DataError(f"It holds {len(names)} files. Unpack it, or save it as .xlsx or as CSV.")
    try:
        return archive.open(names[0])
    except RuntimeError as error:  # a password, or a method that Python lacks
        raise DataError(f"It cannot be unpacked: {error}. Unpack it first.") from error
