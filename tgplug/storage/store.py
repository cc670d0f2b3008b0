"""A folder of versions, whatever they are versions of.

Tensor files are named after their checksums, never change, and are written first. Replacing the
manifest is then the one step that turns the old state into the new one, so a crash leaves either
of them whole. A file is deleted only after that, and only once the newest version has been checked.
Writers take turns, and readers take no lock.
"""

from __future__ import annotations

import json
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import xxhash

from tgplug.errors import CheckpointError
from tgplug.storage import files, migrations
from tgplug.storage.damage import CheckedFile, Findings, Maps, checked_blocks, examine, faults_among
from tgplug.storage.files import BUSY, MANIFEST, SPARE_LOG, TENSOR_FILES, logger, tensor_file
from tgplug.storage.manifest import Checkpoint, DamageError, Manifest, Version, moved_in, moved_out

if TYPE_CHECKING:
    from torch import Tensor

DERIVED = "derived/"
"""Tensors named so can be computed from the others. Only the newest version keeps them."""
_DRAFT = "checkpoint.draft"
_LOCK = "checkpoint.lock"
_MOST_EXPIRED_PATCHES = 16
_MOST_MAPPED_PATCHES = 32  # Each holds a file open.


class Store:
    """The checkpoint in `folder`. A version stores only what it changed, unless it is fresh."""

    def __init__(self, folder: files.StrPath) -> None:
        self.folder = Path(folder)

    def exists(self) -> bool:
        return (self.folder / MANIFEST).exists() or self._is_deployment()

    def manifest(self, kind: str | None = None, *, or_spare: bool = False) -> Manifest:
        """The checked manifest, which must be of `kind` if that is given."""
        self._require_checkpoint()
        try:
            manifest = Manifest.read(self.folder / MANIFEST)
        except DamageError:
            if not (or_spare and (self.folder / files.SPARE).exists()):
                raise
            manifest = Manifest.read(self.folder / files.SPARE)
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
            with files.patiently(lambda: (self.folder / MANIFEST).open("rb", 0)) as stream:
                return stream.read(256)
        except OSError:
            return b""

    def listing(self, *patterns: str) -> set[tuple[Path, int, int]]:
        """The files that match, each with its size and the time of its last change."""
        found = set()
        for file in (file for pattern in patterns for file in self.folder.glob(pattern)):
            with suppress(OSError):  # A writer may be clearing up.
                status = file.stat()
                found.add((file, status.st_size * file.is_file(), status.st_ctime_ns))
        return found

    def read(self, kind: str, number: int | None = None) -> Checkpoint:
        """The version `number`, or the newest, with its tensors on the CPU."""
        return self.read_version(kind, number)[1]

    def read_version(
        self, kind: str, number: int | None, maps: Maps | None = None
    ) -> tuple[int, Checkpoint]:
        """Likewise, after its number. With `maps`, it has what is `DERIVED`, and may be mapped."""

        def attempt() -> tuple[int, Checkpoint]:
            manifest = self.manifest(kind, or_spare=number is not None)
            version = manifest.newest if number is None else self._numbered(manifest, number)
            tensors = self._tensors(version.files, maps)
            if maps and manifest.derived and version is manifest.newest:
                with suppress(DamageError):
                    tensors |= self._tensors([manifest.derived], maps, beside=version.files[0])
            meta = version.without_log if manifest.keep else version.meta
            return version.number, moved_in(meta, tensors)

        return self._undisturbed(attempt)

    def log(self, version: Version) -> list[dict[str, Any]]:
        """Empty if both its files are damaged."""
        return list(map(json.loads, (version.log_in(self.folder) or b"").splitlines()))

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
                blocks = checked_blocks(tensor_file(self.folder, checksum), checksum)
                target._write(tensor_file(target.folder, checksum), blocks)
                copied.add(checksum)
            if manifest.newest.log:
                if (log := manifest.newest.log_in(self.folder)) is None:
                    raise DamageError(self.folder / files.LOG, "so is its spare")
                target._write(target.folder / SPARE_LOG, log)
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
        maps: Maps | None = None,
    ) -> int:
        """Add a version and return its number. Drop those before the newest `keep` whole ones.

        By default, as many stay as before. A version is stored whole, and so depends on no earlier
        file, if it is `fresh` or follows a damaged one. `maps` are the files that `tensors` lie in.
        """
        self.create()
        maps = maps or Maps()
        derived = {name: value for name, value in tensors.items() if name.startswith(DERIVED)}
        needed = {name: value for name, value in tensors.items() if name not in derived}
        meta, tensors = moved_out(meta, needed)
        with self._writing():
            earlier = self.continued(kind)
            keep = keep or earlier.keep
            stack = []
            if earlier.versions and (keep or 1) > 1 and not fresh:
                last = earlier.newest.files
                with suppress(DamageError):
                    stack = [*last, self._put(tensors, onto=self._tensors(last, maps))]
            stack = stack or [self._put(tensors)]
            number = earlier.last_number + 1
            saved_at = files.utc_text(time.time())
            new = Version(number, action, saved_at, stack, _lengths(tensors), meta)
            if earlier.versions and earlier.newest.forgotten - new.forgotten:
                raise CheckpointError(
                    f"{self.folder} has forgotten ids that this model may still hold, so it was "
                    "not saved. Load it from that folder again, or name another."
                )
            if keep is not None and (new.notes or any(one.log for one in earlier.versions)):
                new = self._logged(new, earlier.versions[-1:])
            versions = self._compacted(self._unexpired(earlier, new, keep or 1), maps)
            manifest = replace(earlier, keep=keep, last_number=number, versions=versions)
            self._publish(manifest, maps, self._put(derived) if derived else None)
        return number

    def rollback(self, number: int) -> None:
        """Drop the versions after the whole version `number`, and write the manifest anew."""
        with self._writing():
            manifest = self.manifest(or_spare=True)
            self._check(self._numbered(manifest, number).files)
            older = [version for version in manifest.versions if version.number <= number]
            self._publish(replace(manifest, versions=older), Maps())

    def rewrite(self, change: Callable[[Checkpoint], Checkpoint]) -> None:
        """Replace every kept version by what `change` makes of it, all in one step."""
        with self._writing():
            manifest = self.manifest()
            versions: list[Version] = []
            previous: Mapping[str, Tensor] = {}
            maps = Maps()
            for version in manifest.versions:
                stored = moved_in(version.meta, self._tensors(version.files, maps))
                meta, tensors = moved_out(*change(stored))
                if versions and len(version.files) > 1:
                    stack = [*versions[-1].files, self._put(tensors, onto=previous)]
                else:
                    stack = [self._put(tensors)]
                versions.append(replace(version, files=stack, lengths=_lengths(tensors), meta=meta))
                previous = {name: value.detach().cpu() for name, value in tensors.items()}
            self._publish(replace(manifest, versions=versions), maps)

    def create(self) -> None:
        if self.folder.exists() and not self.folder.is_dir():
            raise CheckpointError(
                f"{self.folder} is a file, but a checkpoint is a folder. Name another."
            )
        self.folder.mkdir(parents=True, exist_ok=True)

    def tidy(self) -> None:
        """Delete what a killed writer left behind."""
        with files.locked(self.folder / _LOCK):
            self._clear_up()

    def _is_deployment(self) -> bool:
        """Told by the files beside the manifest, since that may be damaged or lost."""
        has_copies = any((self.folder / name).exists() for name in (files.SPARE, files.LOG))
        return has_copies and any(self.folder.glob(TENSOR_FILES))

    def _require_checkpoint(self) -> None:
        if not self.exists():
            raise CheckpointError(f"{self.folder} holds no checkpoint: {MANIFEST} is missing.")

    def _require_empty(self) -> None:
        """What a killed copy left does not count."""
        for file in self.folder.iterdir():
            if not any(map(file.match, (TENSOR_FILES, SPARE_LOG, BUSY, _DRAFT, _LOCK))):
                raise CheckpointError(
                    f"{self.folder} is not empty, and a backup replaces nothing. Name a new folder."
                )

    def _numbered(self, manifest: Manifest, number: int) -> Version:
        for version in manifest.versions:
            if version.number == number:
                return version
        listed = ", ".join(str(version.number) for version in manifest.versions)
        raise CheckpointError(f"{self.folder} has no version {number!r}. It keeps: {listed}.")

    def _undisturbed(self, attempt: Callable[[], files.T]) -> files.T:
        while True:
            stamp = self.stamp()
            try:
                return attempt()
            except DamageError:
                if self.stamp() == stamp:  # Or else a writer has just moved on, and cleared up.
                    raise

    @contextmanager
    def _writing(self) -> Iterator[None]:
        with files.locked(self.folder / _LOCK):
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

    def _write(self, file: Path, data: files.Content) -> None:
        if not (self.folder / BUSY).exists():
            (self.folder / BUSY).touch()
        files.write_whole(file, data, draft=self.folder / _DRAFT)

    def _logged(self, new: Version, earlier: list[Version]) -> Version:
        """`new`, once the entries in its notes follow the log of the `earlier` version, if any."""
        text = b"".join(one.log_in(self.folder) or b"" for one in (*earlier, new))
        if not files.amend(self.folder / SPARE_LOG, text):
            self._write(self.folder / SPARE_LOG, text)
        return new.naming(text)

    def _publish(self, manifest: Manifest, maps: Maps, derived: str | None = None) -> None:
        maps.require_untouched()  # Or damage might get a checksum of its own.
        migrations.leave_format(self.folder, manifest.format)
        data = replace(manifest, derived=derived).to_bytes()
        try:
            self._write(self.folder / MANIFEST, data)
        except OSError as error:
            if not files.holds(self.folder / MANIFEST, data):
                raise
            logger.warning("%s is changed, but a power cut may undo that: %s", self.folder, error)

    def _clear_up(self) -> None:
        """After a change, made or not: delete the files that it leaves unused, and renew copies."""
        if not (self.folder / BUSY).exists():
            return
        try:
            manifest = self.manifest() if self.exists() else None
            self._sweep(manifest)
            for name, data in manifest.copies(self.folder).items() if manifest else ():
                if data is not None and not files.amend(self.folder / name, data):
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
            self._check(manifest.newest.files)
            files.sync_folder(self.folder)  # Or a power cut may restore a manifest that needs them.
        if not (manifest and manifest.newest.log):
            unused.update(self.folder.glob(SPARE_LOG))
        for file in unused.union(self.folder.glob(_DRAFT)):
            files.patiently(file.unlink)

    def _unexpired(self, earlier: Manifest, new: Version, keep: int) -> list[Version]:
        """A damaged version takes no place among the `keep`, so it pushes no whole one out."""
        if keep == 1:
            return [new]
        others = {checksum for one in earlier.versions for checksum in one.files} - set(new.files)
        faults = faults_among(self.folder, others).keys()
        versions = [*earlier.versions, new]
        whole = [place for place, one in enumerate(versions) if faults.isdisjoint(one.files)]
        return versions[whole[-keep] :] if len(whole) >= keep else versions

    def _compacted(self, versions: list[Version], maps: Maps) -> list[Version]:
        """`versions`, with the patches of expired ones merged once they are many or large."""
        stack = versions[0].files
        if any(one.files[: len(stack)] != stack for one in versions):
            return versions  # The oldest files will soon go altogether.
        whole, *patches = (tensor_file(self.folder, checksum).stat().st_size for checksum in stack)
        if len(patches) <= _MOST_EXPIRED_PATCHES and 2 * sum(patches) <= whole:
            return versions
        merged = self._put(self._tensors(stack, maps))
        return [replace(one, files=[merged, *one.files[len(stack) :]]) for one in versions]

    def _put(self, tensors: Mapping[str, Tensor], onto: Mapping[str, Tensor] | None = None) -> str:
        """Store `tensors`, whole or as a patch `onto` others, and return the file's checksum."""
        from tgplug.storage.tensors import difference, to_pieces

        pieces = to_pieces(tensors if onto is None else difference(onto, tensors))
        digest = xxhash.xxh3_128()
        for piece in pieces:
            digest.update(piece)
        self._write(tensor_file(self.folder, digest.hexdigest()), pieces)
        return digest.hexdigest()

    def _check(self, stack: Iterable[str]) -> None:
        for checksum in stack:
            CheckedFile.at(tensor_file(self.folder, checksum), checksum)

    def _tensors(self, stack: list[str], maps: Maps | None, beside: str = "") -> dict[str, Tensor]:
        """What the files add up to. They are mapped if the first, or that `beside` it, is large."""
        from tgplug.storage.tensors import from_bytes, is_worth_mapping, mapped, patched

        is_large = maps and is_worth_mapping(tensor_file(self.folder, beside or stack[0]))
        shared = {stack[0], *stack[-_MOST_MAPPED_PATCHES:]} if is_large else set()

        def load(checksum: str) -> dict[str, Tensor]:
            file = tensor_file(self.folder, checksum)
            if maps and checksum in shared:
                return mapped(maps.watch(file, checksum))
            return from_bytes(b"".join(checked_blocks(file, checksum)))

        return patched(map(load, stack))


def _lengths(tensors: Mapping[str, Tensor]) -> dict[str, int]:
    return {name: len(tensor) for name, tensor in tensors.items() if tensor.dim()}
