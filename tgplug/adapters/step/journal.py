"""A user's state: its parts, the versions that it has had, and its form in a checkpoint.

That form is named tensors: no code is stored, and none runs. The structure is one JSON text. In it
a plain value stands for itself, `[n]` for the n-th part that was met before, and any other list
starts with the part's kind.
"""

from __future__ import annotations

import hashlib
import json
import logging
import random
import zlib
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Mapping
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

from tgplug._common import describe
from tgplug.core import State, TemporalModel, TemporalState
from tgplug.errors import CheckpointError, ModelError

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
_OWN_NAME = 4096  # Tensors of fewer bytes share one, since a mailbox holds thousands of them.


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


class Writer:
    """Of a large table that is `only_read`, and is no buffer or parameter, it keeps a digest."""

    def __init__(self, only_read: Mapping[Path, bool]) -> None:
        self.only_read = only_read
        self._pieces: dict[str, list[Tensor]] = defaultdict(list)
        self._lengths: Counter[str] = Counter()
        self._met: dict[Any, tuple[list[int], Any]] = {}

    def tensors(self, parts: dict[str, Any]) -> State:
        tree = {name: self._node(part, (name,)) for name, part in parts.items()}
        text = _as_tensor(zlib.compress(json.dumps(tree).encode(), 1))
        return {name: torch.cat(pieces) for name, pieces in self._pieces.items()} | {"tree": text}

    def _node(self, part: Any, path: Path) -> Any:
        if type(part) in JSON_TYPES and not (type(part) is str and path[-1] == "device"):
            return part
        # A million blank mailboxes are a million tuples of the same few tensors.
        key = tuple(map(id, part)) if type(part) is tuple else id(part)
        if key in self._met:
            return self._met[key][0]
        self._met[key] = [len(self._met)], part
        kind = kind_of(part)
        if kind == "fixed" or type(part) is str or part is ABSENT:
            return ["fixed", str(path) if isinstance(part, Tensor) else describe(part)]
        if self.only_read.get(path) and not set(path) & set(REGISTRIES):
            return ["unstored", len(part), _digest(part)]
        if kind == "tensor":
            return [kind, self._place(part.detach(), path), part.shape]
        if isinstance(part, np.ndarray | np.generic):
            return [kind, self._place(_as_tensor(part.tobytes()), path), part.shape, part.dtype.str]
        if kind == "sealed":
            return [kind, self._node(contents(part), path)]
        if kind in ("unknown", "value"):
            raise refusal(path, part)
        form = self._node(part.default_factory if isinstance(part, defaultdict) else None, path)
        inner = slots(part)
        keys = [key if type(key) is str else self._node(key, path) for key in inner]
        nodes = [self._node(value, (*path, key)) for key, value in inner.items()]
        return [kind, _class_name(type(part)), form or getattr(part, "maxlen", None), keys, nodes]

    def _place(self, tensor: Tensor, path: Path) -> tuple[str, int, int]:
        name = f"{tensor.dtype}/{tensor.device.type}/{path if tensor.nbytes >= _OWN_NAME else ''}"
        self._pieces[name].append(tensor.flatten())
        self._lengths[name] += tensor.numel()
        return name, self._lengths[name] - tensor.numel(), self._lengths[name]


