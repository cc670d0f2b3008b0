"""The versions that a user's state has had, and the way from any one of them to another."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import reduce
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from tgplug.adapters.step.parts import ABSENT, Path, contents, fill, get, put


class Change(NamedTuple):
    """What to swap into a part. It is found by `path`, as the user may put a copy in its place."""

    path: Path
    scope: str
    """`"whole"` for its `contents`, `"slots"` for some of them, or `"rows"` of a table."""
    values: Any
    rows: Any = None
    """`None` is all the rows of a table, which may have grown since."""


@dataclass(eq=False)
class Version:
    """The `changes` lead here from the version `toward` the present, which itself has neither.

    No version refers to an older one, so each is freed once nobody can ask to go back to it.
    """

    number: int
    changes: list[Change] = field(default_factory=list)
    toward: Version | None = None


class Journal:
    def __init__(self, roots: dict[str, Any]) -> None:
        self.roots = roots
        self.present = Version(0)
        self.alive = WeakValueDictionary({0: self.present})

    def part(self, path: Path) -> Any:
        return reduce(get, path, self.roots)

    def record(self, changes: list[Change]) -> None:
        """The state has moved on, and `changes` would undo that."""
        past = self.present
        past.changes = changes
        past.toward = self.present = Version(max(self.alive, default=0) + 1)
        self.alive[self.present.number] = self.present

    def go_to(self, version: Version) -> None:
        way = [version]
        while way[-1].toward is not None:
            way.append(way[-1].toward)
        self.present = way.pop()
        for nearer in reversed(way):
            # Each swap is its own inverse, so the way back is the same list in reverse.
            self.present.changes = list(map(self._swap, nearer.changes))[::-1]
            self.present.toward = nearer
            nearer.changes = []
            nearer.toward = None
            self.present = nearer

    def stored(self) -> list[Any]:
        return [(n, v.changes, v.toward and v.toward.number) for n, v in self.alive.items()]

    def resume(self, stored: list[Any], present: int) -> list[Version]:
        """Adopt the `stored` versions, which last as long as the result is held."""
        versions = {number: Version(number, changes) for number, changes, _ in stored}
        for number, _, toward in stored:
            versions[number].toward = versions.get(toward)
        self.alive = WeakValueDictionary(versions)
        self.present = versions[present]
        return list(versions.values())

    def _swap(self, change: Change) -> Change:
        path, scope, values, rows = change
        part = self.part(path)
        if part is ABSENT or part is None:  # The user has removed it, as a `reset_state` may.
            return change
        if scope == "whole":
            now = contents(part)
            fill(part, values)
        elif scope == "slots":
            now = {key: get(part, key) for key in values}
            for key, value in values.items():
                put(part, key, value)
        else:
            index: Any = (*map(slice, values.shape), ...) if rows is None else rows
            if isinstance(part, np.ndarray):
                now = part[index].copy()
                part[index] = values
            else:
                now = part.data[index].clone()
                part.data[index] = values.to(part)
        return change._replace(values=now)
