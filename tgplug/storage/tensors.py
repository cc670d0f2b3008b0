"""Tensor files, and patches: the difference between two sets of tensors, itself as named tensors.

A large file is memory-mapped, so that processes share it and loading copies nothing. The mapping is
private: a page is copied when it is first written to, and the file never changes.

A patch says nothing of a tensor that stayed the same. Of any other, it holds `gone/NAME`, or
`whole/NAME`, or its new `length/NAME`, the `values/NAME` of its changed `rows/NAME`, and the
`tail/NAME` that it gained. So an event log costs its new events, and an id table its trained rows.
"""

import ctypes
import json
import mmap
import os
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from tgplug.storage.damage import CheckedFile
from tgplug.storage.files import number_from_environment
from tgplug.storage.manifest import reading

Tensors = Mapping[str, Tensor]
_INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
_TYPES = {
    **{f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{"BOOL": torch.bool, "BF16": torch.bfloat16, "C64": torch.complex64},
    **{"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2},
}
"""By their names in a safetensors file."""
_TYPE_NAMES = {dtype: name for name, dtype in _TYPES.items()}
_LEAST_MEGABYTES = "TGPLUG_MAP_MB"
_MAP_FIXED = 0x10  # On Linux, macOS and the BSDs.


def difference(old: Tensors, new: Tensors) -> dict[str, Tensor]:
    """The patch that turns the CPU tensors `old` into `new`, bit for bit."""
    patch = {f"gone/{name}": torch.empty(0, device="cpu") for name in old.keys() - new.keys()}
    for name, tensor in new.items():
        parts = _change(old.get(name), tensor.detach().cpu())
        patch |= {f"{part}/{name}": value for part, value in parts.items()}
    return patch


@torch.inference_mode(False)
def patched(stack: Iterable[Tensors]) -> dict[str, Tensor]:
    """The first after each of the others in turn. They are written to, and grow into their `room`.

    A lazy `stack` is read outside inference mode too, so that its tensors can go on changing.
    """
    patches = iter(stack)
    tensors = dict(next(patches))
    for patch in patches:
        for key, value in patch.items():
            part, _, name = key.partition("/")
            if part == "gone":
                del tensors[name]
            elif part == "whole":
                tensors[name] = value
            elif part == "length":
                tensor = tensors[name] = _resized(tensors[name], int(value))
                tail = patch[f"tail/{name}"]
                tensor[patch[f"rows/{name}"]] = patch[f"values/{name}"]
                tensor[len(tensor) - len(tail) :] = tail
    return tensors


def to_pieces(tensors: Tensors) -> list[bytes | memoryview]:
    """A safetensors file, without the copies of every tensor that its own library makes."""
    header = {}
    pieces: list[bytes | memoryview] = []
    end = 0
    for name in sorted(tensors, key=lambda name: (-tensors[name].element_size(), name)):
        tensor = tensors[name].detach().cpu()
        header[name] = {"dtype": _TYPE_NAMES[tensor.dtype], "shape": list(tensor.shape)}
        header[name]["data_offsets"] = [end, end := end + tensor.nbytes]
        pieces.append(_bits(tensor).view(np.uint8).data)
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)  # Every tensor then starts at a multiple of its type's size.
    return [len(text).to_bytes(8, "little"), text, *pieces]


def from_bytes(data: bytes) -> dict[str, Tensor]:
    with torch.device("cpu"):
        return dict(sorted(safetensors.torch.load(data).items()))


def is_worth_mapping(file: Path) -> bool:
    """A copy of a small file costs little, and outlasts any damage. Windows locks a mapped one."""
    least = 1e6 * number_from_environment(_LEAST_MEGABYTES, 64, "megabytes")
    with reading(file):
        return os.name == "posix" and file.stat().st_size >= least


def mapped(file: CheckedFile) -> dict[str, Tensor]:
    """Each large one has the attribute `room`: itself, followed by as many unwritten rows."""
    length = int.from_bytes(os.pread(file.descriptor, 8, 0), "little")
    found = {}
    for name, entry in json.loads(os.pread(file.descriptor, length, 8)).items():
        first, end = (8 + length + offset for offset in entry["data_offsets"])
        dtype = _TYPES[entry["dtype"]]
        shape = entry["shape"]
        if first == end:
            found[name] = torch.empty(shape, dtype=dtype, device="cpu")
        elif end - first < mmap.PAGESIZE:
            data = bytearray(os.pread(file.descriptor, end - first, first))
            found[name] = torch.frombuffer(data, dtype=dtype).view(shape)
        else:
            room = torch.frombuffer(_with_room(file, first, end), dtype=dtype).view(-1, *shape[1:])
            found[name] = room[: shape[0]]
            vars(found[name])["room"] = room
    return found


def _with_room(file: CheckedFile, first: int, end: int) -> memoryview:
    """These bytes, and as many more. Only C's `mmap` can put memory behind a file."""
    start = first - first % mmap.PAGESIZE
    memory = mmap.mmap(-1, end - start + end - first, flags=mmap.MAP_PRIVATE)
    address = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(memory)))
    how = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | _MAP_FIXED, file.descriptor
    size = ctypes.c_size_t(end - start)
    if ctypes.pythonapi.mmap(address, size, *how, ctypes.c_int64(start)) == -1:
        raise MemoryError(f"{file.path} cannot be mapped. Set {_LEAST_MEGABYTES}=inf.")
    return memoryview(memory)[first - start :]


def _resized(tensor: Tensor, length: int) -> Tensor:
    room: Tensor = getattr(tensor, "room", tensor)
    if length > len(room):
        room = tensor.new_empty(length + length // 2, *tensor.shape[1:])
        room[: len(tensor)] = tensor
    resized = room[:length]
    vars(resized)["room"] = room
    return resized


def _change(old: Tensor | None, new: Tensor) -> dict[str, Tensor]:
    if old is None or old.dtype != new.dtype or old.shape[1:] != new.shape[1:]:
        return {"whole": new}
    if not (old.dim() and new.dim() and old.numel() and new.numel()):
        same = old.shape == new.shape and np.array_equal(_bits(old), _bits(new))
        return {} if same else {"whole": new}
    shared = min(len(old), len(new))
    places = torch.from_numpy(np.flatnonzero(_bits(old[:shared]) != _bits(new[:shared])))
    rows = places.floor_divide_(new[0].numel()).unique_consecutive()
    if not len(rows) and len(old) == len(new):
        return {}
    if len(rows) * (new[0].nbytes + rows.element_size()) >= new[:shared].nbytes:
        return {"whole": new}
    length = rows.new_tensor(len(new))
    return {"length": length, "rows": rows, "values": new[rows], "tail": new[shared:]}


def _bits(tensor: Tensor) -> np.ndarray:
    """As flat integers, among which a NaN equals itself and the two zeros differ."""
    flat = tensor.contiguous().as_strided([tensor.numel()], [1])
    return flat.view(_INTEGER_OF_SIZE.get(flat.element_size(), torch.int64)).numpy()
