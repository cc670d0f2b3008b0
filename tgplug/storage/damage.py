"""Which files of a checkpoint are damaged, and which of its versions are whole all the same."""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import xxhash

from tgplug.storage import journal
from tgplug.storage.files import BUSY, MANIFEST, SPARE, holds, tensor_file
from tgplug.storage.manifest import DamageError, Manifest, reading

_BLOCK = 1 << 17


@dataclass(frozen=True)
class Findings:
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
        damaged = {MANIFEST: error.cause}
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
            faults[checksum] = error.cause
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
    for name, data in manifest.copies(journal.text_of(manifest.newest, folder)).items():
        if not (folder / name).exists():
            wrong[name] = "the file is missing"
        elif data is None or not holds(folder / name, data):
            wrong[name] = f"it differs from what {MANIFEST} holds"
    # A flipped bit need not change what JSON means: it can turn 1e-05 into 1E-05.
    if SPARE in wrong and holds(folder / SPARE, manifest.to_bytes()):
        del wrong[SPARE]
        wrong[MANIFEST] = "it was altered, though its meaning is the same"
    return wrong
