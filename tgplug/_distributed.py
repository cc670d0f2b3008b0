"""Sharing work between the processes of `torchrun`."""

import torch.distributed as dist
from torch import Tensor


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
