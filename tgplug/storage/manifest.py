"""The JSON file that lists a folder's versions."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tgplug.errors import CheckpointError
from tgplug.storage import migrations
from tgplug.storage.files import MANIFEST, patiently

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


@dataclass(frozen=True)
class Manifest:
    kind: str
    keep: int | None
    """How many versions stay. One, as long as nobody has chosen."""
    last_number: int
    """The highest number so far, so that a number never names two states."""
    versions: list[Version]
    """Oldest first. Each one's files begin with those of the one before."""
    format: int = FORMAT_VERSION

    @property
    def newest(self) -> Version:
        return self.versions[-1]

    def to_bytes(self) -> bytes:
        versions = [vars(version) for version in self.versions]
        body = vars(self) | {"versions": versions, "format": FORMAT_VERSION}
        # The checksum comes first, so that the file's first bytes tell whether anything changed.
        return json.dumps({"sha256": _checksum(body), "format": FORMAT_VERSION} | body).encode()

    @staticmethod
    def read(folder: Path, kind: str | None = None) -> Manifest:
        """The checked manifest of `folder`, which must be of `kind` if that is given."""
        body = _checked_body(folder)
        if kind not in (None, body["kind"]):
            raise CheckpointError(f"{folder} holds a checkpoint of {body['kind']}, not of {kind}.")
        body = migrations.upgraded_manifest(folder, body)
        body["versions"] = [Version(**entry) for entry in body["versions"]]
        return Manifest(**body)


def missing(folder: Path) -> CheckpointError:
    return CheckpointError(f"{folder} holds no checkpoint: {MANIFEST} is missing.")


def damaged(file: Path, cause: str) -> CheckpointError:
    return CheckpointError(f"{file} is damaged: {cause}. Restore the checkpoint from a backup.")


def _checked_body(folder: Path) -> dict[str, Any]:
    file = folder / MANIFEST
    if not file.is_file():
        raise missing(folder)
    try:
        body: dict[str, Any] = json.loads(patiently(file.read_bytes))
        version = int(body["format"])
    except (ValueError, KeyError, TypeError) as error:
        raise damaged(file, "it is not a whole manifest") from error
    if version > FORMAT_VERSION:
        raise CheckpointError(
            f"{folder} has checkpoint format {version}, newer than the format {FORMAT_VERSION} "
            "that this tgplug reads. Upgrade tgplug."
        )
    if body.pop("sha256", None) != _checksum(body):
        raise damaged(file, "its checksum is wrong, so it was altered")
    return body


def _checksum(body: Mapping[str, Any]) -> str:
    # Through JSON once first, so that keys are the strings that a reader will see.
    canonical = json.dumps(json.loads(json.dumps(body)), sort_keys=True)
    return hashlib.sha256(canonical.encode()).hexdigest()
