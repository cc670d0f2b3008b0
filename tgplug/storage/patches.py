"""The difference between two sets of named tensors, row by row, itself as named tensors.

A patch says nothing of a tensor that stayed the same. Of any other, it holds `gone/NAME`, or
`whole/NAME`, or its new `length/NAME`, the `values/NAME` of its changed `rows/NAME`, and the
`tail/NAME` that it gained. So an event log costs its new events, and an id table its trained rows.
"""

from collections.abc import Mapping, Sequence

import safetensors.torch
import torch
from torch import Tensor

Tensors = Mapping[str, Tensor]
_INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


def difference(old: Tensors, new: Tensors) -> dict[str, Tensor]:
    """The patch that turns the CPU tensors `old` into `new`, bit for bit."""
    patch = {f"gone/{name}": torch.empty(0, device="cpu") for name in old.keys() - new.keys()}
    for name, tensor in new.items():
        parts = _change(old.get(name), tensor.detach().cpu())
        patch |= {f"{part}/{name}": value for part, value in parts.items()}
    return patch


def patched(base: Tensors, patches: Sequence[Tensors]) -> dict[str, Tensor]:
    """`base` after each of `patches` in turn. Their tensors may be written to."""
    buffers = dict(base)
    lengths: dict[str, int] = {}
    for patch in patches:
        for key, value in patch.items():
            part, _, name = key.partition("/")
            if part in ("gone", "whole"):
                lengths.pop(name, None)
                buffers[name] = value
            if part == "gone":
                del buffers[name]
            if part == "length":
                length = int(value)
                buffer = buffers[name]
                tail = patch[f"tail/{name}"]
                if length > len(buffer):  # Once for all patches, since a log can be large.
                    room = max(int(later.get(key, 0)) for later in patches)
                    buffers[name] = buffer.new_empty(room, *buffer.shape[1:])
                    buffers[name][: len(buffer)] = buffer
                buffers[name][patch[f"rows/{name}"]] = patch[f"values/{name}"]
                buffers[name][length - len(tail) : length] = tail
                lengths[name] = length
    return buffers | {name: buffers[name][:length] for name, length in lengths.items()}


def to_bytes(tensors: Tensors) -> bytes:
    # Copies, because safetensors refuses tensors that share memory, as tied weights do.
    copies = {
        name: tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        for name, tensor in tensors.items()
    }
    return safetensors.torch.save(copies)


def from_bytes(data: bytes) -> dict[str, Tensor]:
    with torch.inference_mode(False), torch.device("cpu"):
        return dict(sorted(safetensors.torch.load(data).items()))


def _change(old: Tensor | None, new: Tensor) -> dict[str, Tensor]:
    if old is None or old.dtype != new.dtype or old.shape[1:] != new.shape[1:]:
        return {"whole": new}
    if not (old.dim() and new.dim() and old.numel() and new.numel()):
        same = old.shape == new.shape and torch.equal(_bits(old), _bits(new))
        return {} if same else {"whole": new}
    shared = min(len(old), len(new))
    rows = (_bits(old[:shared]) != _bits(new[:shared])).view(shared, -1).any(1).nonzero().flatten()
    if not len(rows) and len(old) == len(new):
        return {}
    if len(rows) * (new[0].nbytes + rows.element_size()) >= new[:shared].nbytes:
        return {"whole": new}
    length = rows.new_tensor(len(new))
    return {"length": length, "rows": rows, "values": new[rows], "tail": new[shared:]}


def _bits(tensor: Tensor) -> Tensor:
    """As flat integers, among which a NaN equals itself and the two zeros differ."""
    flat = tensor.flatten().contiguous()
    return flat.view(_INTEGER_OF_SIZE.get(flat.element_size(), torch.int64))
