"""A deployment's folder, and what its log tells, without its model and so without torch.

A day's accuracy swings with the day, and that of simple rules swings with it. So the figure to
watch is the model's lead over them, taken source by source, and how sure that lead is.
"""

import math
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import takewhile
from pathlib import Path
from typing import Any

from tgplug._defaults import KEEP
from tgplug.errors import CheckpointError, SettingError
from tgplug.storage import Store, StrPath
from tgplug.storage.damage import Findings
from tgplug.storage.files import LOG, SPARE_LOG, locked
from tgplug.storage.manifest import Manifest, Version
from tgplug.storage.migrations import cases_scored, was_discarded

UPDATES_BEFORE_FIT = "updates_before_fit"
"""In the notes: how many entries of the log are about models that a new fit has replaced."""
_RECENT_UPDATES = 30
_WATCHED_UPDATES = 7
_PERSISTENT = 3
"""So many updates are more than one bad day."""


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
            "updates": [entry | {"lead": leads(entry)} for entry in log],
            "lead": overall_leads(since_fit),
            "lead_by_type": leads_by_type(since_fit),
            **served_weights(since_fit),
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
        return sum(size for _, size, _ in self._store.listing("**/*"))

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


def _settings(manifest: Manifest) -> dict[str, Any]:
    settings = manifest.newest.meta.get("settings") or {}
    return _summary(manifest.newest) | {"keep": manifest.keep or KEEP, "settings": settings}


def _summary(version: Version) -> dict[str, Any]:
    events = (n for name, n in version.lengths.items() if name.endswith("history/t"))
    return {"version": version.number, "events": max(events, default=0)}


def compared(scores: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """A log entry's figures, from `scores[name][metric]`: a tensor [n] over the same n cases.

    One name is "model". Its lead over each other one is measured by the first metric.
    """
    metric, own = next(iter(scores["model"].items()))
    if not len(own):
        return {"before": {}}
    gaps = {name: own.double() - rival[metric].double() for name, rival in scores.items()}
    return {
        "before": {
            name: {key: float(values.double().mean()) for key, values in metrics.items()}
            for name, metrics in scores.items()
        },
        "scored": len(own),
        "lead_error": {
            name: float(gap.std()) / math.sqrt(len(gap)) if len(gap) > 1 else None
            for name, gap in gaps.items()
            if name != "model"
        },
    }


def leads(entry: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """By rule: the `mean` lead in one update, and the `margin` of its 95% interval if known."""
    before = entry.get("before") or {}
    found = {}
    for rule in (name for name in before if name != "model" and None not in before[name].values()):
        metric, own = next(iter(before["model"].items()))
        error = entry.get("lead_error", {}).get(rule)
        margin = None if error is None else error * _quantile(entry["scored"] - 1)
        found[rule] = {"metric": metric, "mean": own - before[rule][metric], "margin": margin}
    return found


def overall_leads(log: Sequence[Mapping[str, Any]]) -> dict[str, dict[str, Any]]:
    """As `leads`, over the newest updates together, each weighted by its number of cases."""
    scored = [(entry, leads(entry)) for entry in log if entry.get("before")][-_RECENT_UPDATES:]
    found = {}
    for rule, newest in scored[-1][1].items() if scored else ():
        rows = [(cases_scored(entry), by[rule]) for entry, by in scored if rule in by]
        total = sum(count for count, _ in rows)
        mean = sum(count * lead["mean"] for count, lead in rows) / total
        margins = []
        if all(lead["margin"] is not None for _, lead in rows):
            margins.append(math.hypot(*(count * lead["margin"] for count, lead in rows)) / total)
        if (spare := len(rows) - 1) > 0:
            # Days differ by more than chance within a day explains, so the wider interval counts.
            spread = math.hypot(*(count * (lead["mean"] - mean) for count, lead in rows)) / total
            margins.append(spread * math.sqrt(len(rows) / spare) * _quantile(spare))
        margin = max(margins, default=None)
        found[rule] = newest | {"mean": mean, "margin": margin, "updates": len(rows)}
    return found


def leads_by_type(log: Sequence[Mapping[str, Any]]) -> dict[str, dict[str, Any]]:
    """`overall_leads` for each type of event that the newest updates scored."""
    typed = [entry.get("by_type", {}) for entry in log[-_RECENT_UPDATES:]]
    names = dict.fromkeys(name for entry in typed for name in entry)
    return {name: overall_leads([one[name] for one in typed if name in one]) for name in names}


def served_weights(log: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """How the newest update that trained left the weights. None stands for what it did not log."""
    trained = [entry for entry in log if entry.get("lr") is not None]
    newest = trained[-1] if trained else {}
    return {key: newest.get(key) for key in ("serving", "reference_lead", "reference_margin", "lr")}


def rejections(log: Sequence[Mapping[str, Any]]) -> dict[int, str]:
    """Why trainings were thrown away, by the number of the update."""
    return {n: entry["reason"] for n, entry in enumerate(log, start=1) if was_discarded(entry)}


def concerns(log: Sequence[Mapping[str, Any]]) -> list[str]:
    """Why the model with this `log` needs attention, in sentences."""
    found = []
    scored = [entry for entry in log if entry.get("before")]
    for rule, lead in overall_leads(scored[-_WATCHED_UPDATES:]).items():
        is_clear = lead["margin"] is not None and lead["mean"] < -lead["margin"]
        if is_clear or (lead["mean"] < 0 and lead["updates"] >= _PERSISTENT):
            found.append(
                f"The lead over {rule} is gone: {lead['mean']:+.3f} in {lead['metric']} over the "
                f"last {lead['updates']} update(s)."
            )
    trained = [entry for entry in log if entry.get("reason") or entry.get("lr") is not None]
    rejected = list(takewhile(was_discarded, reversed(trained)))
    if len(rejected) >= _PERSISTENT:
        found.append(
            f"The last {len(rejected)} updates were rejected. The newest: {rejected[0]['reason']}."
        )
    return found


def _quantile(freedom: int) -> float:
    """Student's t at 97.5%."""
    from scipy.special import stdtrit  # Here, so that `--help` and `rollback` do not wait for it.

    return float(stdtrit(freedom, 0.975))
