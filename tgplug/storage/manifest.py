"""The JSON file that lists a folder's versions, and the files that repeat it."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tgplug.errors import CheckpointError
from tgplug.storage import migrations
from tgplug.storage.files import LOG, SPARE, SPARE_LOG, patiently

FORMAT_VERSION = 3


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
        return {**self.meta, "notes": {**self.notes, "log": []}}

    @property
    def forgotten(self) -> set[str]:
        """The fingerprints of ids. In the notes they outlast damage to the tensors."""
        return set(self.notes.get("forgotten", ()))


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

    def copies(self, log: bytes | None) -> dict[str, bytes | None]:
        """What a deployment with this `log` keeps beside its manifest, by file name."""
        if self.keep is None:
            return {}
        spare = {SPARE: self.stored} if migrations.has_spare(self.format) else {}
        return {LOG: log, **spare} | ({SPARE_LOG: log} if self.newest.log else {})

    def to_bytes(self) -> bytes:
        body = {
            "format": FORMAT_VERSION,
            "kind": self.kind,
            "keep": self.keep,
            "last_number": self.last_number,
            "derived": self.derived,
            "versions": [vars(version) for version in self.versions],
        }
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
    """Raised with a file that cannot be used, and the cause."""

    @property
    def cause(self) -> str:
        return str(self.args[1])

    def __str__(self) -> str:
        file = self.args[0]
        return (
            f"{file} is damaged: {self.cause}. See `tgplug verify {file.parent}` for what is left."
        )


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
