"""Watches a user's objects while their step runs, and notes how to undo what it changed.

Small parts are copied first and compared afterwards. Large ones cost only what the step touches:
a tensor's writes are intercepted, a dict is used through a stand-in, and an array is locked.
"""

from __future__ import annotations

import sys
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache
from operator import is_, methodcaller
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tgplug.adapters.step import journal
from tgplug.adapters.step.journal import ABSENT, JSON_TYPES, LARGE, Change, Path, kind_of
from tgplug.errors import ModelError

_MANY = 64  # A dict with more entries is taken to have one for each node.
_GUARDED = 256  # In each recording, so many of its entries are checked for writes into tuples.
_NUMBERS = {*JSON_TYPES, *np.sctypeDict.values()}
_AUGMENTED = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
_WRITERS = {"__setitem__", "numpy", "__array__", *(f"__i{name}__" for name in _AUGMENTED)}
_BY_ROW = ("index_add_", "index_copy_", "index_fill_", "index_reduce_", "scatter_")


class Recording:
    """Watches `roots` from now until `close`, but not the objects in `leaving`.

    It locks the large arrays whose paths are `only_read`. If it is `strict`, it refuses a part
    that it cannot watch.
    """

    def __init__(
        self,
        roots: dict[str, Any],
        only_read: Mapping[Path, bool],
        *,
        leaving: Iterable[Any] = (),
        strict: bool = True,
    ) -> None:
        self.only_read = only_read
        self.strict = strict
        self.seen = {id(part): part for part in leaving}
        self.large: dict[Path, Any] = {}
        self._watched: list[tuple[Path, Any, Any]] = []
        """Each part with what it held, before the parts inside it."""
        self._tables: list[Table] = []
        self.locked: dict[Path, np.ndarray] = {}
        self._stand_ins: list[tuple[Any, _StandIn]] = []
        self._copies: list[tuple[Path, Any, Any]] = []
        try:
            for name, root in roots.items():
                self.watch(root, (name,))
        except BaseException:
            self.close()
            raise

    @contextmanager
    def stepping(self) -> Iterator[None]:
        """The block that calls the step."""
        parts = [part for _, part, _ in self._watched]
        with intercepted(parts, self._tables), ExitStack() as stack:
            if self.locked:
                stack.enter_context(warnings.catch_warnings())
                warnings.filterwarnings("ignore", "The given NumPy array is not writable")
            yield

    def watch(self, part: Any, path: Path) -> Any:
        """Start to watch `part`. Gives it back, or a copy of it if it had to be detached."""
        kind = kind_of(part)
        if kind in ("value", "fixed") or id(part) in self.seen:
            return part
        if kind == "tuple":
            return _rebuilt(part, [self.watch(p, (*path, i)) for i, p in enumerate(part)])
        self.seen[id(part)] = part
        if kind in ("tensor", "array"):
            return self._watch_table(_detached(part) if kind == "tensor" else part, path)
        if kind == "unknown":
            return self._refuse(part, path)
        before = journal.contents(part)
        self._watched.append((path, part, before))
        for key in before if kind in ("list", "dict", "object") else ():
            if _can_stand_in(before, key):
                inner = _StandIn(before[key], (*path, key), self)
                self._stand_ins.append((part, inner))
            else:
                inner = self.watch(before[key], (*path, key))
            if inner is not before[key]:
                before[key] = inner
                journal.put(part, key, inner)
        return part

    def detach(self) -> None:
        """Cut the autograd graphs off all that was stored."""
        for path, part, before in self._watched:
            if isinstance(part, Tensor):
                _detached(part)
            elif kind_of(part) in ("list", "dict", "object"):
                for key, value in journal.slots(part).items():
                    if value is not before.get(key) or isinstance(value, Tensor):
                        journal.put(part, key, self.detached(value, (*path, key)))
        for _, stand_in in self._stand_ins:
            for key in stand_in.changed() if torch.is_grad_enabled() else ():
                part = stand_in.real.get(key)
                if not all(map(_is_detached, part if type(part) is list else [part])):
                    stand_in.real[key] = self.detached(part, (*stand_in.path, key))

    def detached(self, value: Any, path: Path, within: tuple[int, ...] = ()) -> Any:
        """A newly stored `value` without autograd graphs. It is changed in place where possible."""
        if type(value) is _StandIn:  # The step has moved the dict to another place.
            return value.opened()
        kind = kind_of(value)
        if kind == "tensor":
            return _detached(value)
        if kind == "value" or id(value) in self.seen or id(value) in within:
            return value
        if kind == "tuple":
            return _rebuilt(value, [self.detached(part, path, within) for part in value])
        for key, part in journal.slots(value).items() if kind in ("list", "dict", "object") else ():
            if (inner := self.detached(part, (*path, key), (*within, id(value)))) is not part:
                journal.put(value, key, inner)
        return self._refuse(value, path) if kind == "unknown" else value

    def close(self) -> list[Change]:
        """The changes that undo the recording, if they are applied in order."""
        for array in sorted(self.locked.values(), key=lambda array: array.base is not None):
            array.flags.writeable = True
        found = [_change(*watched) for watched in self._watched]
        for holder, stand_in in self._stand_ins:
            found.append(stand_in.change())
            if journal.get(holder, stand_in.path[-1]) is stand_in:
                journal.put(holder, stand_in.path[-1], stand_in.real)
        found += [_changed_rows(*copy, is_exact=not self.strict) for copy in self._copies]
        found += [change for table in self._tables for change in reversed(table.log)]
        lost = [s.path for _, s in self._stand_ins if any(t._version != v for t, v in s.uncopied)]
        self._lost = lost + [table.path for table in self._tables if table.has_missed_a_write()]
        # Until the next garbage collection, these would count as further owners of the dicts.
        self._watched.clear()
        self._stand_ins.clear()
        self.seen.clear()
        return sorted(filter(None, found), key=lambda change: len(change.path))

    def require_complete(self) -> None:
        if self._lost:
            raise ModelError(
                f"The step wrote into {journal.shown(self._lost[0])} in a way that cannot be "
                "undone, so restore your state. Store a new tensor there, and change none in place."
            )

    def _watch_table(self, table: Any, path: Path) -> Any:
        is_large = table.nbytes >= LARGE
        if is_large:
            self.large[path] = table
        if isinstance(table, Tensor):
            data = table.detach()
            self._watched.append((path, table, data))
            if is_large and not data.is_inference():
                self._tables.append(Table(data, path))
            else:
                self._copies.append((path, data, data.clone()))
        elif table.flags.writeable and is_large and self.only_read.get(path):
            table.flags.writeable = False
            self.locked[path] = table
        elif table.flags.writeable:
            self._copies.append((path, table, table.copy()))
        return table

    def _refuse(self, part: Any, path: Path) -> Any:
        if self.strict:
            raise journal.refusal(path, part)
        return part


