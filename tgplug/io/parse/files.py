"""Opens a file whatever its compression, which is told from its first bytes."""

import bz2
import gzip
import lzma
import sys
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from tgplug.errors import DataError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_DAMAGE = (EOFError, OSError, lzma.LZMAError, zipfile.BadZipFile, zlib.error, zstd.ZstdError)
# The Pushshift dumps were packed with the longest window that zstd has.
_LONG_WINDOW: dict[int, int] = {zstd.DecompressionParameter.window_log_max: 31}


@contextmanager
def open_bytes(path: Path) -> Iterator[BinaryIO]:
    """The unpacked bytes of `path`. Damage met while reading them raises `DataError`."""
    if not path.is_file():
        cause = "is not a regular file" if path.exists() else "does not exist"
        raise DataError(f"{path} {cause}. Give the path of a file.")
    try:
        with ExitStack() as stack:
            yield stack.enter_context(_unpacked(stack.enter_context(path.open("rb")), path))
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
        raise _workbook(path)
    return raw


def _only_member(archive: zipfile.ZipFile, path: Path) -> Any:
    names = [name for name in archive.namelist() if not name.endswith("/")]
    names = [name for name in names if not name.startswith("__MACOSX/")]
    if {"[Content_Types].xml", "content.xml"} & set(names):
        raise _workbook(path)
    if len(names) != 1:
        raise DataError(f"{path} holds {len(names)} files. Unpack it and name the one to read.")
    try:
        return archive.open(names[0])
    except RuntimeError as error:  # a password, or a method that Python lacks
        raise DataError(f"{path} cannot be unpacked: {error}. Unpack it first.") from error


def _workbook(path: Path) -> DataError:
    return DataError(f"{path} is a spreadsheet workbook. Save its sheet as CSV and read that.")
