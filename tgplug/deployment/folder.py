"""What can be done to a deployment's folder without its model, and so without torch."""

import math
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from tgplug._defaults import KEEP
from tgplug.deployment.monitoring import (
    concerns,
    leads,
    leads_by_type,
    overall_leads,
    served_weights,
)
from tgplug.errors import CheckpointError, SettingError
from tgplug.storage import Store, StrPath
from tgplug.storage.damage import Findings
from tgplug.storage.files import LOG, SPARE_LOG, locked
from tgplug.storage.manifest import Manifest, Version

UPDATES_BEFORE_FIT = "updates_before_fit"
"""In the notes: how many entries of the log are about models that a new fit has replaced."""


class Folder:
    """A checkpoint whose notes hold a log of its updates, for links and for classes alike.

    Attributes:
        folder: Where the versions are kept, as an absolute path.
    """

    def __init__(self, folder: StrPath) -> None:
        self.folder = Path(folder).resolve()
        self._store = Store(self.folder)

    def status(self) -> dict[str, Any]:
        findings = self._store.verify()
        manifest = findings.manifest or self._store.manifest()  # Which then raises.
        newest = manifest.newest
        log = self._store.log(newest)
        since_fit = log[newest.notes.get(UPDATES_BEFORE_FIT, 0) :]
        damage = [f"{name} is damaged: {cause}." for name, cause in findings.damaged.items()]
        return {
            "kind": manifest.kind,
            **_settings(manifest),
            "nodes": newest.lengths.get("ids/lengths", 0),
            "bytes": self._size(),
            "versions": [
                _summary(version) | {"action": version.action, "saved_at": version.saved_at}
                for version in manifest.versions
            ],
            "updates": [without_nan(entry | {"lead": leads(entry)}) for entry in log],
            "lead": without_nan(overall_leads(since_fit)),
            "lead_by_type": without_nan(leads_by_type(since_fit)),
            **without_nan(served_weights(since_fit)),
            **self._verdict(findings),
            "concerns": damage + concerns(since_fit),
        }

    def settings(self) -> dict[str, Any]:
        """The newest `version`, its number of `events`, its `settings`, and how many to `keep`."""
        return _settings(self._store.manifest())

    def verify(self) -> dict[str, Any]:
        """Check every file against its checksum.

        Returns:
            What is wrong with each `damaged` file, by name; the versions that are `whole`, and
            the `newest_whole`; and, if anything is damaged, `advice`.
        """
        return self._verdict(self._store.verify())

    def backup(self, to: StrPath) -> dict[str, Any]:
        """Copy every kept version into the new folder `to`, while others read and write.

        Returns:
            The copy's newest `version`, its number of `events`, and its size in `bytes`.

        Raises:
            CheckpointError: A version is damaged, or `to` is not empty.
        """
        copy = Folder(to)
        self._store.copy_to(copy._store)
        return copy._newest() | {"bytes": copy._size()}

    def rollback(self, *, to: int | None = None) -> dict[str, Any]:
        """Drop the newest version, with its events, weights, settings and log entry.

        Args:
            to: Go back to this version instead, and drop all after it.

        Returns:
            The `version` now served, its number of `events`, and the versions `undone`.

        Raises:
            CheckpointError: There is no such version, or it is damaged. Nothing is dropped then.
        """
        if to is not None and not isinstance(to, int):
            raise SettingError(f"to must be the number of a version, not {to!r}.")
        with self._exclusive():
            kept = [one.number for one in self._store.manifest(or_spare=to is not None).versions]
            if to is None and len(kept) == 1:
                raise CheckpointError(
                    f"{self.folder} keeps no version before {kept[0]}, so there is none to go "
                    "back to. Each update adds one; the setting `keep` says how many stay."
                )
            to = kept[-2] if to is None else to
            self._store.rollback(to)
            return self._newest() | {"undone": [number for number in kept if number > to]}

    @contextmanager
    def _exclusive(self, *, new: bool = False) -> Iterator[None]:
        """Held from loading to saving, so that a second change waits and builds on the first."""
        is_mine = not self.folder.exists()
        if new:
            self._store.create()
        else:  # Before a lock file is made in what may be the wrong folder.
            self._store.manifest(or_spare=True)
        with locked(self.folder / "deployment.lock"):
            try:
                self._store.tidy()
                yield
            finally:  # A first fit that was refused leaves no folder.
                if is_mine and all(file.suffix == ".lock" for file in self.folder.iterdir()):
                    shutil.rmtree(self.folder, ignore_errors=True)

    def _newest(self) -> dict[str, Any]:
        return _summary(self._store.manifest().newest)

    def _size(self) -> int:
        total = 0
        for file in self.folder.rglob("*"):
            with suppress(FileNotFoundError):  # A writer may be clearing up.
                total += file.stat().st_size if file.is_file() else 0
        return total

    def _verdict(self, findings: Findings) -> dict[str, Any]:
        return {
            "damaged": findings.damaged,
            "whole": findings.whole,
            "newest_whole": max(findings.whole, default=None),
            "advice": self._advice(findings) if findings.damaged else None,
        }

    def _advice(self, findings: Findings) -> str:
        restore = "Copy the damaged files from a backup that has them"
        if findings.manifest is None:
            return "Without its manifest, no version can be opened. Restore a backup of the folder."
        if not findings.whole:
            return f"No version is whole. {restore}, or fit again with --overwrite."
        best = findings.whole[-1]
        rollback = f"`tgplug rollback {self.folder} --to {best}`"
        said = f"The newest whole version is {best}."
        if best != findings.manifest.newest.number:
            return f"{said} {restore}, or go back with {rollback}."
        if len(findings.whole) < len(findings.manifest.versions):
            return f"{said} {restore}, or let the older versions expire: keep=1 drops them at once."
        if findings.damaged.keys() >= {LOG, SPARE_LOG}:
            return f"{said} {restore}, or the next update starts a new log."
        return f"{said} {rollback} writes the damaged files anew."


def without_nan(value: Any) -> Any:
    """`value` with None for each figure that does not exist, as strict JSON needs."""
    if isinstance(value, Mapping):
        return {key: without_nan(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [without_nan(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _settings(manifest: Manifest) -> dict[str, Any]:
    settings = manifest.newest.meta.get("settings") or {}
    return _summary(manifest.newest) | {"keep": manifest.keep or KEEP, "settings": settings}


def _summary(version: Version) -> dict[str, Any]:
    events = (n for name, n in version.lengths.items() if name.endswith("history/t"))
    return {"version": version.number, "events": max(events, default=0)}
