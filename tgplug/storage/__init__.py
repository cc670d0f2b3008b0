"""Checkpoints: folders that hold one or more versions of some metadata and tensors.

Importing this package does not import torch, and neither does listing or dropping versions.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from tgplug.storage.files import MANIFEST as MANIFEST
from tgplug.storage.files import StrPath as StrPath
from tgplug.storage.store import Store as Store

if TYPE_CHECKING:
    from torch import Tensor


def write_checkpoint(
    path: StrPath, kind: str, meta: Mapping[str, Any], tensors: Mapping[str, Tensor]
) -> None:
    """Atomically store JSON-able `meta` and `tensors` in the folder `path`; rank 0 alone writes."""
    from tgplug._common import is_mine

    if is_mine(0):
        Store(path).commit(kind, meta, tensors, action="save")


def read_checkpoint(path: StrPath, kind: str) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The `meta` and the CPU tensors of the newest version, after checking all of it."""
    return Store(path).read(kind)


def prefixed(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """`tensors` under the names `prefix/name`."""
    return {f"{prefix}/{name}": value for name, value in tensors.items()}


def section(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The inverse of `prefixed`."""
    head = f"{prefix}/"
    return {name[len(head) :]: value for name, value in tensors.items() if name.startswith(head)}
