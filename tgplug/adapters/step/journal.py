"""A user's state: how each kind of part is read and written, and the versions that it has had."""

from __future__ import annotations

import logging
import random
from collections import deque
from dataclasses import dataclass, field
from enum import Enum
from functools import cache, reduce
from pathlib import PurePath
from types import FunctionType, ModuleType, NoneType, SimpleNamespace
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor, nn
from torch_geometric.inspector import Inspector

from tgplug.core import TemporalModel, TemporalState
from tgplug.errors import ModelError

Path = tuple[Any, ...]
"""The keys that lead to a part. The first is the name of an object in `state`."""

LARGE = 4 << 20
"""A table of so many bytes is not copied, unless a step writes to it."""
JSON_TYPES = (NoneType, bool, int, float, str)
REGISTRIES = ("_parameters", "_buffers", "_modules")
_MACHINERY = vars(nn.Module()).keys() - REGISTRIES
_CODE = (type, FunctionType, ModuleType, logging.Logger, Inspector)
_GENERATORS: Any = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_IMMUTABLE_TYPE = 1 << 8
ABSENT = ...


def kind_of(value: Any) -> str:
    """`"fixed"` is code, a weight or a setting. A `"sealed"` part gives its state when asked."""
    kind = _kind_of_type(type(value))  # type: ignore[arg-type]
    if kind == "tensor":
        is_weight = value.requires_grad and value.is_leaf
        return "fixed" if is_weight else kind if value.layout == torch.strided else "unknown"
    return "unknown" if kind == "array" and value.dtype.kind in "OVT" else kind


@cache
def _kind_of_type(cls: type) -> str:
    kinds: dict[str, Any] = {
        "value": (*JSON_TYPES, np.generic, type(ABSENT)),
        "fixed": (*_CODE, torch.dtype, torch.device, np.dtype, range, PurePath, Enum),
        "sealed": (TemporalModel, *_GENERATORS),
        "tensor": Tensor,
        "array": np.ndarray,
        "tuple": (tuple, frozenset),
        "list": (list, deque),
        "set": set,
        "dict": dict,
        "object": SimpleNamespace,
    }
    for kind, bases in kinds.items():
        if issubclass(cls, bases):
            return kind
    if TemporalState in cls.__mro__:
        return "sealed"
    if cls.__dictoffset__ and not any(map(_hides_state, cls.__mro__[:-1])):
        return "object"
    return "fixed" if any("__call__" in vars(base) for base in cls.__mro__) else "unknown"


def _hides_state(cls: type) -> bool:
    """Whether it is compiled or has slots, so that `vars` does not show all of an object."""
    is_compiled = not isinstance(vars(cls).get("__new__"), staticmethod | None)
    return is_compiled or bool(cls.__flags__ & _IMMUTABLE_TYPE or vars(cls).get("__slots__"))


def slots(holder: Any) -> dict[Any, Any]:
    """A shallow copy of a dict, of a sequence by position, or of an object's attributes."""
    if isinstance(holder, dict):
        return dict(holder)
    if isinstance(holder, list | deque | tuple | set | frozenset):
        return dict(enumerate(holder))
    hidden = _MACHINERY if isinstance(holder, nn.Module) else ()
    return {k: v for k, v in getattr(holder, "__dict__", {}).items() if k not in hidden}


def get(holder: Any, key: Any) -> Any:
    if isinstance(holder, list):
        return holder[key] if key in range(len(holder)) else ABSENT
    return (holder if isinstance(holder, dict) else slots(holder)).get(key, ABSENT)


def put(holder: Any, key: Any, value: Any) -> None:
    """Set or remove the part under `key`, without running any of the user's code."""
    holder = holder if isinstance(holder, dict | list | deque) else vars(holder)
    if value is ABSENT:
        holder.pop(key, None)
    else:
        holder[key] = value


def contents(part: Any) -> Any:
    """What `fill` needs to make `part` as it is now. The parts inside it are not copied."""
    if isinstance(part, np.random.Generator):
        return part.bit_generator.state
    if isinstance(part, _GENERATORS):
        return part.getstate() if isinstance(part, random.Random) else part.get_state()
    if kind_of(part) == "sealed":
        return part.snapshot()
    return part.detach() if isinstance(part, Tensor) else slots(part)


def fill(part: Any, saved: Any) -> None:
    if isinstance(part, np.random.Generator):
        part.bit_generator.state = saved
    elif isinstance(part, random.Random):
        part.setstate(saved)
    elif isinstance(part, _GENERATORS):
        part.set_state(saved.cpu() if isinstance(saved, Tensor) else saved)
    elif kind_of(part) == "sealed":
        part.restore(saved)
    elif isinstance(part, Tensor):
        part.data = saved
    elif isinstance(part, list | deque | set):
        part.clear()
        (part.update if isinstance(part, set) else part.extend)(saved.values())
    else:
        for key, value in (*dict.fromkeys(slots(part), ABSENT).items(), *saved.items()):
            put(part, key, value)


def shown(path: Path) -> str:
    """As in `TGNMemory.msg_s_store[7]`."""
    keys = (key for key in path[1:] if key not in REGISTRIES)
    parts = (f".{key}" if str(key).isidentifier() else f"[{key}]" for key in keys)
    return f"`{path[0]}{''.join(parts)}`"


def refusal(path: Path, value: object) -> ModelError:
    return ModelError(
        f"{shown(path)} is a {type(value).__name__} whose state cannot be captured. If the step "
        "does not change it, list in state= only the objects beside it. Otherwise wrap it in a "
        "tgplug.TemporalState with `snapshot` and `restore`."
    )


class Change(NamedTuple):  # Checkpoints name it, with its module.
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
