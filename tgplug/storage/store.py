"""A folder of versions, whatever they are versions of.

Tensor files are named after their checksums, never change, and are written first. Replacing the
manifest is then the one step that turns the old state into the new one, so a crash leaves either
of them whole. Writers take turns, and readers take no lock.
"""

from __future__ import annotations

import hashlib
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock

from tgplug.errors import CheckpointError
from tgplug.storage import migrations
from tgplug.storage.files import MANIFEST, StrPath, patiently, tensor_file, utc_text, write_whole
from tgplug.storage.manifest import Manifest, Version, damaged, missing

if TYPE_CHECKING:
    from torch import Tensor

Checkpoint = tuple[dict[str, Any], dict[str, "Tensor"]]
"""JSON-able metadata, and tensors by name."""

_DRAFT = "checkpoint.draft"
_MOST_EXPIRED_PATCHES = 16


class Store:
    """The checkpoint in `folder`. Each version after the oldest stores only what it changed."""

    def __init__(self, folder: StrPath) -> None:
        self.folder = Path(folder)

    def exists(self) -> bool:
        return (self.folder / MANIFEST).exists()

    def manifest(self, kind: str | None = None) -> Manifest:
        return Manifest.read(self.folder, kind)

    def stamp(self) -> bytes:
        """Differs after every change, and takes microseconds to get."""
        try:
            with patiently(lambda: (self.folder / MANIFEST).open("rb")) as stream:
                return stream.read(256)
        except (FileNotFoundError, NotADirectoryError):
            raise missing(self.folder) from None

    def read(self, kind: str) -> Checkpoint:
        """The newest version, with its tensors on the CPU."""
        while True:
            stamp = self.stamp()
            try:
                version = self.manifest(kind).newest
                return version.meta, self._tensors(version)
            except CheckpointError:
                if self.stamp() == stamp:  # Or else a writer has just moved on, and cleared up.
                    raise

    def commit(
        self,
        kind: str,
        meta: Mapping[str, Any],
        tensors: Mapping[str, Tensor],
        *,
        action: str,
        keep: int | None = None,
        fresh: bool = False,
    ) -> Manifest:
        """Add a version, and drop all but the newest `keep`, by default as many as before.

        A `fresh` version is stored whole, and so depends on no earlier file.
        """
        self.create()
        with self._writing():
            earlier = Manifest(kind, keep=None, last_number=0, versions=[])
            files = []
            with suppress(CheckpointError):
                earlier = self.manifest(kind)
                keep = keep or earlier.keep
                if (keep or 1) > 1 and earlier.versions and not fresh:
                    newest = earlier.newest
                    files = self._stack(newest.files, self._tensors(newest), tensors)
                    migrations.carry_over(tensor_file(self.folder, files[0]), earlier.format)
            files = files or [self._put(tensors)]
            number = earlier.last_number + 1
            new = Version(number, action, utc_text(time.time()), files, _lengths(tensors), {**meta})
            versions = self._compacted([*earlier.versions, new][-(keep or 1) :])
            manifest = Manifest(kind, keep, number, versions)
            self._publish(manifest)
        return manifest

    def rollback(self, number: int) -> None:
        """Drop the versions after the kept version `number`."""
        with self._writing():
            manifest = self.manifest()
            older = [version for version in manifest.versions if version.number <= number]
            if not older or older[-1].number != number:
                listed = ", ".join(str(version.number) for version in manifest.versions)
                raise CheckpointError(f"{self.folder} has no version {number}. It keeps: {listed}.")
            self._publish(replace(manifest, versions=older))

    def rewrite(self, change: Callable[[Checkpoint], Checkpoint]) -> None:
        """Replace every kept version by what `change` makes of it, all in one step."""
        with self._writing():
            manifest = self.manifest()
            versions: list[Version] = []
            previous: Mapping[str, Tensor] = {}
            for version in manifest.versions:
                meta, tensors = change((version.meta, self._tensors(version)))
                if versions:
                    files = self._stack(versions[-1].files, previous, tensors)
                else:
                    files = [self._put(tensors)]
                versions.append(replace(version, files=files, lengths=_lengths(tensors), meta=meta))
                previous = {name: value.detach().cpu() for name, value in tensors.items()}
            self._publish(replace(manifest, versions=versions))

    def create(self) -> None:
        if self.folder.exists() and not self.folder.is_dir():
            raise CheckpointError(
                f"{self.folder} is a file, but a checkpoint is a folder. Name another."
            )
        self.folder.mkdir(parents=True, exist_ok=True)

    def tidy(self) -> None:
        """Delete what a killed writer left behind."""
        with self._writing():
            pass

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            with FileLock(self.folder / "checkpoint.lock"):
                self._sweep()
                try:
                    yield
                finally:
                    self._sweep()
        except OSError as error:
            raise CheckpointError(
                f"Could not write to {self.folder}: {error.strerror or error}. What it held is "
                "unharmed. Make room on the disk or allow writing there, and try again."
            ) from error

    def _sweep(self) -> None:
        try:
            manifest = self.manifest() if self.exists() else None
        except CheckpointError:
            return  # Without a sound manifest, there is no telling which files matter.
        patterns = [f"tensors-{'?' * 16}.safetensors", _DRAFT]
        patterns += migrations.leftovers(manifest.format) if manifest else []
        found = {file for pattern in patterns for file in self.folder.glob(pattern)}
        needed = [file for one in manifest.versions for file in one.files] if manifest else []
        for file in found - {tensor_file(self.folder, checksum) for checksum in needed}:
            with suppress(OSError):  # On Windows a reader may hold it. The next sweep gets it.
                patiently(file.unlink)

    def _publish(self, manifest: Manifest) -> None:
        write_whole(self.folder / MANIFEST, manifest.to_bytes(), draft=self.folder / _DRAFT)

    def _compacted(self, versions: list[Version]) -> list[Version]:
        """`versions`, with the patches of expired ones merged once they are many or large."""
        files = versions[0].files
        whole, *patches = (tensor_file(self.folder, checksum).stat().st_size for checksum in files)
        if len(patches) <= _MOST_EXPIRED_PATCHES and 2 * sum(patches) <= whole:
            return versions
        merged = self._put(self._tensors(versions[0]))
        return [
            replace(one, files=[merged, *one.files[len(files) :]])
            if one.files[: len(files)] == files
            else one
            for one in versions
        ]

    def _stack(
        self, files: list[str], old: Mapping[str, Tensor], new: Mapping[str, Tensor]
    ) -> list[str]:
        """`files`, which hold `old`, and a patch on them that gives `new`."""
        from tgplug.storage.patches import difference

        return [*files, self._put(difference(old, new))]

    def _put(self, tensors: Mapping[str, Tensor]) -> str:
        from tgplug.storage.patches import to_bytes

        data = to_bytes(tensors)
        checksum = hashlib.sha256(data).hexdigest()
        write_whole(tensor_file(self.folder, checksum), data, draft=self.folder / _DRAFT)
        return checksum

    def _tensors(self, version: Version) -> dict[str, Tensor]:
        from tgplug.storage.patches import from_bytes, patched

        whole, *patches = (from_bytes(self._get(checksum)) for checksum in version.files)
        return patched(whole, patches)

    def _get(self, checksum: str) -> bytes:
        file = tensor_file(self.folder, checksum)
        try:
            data = patiently(file.read_bytes)
        except FileNotFoundError:
            raise damaged(file, "the file is missing") from None
        if hashlib.sha256(data).hexdigest() != checksum:
            raise damaged(file, "its checksum is wrong, so it was cut off or altered")
        return data


def _lengths(tensors: Mapping[str, Tensor]) -> dict[str, int]:
    return {name: len(tensor) for name, tensor in tensors.items() if tensor.dim()}
