"""Unpacks a file by its content, and refuses one that is beyond the reader's limits."""

import bz2
import gzip
import lzma
import sys
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from tgplug.errors import DataError
from tgplug.io.parse.table import require_within

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

PARQUET = b"PAR1"
WORKBOOK = b"PK\x03\x04"
_DAMAGE = (EOFError, OSError, lzma.LZMAError, zipfile.BadZipFile, zlib.error, zstd.ZstdError)
# The Pushshift dumps were packed with the longest window that zstd has.
_LONG_WINDOW: dict[int, int] = {zstd.DecompressionParameter.window_log_max: 31}
_SMALL_BYTES = 32_000_000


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


def require_plausible_packing(unpacked: int, packed: int) -> None:
    if unpacked > _SMALL_BYTES:
        require_within("times its packed size", unpacked // packed)


def _check_limits(stream: BinaryIO, raw: BinaryIO, size: int) -> None:
    """One quick pass, before anything is held in memory. The first part tells how much follows."""
    is_text = stream.read(4) not in (PARQUET, WORKBOOK)
    lines = line = 0
    while (is_text or stream is not raw) and (data := stream.read(1 << 16)):
        require_plausible_packing(stream.tell(), raw.tell())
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
    return _member(zipfile.ZipFile(raw), raw) if magic.startswith(WORKBOOK) else raw


def _member(archive: zipfile.ZipFile, raw: BinaryIO) -> Any:
    """The archive's one file, or all of it for a workbook."""
    names = [name for name in archive.namelist() if not name.endswith("/")]
    names = [name for name in names if not name.startswith("__MACOSX/")]
    if "xl/workbook.xml" in names:
        require_plausible_packing(sum(part.file_size for part in archive.filelist), raw.seek(0, 2))
        raw.seek(0)
        return raw
    if len(names) != 1:
        raise DataError(f"It holds {len(names)} files. Unpack it, or save it as .xlsx or as CSV.")
    try:
        return archive.open(names[0])
    except RuntimeError as error:  # a password, or a method that Python lacks
        raise DataError(f"It cannot be unpacked: {error}. Unpack it first.") from error
