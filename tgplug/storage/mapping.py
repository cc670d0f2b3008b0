"""Tensors that lie in memory-mapped files, so that processes share them and loading copies nothing.

A file is checked whole before it is mapped. The mapping is private: a page is copied when it is
first written to, and the file never changes. But what someone else writes into the file would show
in the tensors. So no result counts until `Maps.require_untouched` has passed after it.
"""

from __future__ import annotations

import ctypes
import json
import mmap
import os
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar
from weakref import WeakValueDictionary, finalize

from tgplug.storage.damage import checked_blocks
from tgplug.storage.files import number_from_environment
from tgplug.storage.manifest import DamageError, reading

if TYPE_CHECKING:
    from torch import Tensor

_LEAST_MEGABYTES = "TGPLUG_MAP_MB"
_MAP_FIXED = 0x10  # On Linux, macOS and the BSDs.


def is_worth_mapping(file: Path) -> bool:
    """A copy of a small file costs little, and outlasts any damage. Windows locks a mapped one."""
    least = 1e6 * number_from_environment(_LEAST_MEGABYTES, 64, "megabytes")
    with reading(file):
        return os.name == "posix" and file.stat().st_size >= least


class CheckedFile:
    """A tensor file that is held open, and had the right checksum when it was opened."""

    _held: ClassVar[WeakValueDictionary[Path, CheckedFile]] = WeakValueDictionary()

    def __init__(self, path: Path, checksum: str) -> None:
        self.path = path
        self._descriptor = os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0))
        finalize(self, os.close, self._descriptor)
        self._status = os.fstat(self._descriptor)
        for _ in checked_blocks(path, checksum, self._descriptor):
            pass

    @classmethod
    def at(cls, path: Path, checksum: str) -> CheckedFile:
        """A file that this process has mapped is not read again while nobody touches it."""
        with reading(path):
            file = cls._held.get(path)
            if not (file and file.is_untouched() and os.path.samestat(file._status, path.stat())):
                file = cls._held[path] = cls(path, checksum)
        return file

    def is_untouched(self) -> bool:
        """A write moves the time of change, which no program can set back. So does a deletion."""
        then = self._status
        with suppress(OSError):
            now = os.fstat(self._descriptor)
            is_explained = now.st_ctime_ns == then.st_ctime_ns or now.st_nlink != then.st_nlink
            if is_explained and (now.st_size, now.st_mtime_ns) == (then.st_size, then.st_mtime_ns):
                self._status = now
                return True
        return False

    def tensors(self) -> dict[str, Tensor]:
        """Each large one has the attribute `room`: itself, followed by as many unwritten rows."""
        import torch

        from tgplug.storage.patches import TYPES

        length = int.from_bytes(os.pread(self._descriptor, 8, 0), "little")
        found = {}
        for name, entry in json.loads(os.pread(self._descriptor, length, 8)).items():
            first, end = (8 + length + offset for offset in entry["data_offsets"])
            dtype = TYPES[entry["dtype"]]
            shape = entry["shape"]
            if first == end:
                found[name] = torch.empty(shape, dtype=dtype, device="cpu")
            elif end - first < mmap.PAGESIZE:
                data = bytearray(os.pread(self._descriptor, end - first, first))
                found[name] = torch.frombuffer(data, dtype=dtype).view(shape)
            else:
                room = torch.frombuffer(self._mapped(first, end), dtype=dtype).view(-1, *shape[1:])
                found[name] = room[: shape[0]]
                vars(found[name])["room"] = room
        return found

    def _mapped(self, first: int, end: int) -> memoryview:
        """These bytes, and as many more. Only C's `mmap` can put memory behind a file."""
        start = first - first % mmap.PAGESIZE
        memory = mmap.mmap(-1, end - start + end - first, flags=mmap.MAP_PRIVATE)
        address = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(memory)))
        how = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | _MAP_FIXED, self._descriptor
        size = ctypes.c_size_t(end - start)
        if ctypes.pythonapi.mmap(address, size, *how, ctypes.c_int64(start)) == -1:
            raise MemoryError(f"{self.path} cannot be mapped. Set {_LEAST_MEGABYTES}=inf.")
        return memoryview(memory)[first - start :]


class Maps:
    """The files in which the tensors of one loaded version, or of one change, lie."""

    def __init__(self) -> None:
        self._files: set[CheckedFile] = set()

    def tensors(self, path: Path, checksum: str) -> dict[str, Tensor]:
        file = CheckedFile.at(path, checksum)
        self._files |= {file}
        with reading(path):
            return file.tensors()

    def touched(self) -> list[Path]:
        return [file.path for file in tuple(self._files) if not file.is_untouched()]

    def require_untouched(self) -> None:
        for path in self.touched():
            raise DamageError(path, "it was written to while it was in use")