def _can_stand_in(copy: dict[Any, Any], key: Any) -> bool:
    """Only if the step has no other way to the dict: just its holder, our `copy` and this call."""
    is_large = type(copy[key]) in (dict, defaultdict) and len(copy[key]) > _MANY
    return is_large and key != "_modules" and sys.getrefcount(copy[key]) == 3


def _detached(tensor: Tensor) -> Tensor:
    if tensor.is_leaf:
        return tensor
    return tensor.detach_() if tensor._base is None else tensor.detach()


def _is_detached(part: Any) -> bool:
    """The quick answer for a number or a flat tuple, and else `False`."""
    for item in part if type(part) is tuple else (part,):
        if item.requires_grad if type(item) is Tensor else type(item) not in _NUMBERS:
            return False
    return True


def _rebuilt(value: Any, parts: list[Any]) -> Any:
    """The tuple `value` with these `parts`."""
    return value if all(map(is_, parts, value)) else getattr(value, "_make", type(value))(parts)


def _change(path: Path, part: Any, before: Any) -> Change | None:
    now = None if kind_of(part) == "sealed" else journal.contents(part)
    if isinstance(now, Tensor):  # For `tensor.data = ...`.
        is_same = (now.data_ptr(), now.shape) == (before.data_ptr(), before.shape)
        return None if is_same else Change(path, "whole", before)
    if now is None:
        return Change(path, "whole", before)
    keys = [key for key in now | before if now.get(key, ABSENT) is not before.get(key, ABSENT)]
    before = {key: v.real if type(v) is _StandIn else v for key, v in before.items()}
    is_reordered = kind_of(part) == "dict" and list(now)[: len(before)] != list(before)
    if is_reordered or (keys and kind_of(part) in ("list", "set")):
        return Change(path, "whole", before)
    return Change(path, "slots", {key: before.get(key, ABSENT) for key in keys}) if keys else None


