"""What can be done to a deployment's folder without its model, and so without torch."""

import json
import math
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from filelock import FileLock

from tgplug._defaults import KEEP
from tgplug.deployment.monitoring import leads, overall_leads
from tgplug.errors import CheckpointError, SettingError
from tgplug.storage import Store, StrPath
from tgplug.storage.files import write_whole
from tgplug.storage.manifest import Version

_LOG = "log.jsonl"
UNFINISHED_FIT = "unfinished-fit"


class Folder:
    """A checkpoint whose notes hold a log of its updates, for links and for classes alike."""

    def __init__(self, path: StrPath) -> None:
        self.store = Store(path)
        self.path = self.store.folder

    @contextmanager
    def exclusive(self, *, new: bool = False) -> Iterator[None]:
        """Held from loading to saving, so that a second change waits and builds on the first."""
        if new:
            self.store.create()
        else:
            self.store.manifest()  # Before a lock file is made in what may be the wrong folder.
        with FileLock(self.path / "deployment.lock"):
            self.store.tidy()
            yield
            self._copy_log()

    def rollback(self, to: int | None = None) -> dict[str, Any]:
        with self.exclusive():
            *older, newest = self.store.manifest().versions
            if to is None and not older:
                raise CheckpointError(
                    f"{self.path} keeps no version before {newest.number}, so there is none to go "
                    "back to. Each update adds one; the setting `keep` says how many stay."
                )
            if to is not None and not isinstance(to, int):
                raise SettingError(f"to must be the number of a version, not {to!r}.")
            self.store.rollback(older[-1].number if to is None else to)
            now = self.newest()
        return now | {"undone": [v.number for v in (*older, newest) if v.number > now["version"]]}

    def newest(self) -> dict[str, Any]:
        version = self.store.manifest().newest
        return {"version": version.number, "events": _events(version)}

    def settings(self) -> dict[str, Any]:
        found = self.status()
        return {name: found[name] for name in ("version", "events", "keep", "settings")}

    def status(self) -> dict[str, Any]:
        manifest = self.store.manifest()
        log = _log(manifest.newest)
        return {
            "kind": manifest.kind,
            "version": manifest.newest.number,
            "events": _events(manifest.newest),
            "nodes": manifest.newest.lengths.get("ids/lengths", 0),
            "bytes": self._size(),
            "keep": manifest.keep or KEEP,
            "versions": [
                {
                    "version": version.number,
                    "action": version.action,
                    "saved_at": version.saved_at,
                    "events": _events(version),
                }
                for version in manifest.versions
            ],
            "settings": manifest.newest.meta.get("settings") or {},
            "updates": [without_nan(entry | {"lead": leads(entry)}) for entry in log],
            "lead": without_nan(overall_leads(log)),
        }

    def drop_unfinished_fit(self) -> None:
        shutil.rmtree(self.path / UNFINISHED_FIT, ignore_errors=True)

    def _size(self) -> int:
        total = 0
        for file in self.path.rglob("*"):
            with suppress(FileNotFoundError):  # A writer may be clearing up.
                total += file.stat().st_size if file.is_file() else 0
        return total

    def _copy_log(self) -> None:
        """Copy the log out of the checkpoint, where it changes in one step with the model."""
        lines = (
            json.dumps(without_nan(entry)) + "\n" for entry in _log(self.store.manifest().newest)
        )
        with suppress(OSError):  # The change itself is made, and the next one copies again.
            write_whole(
                self.path / _LOG, "".join(lines).encode(), draft=self.path / f"{_LOG}.draft"
            )


def without_nan(value: Any) -> Any:
    """`value` with None for each figure that does not exist, as strict JSON needs."""
    if isinstance(value, Mapping):
        return {key: without_nan(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [without_nan(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _log(version: Version) -> list[dict[str, Any]]:
    notes = version.meta.get("notes", {})
    # The notes of a checkpoint saved from Python are the user's own.
    return notes.get("log", []) if "read_options" in notes else []


def _events(version: Version) -> int:
    return max((n for name, n in version.lengths.items() if name.endswith("history/t")), default=0)