class Reader:
    """Makes each part out of the user's `own` at its path, if there is one."""

    def __init__(self, tensors: State, device: torch.device) -> None:
        self.tensors = tensors
        self.device = device
        self._met: list[Any] = []
        self._used: dict[int, Any] = {}
        self._named: dict[str, Any] = {c.__name__: c for c in (list, set, dict, deque, int, float)}
        self._named[describe(ABSENT)] = ABSENT

    def parts(self, own: dict[str, Any]) -> dict[str, Any]:
        tree = json.loads(zlib.decompress(self.tensors["tree"].cpu().numpy().tobytes()))
        if list(tree) != list(own):
            raise CheckpointError("The checkpoint is of another model: pass the same state=.")
        return {name: self._part(node, own[name], (name,)) for name, node in tree.items()}

    def _part(self, node: Any, own: Any, path: Path) -> Any:
        if not isinstance(node, list):
            return node
        if isinstance(node[0], int):
            return self._met[node[0]]
        if node[0] not in ("fixed", "unstored") and id(own) in self._used:
            own = ABSENT  # Two places began with one object, and have parted since.
        self._used[id(own)] = own
        number = len(self._met)
        self._met.append(own)
        self._met[number] = self._made(own, path, *node)
        return self._met[number]

    def _made(self, own: Any, path: Path, kind: str, first: Any, *rest: Any) -> Any:
        if kind == "fixed":
            if own is not ABSENT:
                self._named[first] = own
            self._require(first in self._named, path)
            return self._named[first]
        if kind == "sealed":
            self._require(kind_of(own) == kind, path)
            fill(own, self._part(first, ABSENT, path))
            return own
        if kind == "unstored":
            if kind_of(own) not in ("tensor", "array") or _digest(own[:first]) != rest[0]:
                raise CheckpointError(
                    f"The step only read the table {shown(path)}, so it was not stored, and this "
                    f"one differs. Give its first {first:,} rows their old values, then load."
                )
            return own
        if kind in ("tensor", "array", "value"):
            name, start, end = first
            stored = self.tensors[name][start:end]
            if kind == "tensor":
                return self._tensor(own, stored.view(rest[0]), name)
            array = stored.cpu().numpy().copy().view(rest[1]).reshape(rest[0])
            if kind_of(own) != "array" or (own.shape, own.dtype) != (array.shape, array.dtype):
                return array if kind == "array" else array[()]
            if own.flags.writeable:
                own[...] = array
            return own
        return self._container(own, path, self._class(first, own, path), *rest)

    def _tensor(self, own: Any, stored: Tensor, name: str) -> Tensor:
        if not isinstance(own, Tensor):
            was_on_host = "/cpu/" in name and any(
                "/cpu/" not in n for n in self.tensors if "/" in n
            )
            return stored.to("cpu" if was_on_host else self.device, copy=True)
        stored = stored.to(own.device)
        is_alike = (own.shape, own.dtype) == (stored.shape, stored.dtype)
        if is_alike and own._base is None:
            own.data.copy_(stored)
        elif not (is_alike and own.equal(stored)):  # A view may be of the user's data.
            own.data = stored.clone()
        return own

    def _container(self, own: Any, path: Path, cls: Any, form: Any, keys: Any, nodes: Any) -> Any:
        if type(own) is not cls and not issubclass(cls, tuple | frozenset):
            self._require(not issubclass(cls, nn.Module) and not hasattr(cls, "__del__"), path)
            own = self._met[-1] = deque(maxlen=form) if cls is deque else cls.__new__(cls)
        if isinstance(own, defaultdict):
            own.default_factory = self._part(form, own.default_factory or ABSENT, path)
        known = slots(own) if type(own) is cls else {}
        pairs = zip([self._part(key, ABSENT, path) for key in keys], nodes, strict=True)
        inner = {key: self._part(node, known.get(key, ABSENT), (*path, key)) for key, node in pairs}
        if issubclass(cls, tuple | frozenset):
            return getattr(cls, "_make", cls)(inner.values())
        fill(own, inner)
        return own

    def _class(self, name: str, own: Any, path: Path) -> Any:
        """One that is imported already. The newest, if a function has defined several."""
        if _class_name(type(own)) == name:
            self._named[name] = type(own)
        elif name not in self._named:
            self._named = {_class_name(cls): cls for cls in _subclasses(object)} | self._named
        self._require(name in self._named, path)
        return self._named[name]

    def _require(self, exists: bool, path: Path) -> None:
        if not exists:
            raise CheckpointError(
                f"The checkpoint is of another model: this one lacks {shown(path)}, and code is "
                "not stored. Build your objects as they were before saving."
            )


def _as_tensor(data: bytes) -> Tensor:
    return torch.from_numpy(np.frombuffer(data, np.uint8).copy())


def _digest(table: Tensor | np.ndarray) -> str:
    if isinstance(table, Tensor):
        table = table.detach().contiguous().cpu().view(torch.uint8).numpy()
    return hashlib.sha256(np.ascontiguousarray(table).view(np.uint8).data).hexdigest()


def _class_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def _subclasses(cls: type) -> Iterator[type]:
    direct: list[type] = type.__subclasses__(cls)
    for subclass in direct:
        yield subclass
        yield from _subclasses(subclass)
