"""Embeds both ends of a batch of queries in one pass."""

from collections.abc import Callable

import torch
from torch import Tensor


def embed_ends(
    embed: Callable[[Tensor, Tensor], Tensor], src: Tensor, t: Tensor, dst: Tensor, dst_t: Tensor
) -> tuple[Tensor, Tensor]:
    """[B, D] for `src` [B] at `t` [B or 1], and [R, K, D] for `dst` [R, K] at `dst_t` [R].

    Either R may be 1. `embed(nodes, times)` gets all rows at once, so it can share repeated ones.
    """
    dst, dst_t = torch.broadcast_tensors(dst, dst_t.unsqueeze(1))
    nodes = torch.cat([src, dst.flatten()])
    times = t.expand(len(nodes)) if len(t) == 1 else torch.cat([t, dst_t.flatten()])
    z_src, z_dst = embed(nodes, times).split([len(src), dst.numel()])
    return z_src, z_dst.view(*dst.shape, -1)
