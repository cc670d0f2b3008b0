"""A user's state as named tensors, and back into their objects. No code is stored, and none runs.

The structure is one JSON text. In it a plain value stands for itself, `[n]` for the n-th part that
was met before, and any other list starts with the part's kind.
"""

import hashlib
import json
import zlib
from collections import Counter, defaultdict, deque
from collections.abc import Container, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tgplug._common import describe
from tgplug.adapters.step.journal import (
    ABSENT,
    JSON_TYPES,
    REGISTRIES,
    Path,
    contents,
    fill,
    kind_of,
    refusal,
    shown,
    slots,
)
from tgplug.core import State
from tgplug.errors import CheckpointError

_OWN_NAME = 4096  # Tensors of fewer bytes share one, since a mailbox holds thousands of them.


class Writer:
    """Of a large table that is `only_read`, and is no buffer or parameter, it keeps a digest."""

    def __init__(self, only_read: Container[Path]) -> None:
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
        if path in self.only_read and not set(path) & set(REGISTRIES):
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
