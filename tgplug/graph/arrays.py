"""Lets the code that reads a history run on NumPy arrays as well as on tensors.

A request touches a few thousand numbers, so its time goes into starting operations, and NumPy
starts one several times faster than torch. Such code keeps to the names that the two libraries
share, and to the functions here and in `ragged`. What it calls a `Tensor` may then be an array.
Large products stay with torch, so that a process has one pool of threads and not two.
"""

from collections.abc import Sequence
from copy import copy
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, from_numpy, nn
from torch.nn.modules.module import _global_forward_pre_hooks

_SMALL_PRODUCT = 1 << 18  # Multiplications below which NumPy's BLAS stays on one thread.
_TOOLS = "torch.ao", "torch.nn.utils"
_SHARED_TYPES = torch.int64, torch.int32, torch.bool, torch.float32, torch.float64


def library(values: Any) -> Any:
    """`numpy` or `torch`, by convention called `xp`."""
    return np if isinstance(values, np.ndarray) else torch


def is_on_host(values: Any) -> bool:
    return isinstance(values, np.ndarray) or values.is_cpu


def is_plain(module: nn.Module) -> bool:
    """Whether no hook, parametrisation or quantisation of `module` needs real tensors."""
    return not _global_forward_pre_hooks and not any(
        part._forward_hooks or part._forward_pre_hooks or part.__module__.startswith(_TOOLS)
        for part in module.modules()
    )


def as_arrays(value: Any, twins: dict[int, Any] | None = None) -> Any:
    """A twin of `value` for reading, whose tensors of usual types are arrays on their memory."""
    twins = {} if twins is None else twins
    twin_of = partial(as_arrays, twins=twins)
    if isinstance(value, Tensor):
        return value.numpy(force=True) if value.dtype in _SHARED_TYPES else value
    if isinstance(value, dict):
        return {key: twin_of(one) for key, one in value.items()}
    if isinstance(value, list | tuple):
        return getattr(value, "_make", list)(map(twin_of, value))
    if isinstance(value, nn.Module):
        twin = copy(value)
        children = twin_of(dict(value.named_children()))
        vars(twin).update(twin_of(dict(value.named_parameters(recurse=False))), _modules=children)
        if isinstance(twin, nn.Linear):
            vars(twin)["forward"] = partial(linear, weight=twin.weight, bias=twin.bias)
        return silu if isinstance(twin, nn.SiLU) else twin
    if hasattr(value, "__dict__") and not callable(value) and id(value) not in twins:
        twins[id(value)] = copy(value)
        vars(twins[id(value)]).update(twin_of(vars(value)))
    return twins.get(id(value), value)


def cast(values: Any, dtype: Any) -> Any:
    return values.astype(dtype, copy=False) if isinstance(values, np.ndarray) else values.to(dtype)


def floats(values: Any) -> Any:
    return values.astype(np.float32) if isinstance(values, np.ndarray) else values.float()


def stack(rows: Sequence[Any]) -> Any:
    return np.array(rows) if isinstance(rows[0], np.ndarray) else torch.stack(tuple(rows))


def add_product(total: Any, left: Any, right: Any) -> Any:
    """Add the product of two matrices to `total`, in place."""
    if not isinstance(total, np.ndarray):
        return total.addmm_(left, right)
    if total.size * len(right) < _SMALL_PRODUCT:
        total += left @ right
    else:
        from_numpy(total).addmm_(*(from_numpy(cast(x, total.dtype)) for x in (left, right)))
    return total


def linear(x: Any, weight: Any, bias: Any = None) -> Any:
    if not isinstance(x, np.ndarray):
        return nn.functional.linear(x, weight, bias)
    total = np.full((len(x), len(weight)), 0 if bias is None else bias, weight.dtype)
    return add_product(total, x, weight.T)


def silu(x: Any) -> Any:
    """It may change `x`."""
    if not isinstance(x, np.ndarray):
        return nn.functional.silu(x)
    nn.functional.silu(from_numpy(x), inplace=True)
    return x
