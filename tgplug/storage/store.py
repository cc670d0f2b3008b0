"""A folder of versions, whatever they are versions of.

Tensor files are named after their checksums, never change, and are written first. Replacing the
manifest is then the one step that turns the old state into the new one, so a crash leaves either
of them whole. A file is deleted only after that, and only once the newest version has been checked.
Writers take turns, and readers take no lock.
"""

from __future__ import annotations

import hashlib
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tgplug.errors import CheckpointError
from tgplug.storage import migrations
from tgplug.storage.damage import Findings, checked_bytes, examine, faults_among
from tgplug.storage.files import (
    BUSY,
    LOG,
    MANIFEST,
    SPARE,
    TENSOR_FILES,
    StrPath,
    T,
    holds,
    locked,
    logger,
    patiently,
    sync_folder,
    tensor_file,
    utc_text,
    write_whole,
)
from tgplug.storage.manifest import DamageError, Manifest, Version

if TYPE_CHECKING:
    from torch import Tensor

Checkpoint = tuple[dict[str, Any], dict[str, "Tensor"]]
"""JSON-able metadata, and tensors by name."""

_DRAFT = "checkpoint.draft"
_LOCK = "checkpoint.lock"
_MOST_EXPIRED_PATCHES = 16


class Store:
    """The checkpoint in `folder`. A version stores only what it changed, unless it is fresh."""

    def __init__(self, folder: StrPath) -> None:
        self.folder = Path(folder)

    def exists(self) -> bool:
        return (self.folder / MANIFEST).exists() or self._is_deployment()

    def manifest(self, kind: str | None = None, *, or_spare: bool = False) -> Manifest:
        """The checked manifest, which must be of `kind` if that is given."""
        self._require_checkpoint()
        try:
            manifest = Manifest.read(self.folder / MANIFEST)
        except DamageError:
            if not (or_spare and (self.folder / SPARE).exists()):
                raise
            manifest = Manifest.read(self.folder / SPARE)
        if kind not in (None, manifest.kind):
            raise CheckpointError(
                f"{self.folder} holds a checkpoint of {manifest.kind}, not of {kind}. "
                "Name another folder."
            )
        return manifest

    def continued(self, kind: str) -> Manifest:
        """What a new version of `kind` follows. It replaces anything else but a deployment."""
        try:
            return self.manifest(kind)
        except CheckpointError:
            if self._is_deployment():
                raise
            return Manifest(kind, keep=None, last_number=0, versions=[])

    def stamp(self) -> bytes:
        """Differs after every change, and takes microseconds to get."""
        try:
            with patiently(lambda: (self.folder / MANIFEST).open("rb")) as stream:
                return stream.read(256)
        except OSError:
            return b""

    def listing(self) -> set[tuple[str, int, int]]:
        """Differs after one of the checkpoint's files has arrived or has been repaired."""
        found = set()
        with suppress(OSError):
            for file in (*self.folder.glob(TENSOR_FILES), self.folder / MANIFEST):
                status = file.stat()
                found.add((file.name, status.st_size, status.st_ctime_ns))
        return found

    def read(self, kind: str, number: int | None = None) -> Checkpoint:
        """The version `number`, or the newest, with its tensors on the CPU."""
        return self.read_version(kind, number)[1]

    def read_version(self, kind: str, number: int | None) -> tuple[int, Checkpoint]:
        """Likewise, after its number."""

        def attempt() -> tuple[int, Checkpoint]:
            manifest = self.manifest(kind, or_spare=number is not None)
            version = manifest.newest if number is None else self._numbered(manifest, number)
            return version.number, (version.meta, self._tensors(version))

        return self._undisturbed(attempt)

    def verify(self) -> Findings:
        self._require_checkpoint()
        while True:
            stamp = self.stamp()
            findings = examine(self.folder)
            if not findings.damaged or self.stamp() == stamp:
                return findings

    def copy_to(self, target: Store) -> None:
        """Copy every kept version, checked and in its own format, without holding up a writer."""
        self.manifest()
        target.create()
        target._require_empty()
        copied: set[str] = set()

        def attempt() -> Manifest:
            manifest = self.manifest()
            for checksum in manifest.files - copied:
                file = tensor_file(target.folder, checksum)
                target._write(file, checked_bytes(self.folder, checksum))
                copied.add(checksum)
            return manifest

        with target._writing():
            target._require_empty()  # Again, since another may have had the lock first.
            target._write(target.folder / MANIFEST, self._undisturbed(attempt).stored)

    def commit(
        self,
        kind: str,
        meta: Mapping[str, Any],
        tensors: Mapping[str, Tensor],
        *,
        action: str,
        keep: int | None = None,
        fresh: bool = False,
    ) -> int:
        """Add a version and return its number. Drop those before the newest `keep` whole ones.

        By default, as many stay as before. A version is stored whole, and so depends on no earlier
        file, if it is `fresh` or follows a damaged one.
        """
        self.create()
        with self._writing():
            earlier = self.continued(kind)
            keep = keep or earlier.keep
            files = []
            if earlier.versions and (keep or 1) > 1 and not fresh:
                last = earlier.newest
                with suppress(DamageError):
                    files = self._stack(last.files, self._tensors(last), tensors)
            files = files or [self._put(tensors)]
            number = earlier.last_number + 1
            new = Version(number, action, utc_text(time.time()), files, _lengths(tensors), {**meta})
            if earlier.versions and earlier.newest.forgotten - new.forgotten:
                raise CheckpointError(
                    f"{self.folder} has forgotten ids that this model may still hold, so it was "
                    "not saved. Load it from that folder again, or name another."
                )
            versions = self._compacted(self._unexpired(earlier, new, keep or 1))
            self._publish(replace(earlier, keep=keep, last_number=number, versions=versions))
        return number

    def rollback(self, number: int) -> None:
        """Drop the versions after the whole version `number`, and write the manifest anew."""
        with self._writing():
            manifest = self.manifest(or_spare=True)
            for checksum in self._numbered(manifest, number).files:
                checked_bytes(self.folder, checksum)
            older = [version for version in manifest.versions if version.number <= number]
            self._publish(replace(manifest, versions=older))

    def rewrite(self, change: Callable[[Checkpoint], Checkpoint]) -> None:
        """Replace every kept version by what `change` makes of it, all in one step."""
        with self._writing():
            manifest = self.manifest()
            versions: list[Version] = []
            previous: Mapping[str, Tensor] = {}
            for version in manifest.versions:
                meta, tensors = change((version.meta, self._tensors(version)))
                if versions and len(version.files) > 1:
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

    def _is_deployment(self) -> bool:
        """Told by the files beside the manifest, since that may be damaged or lost."""
        has_copies = any((self.folder / name).exists() for name in (SPARE, LOG))
        return has_copies and any(self.folder.glob(TENSOR_FILES))

    def _require_checkpoint(self) -> None:
        if not self.exists():
            raise CheckpointError(f"{self.folder} holds no checkpoint: {MANIFEST} is missing.")

    def _require_empty(self) -> None:
        """What a killed copy left does not count."""
        for file in self.folder.iterdir():
            if not any(map(file.match, (TENSOR_FILES, BUSY, _DRAFT, _LOCK))):
                raise CheckpointError(
                    f"{self.folder} is not empty, and a backup replaces nothing. Name a new folder."
                )

    def _numbered(self, manifest: Manifest, number: int) -> Version:
        for version in manifest.versions:
            if version.number == number:
                return version
        listed = ", ".join(str(version.number) for version in manifest.versions)
        raise CheckpointError(f"{self.folder} has no version {number!r}. It keeps: {listed}.")

    def _undisturbed(self, attempt: Callable[[], T]) -> T:
        while True:
            stamp = self.stamp()
            try:
                return attempt()
            except DamageError:
                if self.stamp() == stamp:  # Or else a writer has just moved on, and cleared up.
                    raise

    @contextmanager
    def _writing(self) -> Iterator[None]:
        with locked(self.folder / _LOCK):
            self._clear_up()
            try:
                yield
            except OSError as error:
                raise CheckpointError(
                    f"Could not write to {self.folder}: {error.strerror or error}. What it held is "
                    "unchanged."
                ) from error
            finally:
                self._clear_up()

    def _write(self, file: Path, data: bytes) -> None:
        if not (self.folder / BUSY).exists():
            (self.folder / BUSY).touch()
        write_whole(file, data, draft=self.folder / _DRAFT)

    def _publish(self, manifest: Manifest) -> None:
        migrations.leave_format(self.folder, manifest.format)
        data = manifest.to_bytes()
        try:
            self._write(self.folder / MANIFEST, data)
        except OSError as error:
            if not holds(self.folder / MANIFEST, data):
                raise
            logger.warning("%s is changed, but a power cut may undo that: %s", self.folder, error)

    def _clear_up(self) -> None:
        """After a change, made or not: delete the files that it leaves unused, and renew copies."""
        if not (self.folder / BUSY).exists():
            return
        try:
            manifest = self.manifest() if self.exists() else None
            self._sweep(manifest)
            for name, data in manifest.copies().items() if manifest else ():
                if not holds(self.folder / name, data):
                    self._write(self.folder / name, data)
            (self.folder / BUSY).unlink()
        except CheckpointError:
            pass  # There is no telling which files will matter to a repair.
        except OSError as error:
            logger.warning("Old files stay in %s until its next change: %s", self.folder, error)

    def _sweep(self, manifest: Manifest | None) -> None:
        unused = set(self.folder.glob(TENSOR_FILES))
        if manifest:
            unused -= {tensor_file(self.folder, checksum) for checksum in manifest.files}
        if manifest and unused:
            for checksum in manifest.newest.files:
                checked_bytes(self.folder, checksum)
            sync_folder(self.folder)  # Or a power cut could bring back a manifest that needs them.
        for file in unused.union(self.folder.glob(_DRAFT)):
            patiently(file.unlink)

    def _unexpired(self, earlier: Manifest, new: Version, keep: int) -> list[Version]:
        """A damaged version takes no place among the `keep`, so it pushes no whole one out."""
        if keep == 1:
            return [new]
        faults = faults_among(self.folder, earlier.files - set(new.files)).keys()
        versions = [*earlier.versions, new]
        whole = [place for place, one in enumerate(versions) if faults.isdisjoint(one.files)]
        return versions[whole[-keep] :] if len(whole) >= keep else versions

    def _compacted(self, versions: list[Version]) -> list[Version]:
        """`versions`, with the patches of expired ones merged once they are many or large."""
        files = versions[0].files
        if any(one.files[: len(files)] != files for one in versions):
            return versions  # The oldest files will soon go altogether.
        whole, *patches = (tensor_file(self.folder, checksum).stat().st_size for checksum in files)
        if len(patches) <= _MOST_EXPIRED_PATCHES and 2 * sum(patches) <= whole:
            return versions
        merged = self._put(self._tensors(versions[0]))
        return [replace(one, files=[merged, *one.files[len(files) :]]) for one in versions]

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
        self._write(tensor_file(self.folder, checksum), data)
        return checksum

    def _tensors(self, version: Version) -> dict[str, Tensor]:
        from tgplug.storage.patches import from_bytes, patched

        whole, *patches = (from_bytes(checked_bytes(self.folder, one)) for one in version.files)
        return patched(whole, patches)


def _lengths(tensors: Mapping[str, Tensor]) -> dict[str, int]:
    return {name: len(tensor) for name, tensor in tensors.items() if tensor.dim()}
