"""Sharing work between the processes of `torchrun`."""

from collections.abc import Mapping

import torch
import torch.distributed as dist
from torch import Tensor

# In place of the number of rows of a sparse gradient.
_ABSENT = -1
_DENSE = -2


def rank_and_size() -> tuple[int, int]:
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return 0, 1


def is_mine(index: int) -> bool:
    """Whether this process does piece `index` of some shared work."""
    rank, size = rank_and_size()
    return index % size == rank


def summed(tensor: Tensor) -> Tensor:
    """`tensor`, dense or sparse, summed over all processes. NCCL needs it on the GPU."""
    if rank_and_size()[1] == 1:
        return tensor
    # NCCL cannot reduce sparse tensors.
    total = tensor.to_dense().contiguous()
    dist.all_reduce(total)
    return total


def of_each(*tensors: Tensor) -> list[Tensor]:
    """Each of `tensors` from every process, stacked [size, ...]. Their shapes must agree.

    They travel as one message, since a message costs more than its bytes.
    """
    size = rank_and_size()[1]
    raw = [tensor.detach().flatten().contiguous().view(torch.uint8) for tensor in tensors]
    aligned = [padded(part, len(part) + -len(part) % 8) for part in raw]
    sent = torch.cat(aligned * size).view(size, -1)
    received = torch.empty_like(sent)
    dist.all_to_all_single(received, sent)  # One round, where `all_gather` takes several.
    parts = received.split([len(part) for part in aligned], dim=1)
    return [
        part.view(tensor.dtype)[:, : tensor.numel()].reshape(size, *tensor.shape)
        for part, tensor in zip(parts, tensors, strict=True)
    ]


def padded(tensor: Tensor, rows: int) -> Tensor:
    """`tensor` with zeros after its last row, up to `rows`."""
    return torch.cat([tensor, tensor.new_zeros(rows - len(tensor), *tensor.shape[1:])])


def averaged(found: Mapping[str, Tensor], weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The mean of the gradients that the processes `found`, for the `weights` that any has one of.

    A sparse one stays sparse, and only its rows travel.
    """
    if not weights:
        return {}
    device = next(iter(weights.values())).device
    size = rank_and_size()[1]
    rows = {name: len(grad._values()) if grad.is_sparse else _DENSE for name, grad in found.items()}
    (told,) = of_each(torch.tensor([rows.get(name, _ABSENT) for name in weights], device=device))
    counts = dict(zip(weights, told.T.tolist(), strict=True))
    dense = [name for name in weights if _DENSE in counts[name]]
    sparse = [name for name in weights if name not in dense and max(counts[name]) >= 0]
    sent = [found[n].to_dense() if n in found else torch.zeros_like(weights[n]) for n in dense]
    for name in sparse:
        none = told[0, :0], weights[name].detach()[:0]
        own = (found[name]._indices()[0], found[name]._values()) if name in found else none
        sent += [padded(part, max(counts[name])) for part in own]
    received = iter(of_each(*sent) if sent else ())
    means = {name: next(received).mean(0) for name in dense}
    for name in sparse:
        index, values = (
            torch.cat([part[: max(n, 0)] for part, n in zip(stack, counts[name], strict=True)])
            for stack in (next(received), next(received))
        )
        means[name] = torch.sparse_coo_tensor(
            index[None], values / size, weights[name].shape, device=device, check_invariants=False
        )
    return means
