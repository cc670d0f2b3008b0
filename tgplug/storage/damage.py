"""Which files of a checkpoint are damaged, and which of its versions are whole all the same.

A file is checked whole before it is read or mapped. But what someone else writes into a mapped file
would show in its tensors. So no result counts until `Maps.require_untouched` has passed after it.
"""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import ClassVar, NamedTuple
from weakref import WeakValueDictionary, finalize

import xxhash

from tgplug.storage.files import BUSY, MANIFEST, SPARE, holds, tensor_file
from tgplug.storage.manifest import DamageError, Manifest, reading

_BLOCK = 1 << 17


class Findings(NamedTuple):
    manifest: Manifest | None
    """The spare one if need be, and None if neither can be read."""
    damaged: dict[str, str]
    """What is wrong, by file name."""
    whole: list[int]
    """The versions that can be opened, oldest first."""


def examine(folder: Path) -> Findings:
    """Read every file that the manifest names, and change nothing."""
    try:
        manifest = Manifest.read(folder / MANIFEST)
    except DamageError as error:
        damaged = {MANIFEST: error.args[1]}
        try:
            manifest = Manifest.read(folder / SPARE)
        except DamageError:
            return Findings(None, damaged, [])
    else:
        damaged = {} if (folder / BUSY).exists() else _wrong_copies(folder, manifest)
        damaged = {} if (folder / BUSY).exists() else damaged  # A writer may have begun since.
    faults = faults_among(folder, manifest.files)
    damaged |= {tensor_file(folder, checksum).name: cause for checksum, cause in faults.items()}
    whole = [one.number for one in manifest.versions if faults.keys().isdisjoint(one.files)]
    return Findings(manifest, damaged, whole)


def faults_among(folder: Path, checksums: Iterable[str]) -> dict[str, str]:
    """What is wrong with each of these tensor files that is not intact, by checksum."""
    faults = {}
    for checksum in sorted(set(checksums)):
        try:
            for _ in checked_blocks(tensor_file(folder, checksum), checksum):
                pass
        except DamageError as error:
            faults[checksum] = error.args[1]
    return faults


def checked_blocks(file: Path, checksum: str, descriptor: int | None = None) -> Iterator[bytes]:
    """The content of `file`, which may be open already. If it is damaged, the end raises."""
    # Formats 1 and 2 used SHA-256, which takes ten times as long.
    digest = hashlib.sha256() if len(checksum) == 64 else xxhash.xxh3_128()
    source = file if descriptor is None else descriptor
    with reading(file), open(source, "rb", buffering=0, closefd=descriptor is None) as stream:
        while block := stream.read(_BLOCK):
            digest.update(block)
            yield block
    if digest.hexdigest() != checksum:
        raise DamageError(file, "its checksum is wrong, so it was cut off or altered")


def _wrong_copies(folder: Path, manifest: Manifest) -> dict[str, str]:
    wrong = {}
    for name, data in manifest.copies(folder).items():
        if not (folder / name).exists():
            wrong[name] = "the file is missing"
        elif data is None or not holds(folder / name, data):
            wrong[name] = f"it differs from what {MANIFEST} holds"
    # A flipped bit need not change what JSON means: it can turn 1e-05 into 1E-05.
    if SPARE in wrong and holds(folder / SPARE, manifest.to_bytes()):
        del wrong[SPARE]
        wrong[MANIFEST] = "it was altered, though its meaning is the same"
    return wrong


class CheckedFile:
    """A tensor file that is held open, and had the right checksum when it was opened."""

    _held: ClassVar[WeakValueDictionary[Path, CheckedFile]] = WeakValueDictionary()

    def __init__(self, path: Path, checksum: str) -> None:
        self.path = path
        self.descriptor = os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0))
        finalize(self, os.close, self.descriptor)
        self._status = os.fstat(self.descriptor)
        for _ in checked_blocks(path, checksum, self.descriptor):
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
            now = os.fstat(self.descriptor)
            is_explained = now.st_ctime_ns == then.st_ctime_ns or now.st_nlink != then.st_nlink
            if is_explained and (now.st_size, now.st_mtime_ns) == (then.st_size, then.st_mtime_ns):
                self._status = now
                return True
        return False


class Maps:
    """The files in which the tensors of one loaded version, or of one change, lie."""

    def __init__(self) -> None:
        self._files: set[CheckedFile] = set()

    def watch(self, path: Path, checksum: str) -> CheckedFile:
        self._files.add(file := CheckedFile.at(path, checksum))
        return file

    def touched(self) -> list[Path]:
        return [file.path for file in tuple(self._files) if not file.is_untouched()]

    def require_untouched(self) -> None:
        for path in self.touched():
            raise DamageError(path, "it was written to while it was in use")
