"""What a user's state is made of, and how each kind of part is read and written."""

import logging
import random
from collections import deque
from enum import Enum
from functools import cache
from pathlib import PurePath
from types import FunctionType, ModuleType, NoneType, SimpleNamespace
from typing import Any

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
