"""Notes the rows that a step overwrites in a large tensor, just before it does."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor

from tgplug.adapters.step.journal import Change
from tgplug.adapters.step.parts import Path

_AUGMENTED = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
_WRITERS = {"__setitem__", "numpy", "__array__", *(f"__i{name}__" for name in _AUGMENTED)}
_BY_ROW = ("index_add_", "index_copy_", "index_fill_", "index_reduce_", "scatter_")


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