def _changed_rows(path: Path, now: Any, before: Any, *, is_exact: bool) -> Change | None:
    """Of a tensor or an array. To compare on a GPU would make the host wait."""
    if not is_exact and not getattr(now, "is_cpu", True):
        return Change(path, "rows", before)
    if not (differs := now != before).any():
        return None
    if not now.ndim:
        return Change(path, "rows", before)
    rows = differs.reshape(len(now), -1).any(1).nonzero()
    rows = rows[:, 0] if isinstance(rows, Tensor) else rows[0]
    new = now[rows]
    old = before[rows]
    is_changed = ((new != old) & ((new == new) | (old == old))).any()  # A NaN equals itself.
    return Change(path, "rows", old, rows) if is_changed else None


class _StandIn:
    """Takes a large dict's place during a recording, and watches the entries that are used.

    A step may read the mail of every node, so tuples and lists of them get a short way.
    """

    def __init__(self, real: dict[Any, Any], path: Path, recording: Recording) -> None:
        self.real = real
        self.path = path
        self.recording = recording
        self.before: dict[Any, Any] = {}
        self.lists: dict[Any, tuple[Any, ...]] = {}
        self._lists_now: list[list[Any]] = []
        self.assigned: set[Any] = set()
        self.uncopied: list[tuple[Tensor, int]] = []
        self.order: list[Any] | None = None
        """The keys that it had, once it was used in a way that may have changed any."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.real)

    def __getitem__(self, key: Any) -> Any:
        if key not in self.before:
            part = self.real.get(key)
            if type(part) is tuple and len(self.before) > _GUARDED and _is_detached(part):
                return part
            self._watch(key)
        return self.real[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self.before.setdefault(key, self.real.get(key, ABSENT))
        self.assigned.add(key)
        self.real[key] = value

    def __iter__(self) -> Iterator[Any]:
        return iter(self.real)

    def __len__(self) -> int:
        return len(self.real)

    def __contains__(self, key: Any) -> bool:
        return key in self.real

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self.real else default

    def setdefault(self, key: Any, default: Any = None) -> Any:
        self[key] = self.get(key, default)
        return self.real[key]

    def __getattr__(self, name: str) -> Any:
        return getattr(self.opened(), name)

    def opened(self) -> dict[Any, Any]:
        """The dict itself, once all of it is watched."""
        if self.order is None:
            self.order = [key for key in self.real if self.before.get(key) is not ABSENT]
            for key in self.real.keys() - self.before.keys():
                self._watch(key)
        return self.real

    def changed(self) -> set[Any]:
        """The keys whose entries may have been replaced, or whose lists differ."""
        if self.order is not None:
            return {*self.order, *self.real}
        lists = zip(self.lists.items(), self._lists_now, strict=True)
        return self.assigned | {
            key
            for (key, items), now in lists
            if (now or items) and not (len(now) == len(items) and all(map(is_, now, items)))
        }

    def change(self) -> Change | None:
        changed = self.changed()
        keys = self.order or [key for key in self.before if key in changed]
        old = {k: list(self.lists[k]) if k in self.lists else self.before[k] for k in keys}
        if self.order is None:
            return Change(self.path, "slots", old) if old else None
        is_same = list(self.real) == keys and all(map(is_, self.real.values(), old.values()))
        return None if is_same else Change(self.path, "whole", old)

    def _watch(self, key: Any) -> None:
        part = self.before[key] = self.real.get(key, ABSENT)
        if type(part) is list and (not part or all(map(self._is_settled, part))):
            self.lists[key] = tuple(part)
            self._lists_now.append(part)
        elif part is ABSENT:
            self.assigned.add(key)  # By a `defaultdict`.
        elif not self._is_settled(part):
            self.real[key] = self.before[key] = self.recording.watch(part, (*self.path, key))

    def _is_settled(self, part: Any) -> bool:
        """Whether it is a number, or a tuple of numbers and of tensors that should not change."""
        if type(part) is not tuple:
            return type(part) in _NUMBERS
        for item in part if len(self.before) <= _GUARDED else ():
            if type(item) is Tensor and item._base is None and not item.is_inference():
                self.uncopied.append((item, item._version))
        return _is_detached(part)


for _name in ("delitem", "eq", "or", "ror", "ior", "reversed", "reduce_ex"):
    setattr(_StandIn, f"__{_name}__", property(methodcaller("__getattr__", f"__{_name}__")))


class Table:
    """A large `tensor`, with the `log` of what was overwritten in it, oldest first."""

    def __init__(self, tensor: Tensor, path: Path) -> None:
        self.tensor = tensor
        self.path = path
        self.start = tensor.data_ptr()
        self.end = self.start + _span(tensor)
        self.version = tensor._version
        self.log: list[Change] = []

    def has_missed_a_write(self) -> bool:
        """As one by compiled code."""
        return not self.log and self.tensor._version != self.version

    def before_write(self, target: Tensor, index: Any) -> None:
        """`target` is the tensor or a view of it. `index` picks the rows, if that is known."""
        table = self.tensor
        if self.log and self.log[-1].rows is None:
            return
        rows = None
        if table.is_contiguous():
            width = table[0].nbytes
            first, within = divmod(target.data_ptr() - self.start, width)
            has_its_rows = target.dim() and target.stride(0) * target.element_size() == width
            if index is not None and has_its_rows and within + _span(target[0]) <= width:
                rows = first + _picked(index, target)
            elif within + _span(target) <= width:
                rows = torch.arange(first, first + 1, device=table.device)
        self.log.append(
            Change(self.path, "rows", table.clone() if rows is None else table[rows], rows)
        )


@contextmanager
def intercepted(parts: list[Any], tables: list[Table]) -> Iterator[None]:
    """Tell `tables` before each write through one of `parts`, or a view that the block makes.

    Those get a subclass for that long. A `TorchFunctionMode` would slow down every operation.
    """
    classes: list[tuple[Tensor, type]] = []
    subclasses: dict[type, type] = {}

    def touched(given: Any) -> Iterator[tuple[Tensor, Table]]:
        for part in given if isinstance(given, list | tuple) else [given]:
            if isinstance(part, Tensor) and part.layout == torch.strided and part.numel():
                yield from ((part, t) for t in tables if t.start <= part.data_ptr() < t.end)

    def watch(tensor: Tensor) -> None:
        if (cls := type(tensor)) not in subclasses.values():
            if cls not in subclasses:
                subclasses[cls] = type(cls.__name__, (cls,), {"__torch_function__": call})
            classes.append((tensor, cls))
            tensor.__class__ = subclasses[cls]

    @classmethod  # type: ignore[misc]
    def call(_: type, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        with torch._C.DisableTorchFunctionSubclass():
            if "out" in kwargs or _is_writer(name) or kwargs.get("inplace"):
                written = kwargs.get("out", args[0] if args else [*kwargs.values()])
                for target, table in touched(written):
                    table.before_write(target, _index(name, args, kwargs))
            result = func(*args, **kwargs)
            for view, _table in touched(result):
                watch(view)
        return result

    try:
        for tensor, _ in list(touched(parts)) if tables else ():
            watch(tensor)
        yield
    finally:
        for tensor, cls in classes:
            tensor.__class__ = cls


@cache
def _is_writer(name: str) -> bool:
    name = name.partition(".")[0]
    is_in_place = name.endswith("_") and not name.endswith("__")
    return name in _WRITERS or (is_in_place and name not in ("detach_", "requires_grad_"))


def _index(name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """What picks the rows that an operation writes to, or `None` if it may be any."""
    if name in ("__setitem__", "index_put_") and len(args) > 1:
        index = args[1][0] if isinstance(args[1], tuple) and args[1] else args[1]
        return None if index is ... or isinstance(index, tuple | bool) else index
    given = dict(zip(("dim", "index"), args[1:], strict=False)) | kwargs
    return given.get("index") if name.startswith(_BY_ROW) and given.get("dim") == 0 else None


def _picked(index: Any, target: Tensor) -> Tensor:
    """The numbers [n] of the rows of `target` that `index` picks."""
    if isinstance(index, slice):
        return torch.arange(*index.indices(len(target)), device=target.device)
    index = torch.atleast_1d(torch.as_tensor(index, device=target.device))
    if index.dtype == torch.bool:
        return index.nonzero()[:, 0]
    unexpanded = index[tuple(slice(None) if step else slice(1) for step in index.stride())]
    return unexpanded.flatten().long() % len(target)


def _span(tensor: Tensor) -> int:
    """The bytes from the first number of `tensor` to the end of its last."""
    steps = ((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return (sum(steps) + 1) * tensor.element_size()
