"""What can be done to a deployment's folder without its model, and so without torch."""

import math
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from tgplug._defaults import KEEP
from tgplug.deployment.monitoring import concerns, leads, overall_leads, served_weights
from tgplug.errors import CheckpointError, SettingError
from tgplug.storage import Store, StrPath
from tgplug.storage.damage import Findings
from tgplug.storage.files import locked
from tgplug.storage.manifest import Version

UNFINISHED_FIT = "unfinished-fit"
UPDATES_BEFORE_FIT = "updates_before_fit"
"""In the notes: how many entries of the log are about models that a new fit has replaced."""


class Folder:
    """A checkpoint whose notes hold a log of its updates, for links and for classes alike."""

    def __init__(self, path: StrPath) -> None:
        self.path = Path(path).resolve()
        self.store = Store(self.path)

    @contextmanager
    def exclusive(self, *, new: bool = False) -> Iterator[None]:
        """Held from loading to saving, so that a second change waits and builds on the first."""
        is_mine = not self.path.exists()
        if new:
            self.store.create()
        else:  # Before a lock file is made in what may be the wrong folder.
            self.store.manifest(or_spare=True)
        with locked(self.path / "deployment.lock"):
            try:
                self.store.tidy()
                yield
            finally:  # A first fit that was refused leaves no folder.
                if is_mine and all(file.suffix == ".lock" for file in self.path.iterdir()):
                    shutil.rmtree(self.path, ignore_errors=True)

    def rollback(self, to: int | None = None) -> dict[str, Any]:
        if to is not None and not isinstance(to, int):
            raise SettingError(f"to must be the number of a version, not {to!r}.")
        with self.exclusive():
            *older, newest = self.store.manifest(or_spare=to is not None).versions
            if to is None and not older:
                raise CheckpointError(
                    f"{self.path} keeps no version before {newest.number}, so there is none to go "
                    "back to. Each update adds one; the setting `keep` says how many stay."
                )
            self.store.rollback(older[-1].number if to is None else to)
            now = self.newest()
        return now | {"undone": [v.number for v in (*older, newest) if v.number > now["version"]]}

    def verify(self) -> dict[str, Any]:
        return self._verdict(self.store.verify())

    def backup(self, to: StrPath) -> dict[str, Any]:
        copy = Folder(to)
        self.store.copy_to(copy.store)
        return copy.newest() | {"bytes": copy._size()}

    def newest(self) -> dict[str, Any]:
        return _summary(self.store.manifest().newest)

    def settings(self) -> dict[str, Any]:
        manifest = self.store.manifest()
        settings = manifest.newest.meta.get("settings") or {}
        return _summary(manifest.newest) | {"keep": manifest.keep or KEEP, "settings": settings}

    def status(self) -> dict[str, Any]:
        findings = self.store.verify()
        manifest = findings.manifest or self.store.manifest()  # Which then raises.
        newest = manifest.newest
        since_fit = newest.log[newest.meta.get("notes", {}).get(UPDATES_BEFORE_FIT, 0) :]
        damage = [f"{name} is damaged: {cause}." for name, cause in findings.damaged.items()]
        return {
            "kind": manifest.kind,
            **_summary(newest),
            "nodes": newest.lengths.get("ids/lengths", 0),
            "bytes": self._size(),
            "keep": manifest.keep or KEEP,
            "versions": [
                _summary(version) | {"action": version.action, "saved_at": version.saved_at}
                for version in manifest.versions
            ],
            "settings": newest.meta.get("settings") or {},
            "updates": [without_nan(entry | {"lead": leads(entry)}) for entry in newest.log],
            "lead": without_nan(overall_leads(since_fit)),
            **without_nan(served_weights(since_fit)),
            **self._verdict(findings),
            "concerns": damage + concerns(since_fit),
        }

    def drop_unfinished_fit(self) -> None:
        shutil.rmtree(self.path / UNFINISHED_FIT, ignore_errors=True)

    def _size(self) -> int:
        total = 0
        for file in self.path.rglob("*"):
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
        rollback = f"`tgplug rollback {self.path} --to {best}`"
        said = f"The newest whole version is {best}."
        if best != findings.manifest.newest.number:
            return f"{said} {restore}, or go back with {rollback}."
        if len(findings.whole) < len(findings.manifest.versions):
            return f"{said} {restore}, or let the older versions expire: keep=1 drops them at once."
        return f"{said} {rollback} writes the damaged files anew."


def without_nan(value: Any) -> Any:
    """`value` with None for each figure that does not exist, as strict JSON needs."""
    if isinstance(value, Mapping):
        return {key: without_nan(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [without_nan(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _summary(version: Version) -> dict[str, Any]:
    events = (n for name, n in version.lengths.items() if name.endswith("history/t"))
    return {"version": version.number, "events": max(events, default=0)}
