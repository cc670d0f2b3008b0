"""The JSON file that lists a folder's versions, and the notes that grow too fast to stay in it.

The log is appended to `log.spare` before a version is committed, and to `log.jsonl` after. A
version names its part by length and checksum, and `notes["log"]` holds only entries yet to be
stored. The learned tables are listed in a tensor, of which a patch holds only the new end.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import xxhash

from tgplug.errors import CheckpointError
from tgplug.storage import migrations
from tgplug.storage.files import LOG, SPARE, SPARE_LOG, patiently, strict_json

if TYPE_CHECKING:
    from torch import Tensor

FORMAT_VERSION = 3
Checkpoint = tuple[dict[str, Any], dict[str, "Tensor"]]
"""JSON-able metadata, and tensors by name."""
_LEARNED = "notes/learned"


@dataclass(frozen=True)
class Version:
    number: int
    action: str
    """What made it, such as "update"."""
    saved_at: str
    files: list[str]
    """Checksums of tensor files. The first is whole, and each later one a patch on those before."""
    lengths: dict[str, int]
    """Each tensor's number of rows, for those who only want to count."""
    meta: dict[str, Any]
    log: list[Any] | None = None
    """The length and the checksum of a deployment's log, unless that is in the notes."""

    @property
    def notes(self) -> dict[str, Any]:
        """A deployment's. Those of any other checkpoint are the user's own, and count as none."""
        notes: dict[str, Any] = self.meta.get("notes", {})
        return notes if "read_options" in notes else {}

    @property
    def without_log(self) -> dict[str, Any]:
        return {**self.meta, "notes": {**self.notes, "log": []}} if self.notes else self.meta

    @property
    def forgotten(self) -> set[str]:
        """The fingerprints of ids. In the notes they outlast damage to the tensors."""
        return set(self.notes.get("forgotten", ()))

    def log_in(self, folder: Path) -> bytes | None:
        """Its log, or None if both files are damaged. Formats 1 and 2 kept it in the notes."""
        if self.log is None:
            return "".join(f"{strict_json(one)}\n" for one in self.notes.get("log", ())).encode()
        for name in (SPARE_LOG, LOG):
            with suppress(OSError):
                if _mark(text := (folder / name).read_bytes()[: self.log[0]]) == self.log:
                    return text
        return None if self.log[0] else b""

    def naming(self, log: bytes) -> Version:
        """This version, once its `log` is stored beside the manifest."""
        return replace(self, meta=self.without_log, log=_mark(log))


@dataclass(frozen=True)
class Manifest:
    kind: str
    keep: int | None
    """How many versions stay. None stands for one, in a folder that is no deployment."""
    last_number: int
    """The highest number so far, so that a number never names two states."""
    versions: list[Version]
    """Oldest first."""
    derived: str | None = None
    """The checksum of a file that only saves the readers of the newest version some work."""
    format: int = FORMAT_VERSION
    stored: bytes = field(default=b"", repr=False)
    """The file that this was read from."""

    @property
    def newest(self) -> Version:
        return self.versions[-1]

    @property
    def files(self) -> set[str]:
        needed = {checksum for version in self.versions for checksum in version.files}
        return needed | {self.derived} if self.derived else needed

    def copies(self, folder: Path) -> dict[str, bytes | None]:
        """What a deployment in `folder` should keep beside its manifest, by file name."""
        if self.keep is None:
            return {}
        log = self.newest.log_in(folder)
        spare = {SPARE: self.stored} if self.format >= migrations.FIRST_WITH_A_SPARE else {}
        return {LOG: log, **spare} | ({SPARE_LOG: log} if self.newest.log else {})

    def to_bytes(self) -> bytes:
        body = vars(self) | {"format": FORMAT_VERSION, "versions": list(map(vars, self.versions))}
        del body["stored"]
        # The checksum comes first, so that the file's first bytes tell whether anything changed.
        return json.dumps({"sha256": _checksum(body)} | body).encode()

    @staticmethod
    def read(file: Path) -> Manifest:
        with reading(file):
            stored = patiently(file.read_bytes)
        body = migrations.upgraded_manifest(file.parent, _checked_body(file, stored))
        body["versions"] = [Version(**entry) for entry in body["versions"]]
        return Manifest(**body, stored=stored)


class DamageError(CheckpointError):
    """Its `args` are a file that cannot be used, and the cause."""

    def __str__(self) -> str:
        file, cause = self.args
        return f"{file} is damaged: {cause}. See `tgplug verify {file.parent}` for what is left."


@contextmanager
def reading(file: Path) -> Iterator[None]:
    """Says what a failure to read `file` means."""
    try:
        yield
    except FileNotFoundError:
        raise DamageError(file, "the file is missing") from None
    except PermissionError as error:
        raise CheckpointError(f"{file} cannot be read: {error.strerror}.") from error
    except OSError as error:
        raise DamageError(file, f"it cannot be read ({error.strerror})") from error


def _checked_body(file: Path, stored: bytes) -> dict[str, Any]:
    try:
        body: dict[str, Any] = json.loads(stored)
        version = int(body["format"])
        is_intact = body.pop("sha256", None) == _checksum(body)
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise DamageError(file, "it is not a whole manifest") from error
    if version > FORMAT_VERSION:
        newer = f"checkpoint format {version}, and this tgplug reads up to {FORMAT_VERSION}"
        if is_intact:
            raise CheckpointError(f"{file.parent} has {newer}. Upgrade tgplug.")
        raise DamageError(file, f"it was altered, or has {newer}. Upgrade tgplug in that case")
    if not is_intact:
        raise DamageError(file, "its checksum is wrong, so it was altered")
    return body


def _checksum(body: Mapping[str, Any]) -> str:
    # Through JSON once first, so that keys are the strings that a reader will see.
    canonical = json.dumps(json.loads(json.dumps(body)), sort_keys=True)
    return hashlib.sha256(canonical.encode()).hexdigest()


def moved_out(meta: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Checkpoint:
    """With the learned tables in a tensor. Notes that are no deployment's are the user's own."""
    import torch

    notes = dict(meta.get("notes", {}))
    if not notes.keys() >= {"read_options", "learned"}:
        return dict(meta), dict(tensors)
    text = bytearray(json.dumps(notes.pop("learned")).encode())
    learned = torch.frombuffer(text, dtype=torch.uint8)
    return {**meta, "notes": notes}, {**tensors, _LEARNED: learned}


def moved_in(meta: dict[str, Any], tensors: dict[str, Tensor]) -> Checkpoint:
    if _LEARNED not in tensors:
        return meta, tensors
    learned = json.loads(tensors.pop(_LEARNED).numpy().tobytes())
    return meta | {"notes": meta["notes"] | {"learned": learned}}, tensors


def _mark(text: bytes) -> list[Any]:
    return [len(text), xxhash.xxh3_128_hexdigest(text)]
