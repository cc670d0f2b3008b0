"""Runs a user's link predictor on all pairs, and gets logits out of it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from tgplug._common import mode, seeded
from tgplug.errors import ModelError

LinkPredictor = Callable[[Tensor, Tensor], Tensor]
# On a CPU, a large grid of pairs goes through in tiles whose hidden layer stays in the cache.
_LARGE, _TILE = 1 << 23, 1 << 19


class _Habits(NamedTuple):
    ends_in_sigmoid: bool
    broadcasts: bool


class Decoder(nn.Module):
    """Logits [B, K] from `z_src` [B, D] and `z_dst` [B or 1, K, D]; a dot product by default.

    One trial run finds out two things about `link_pred`. If it ends in a sigmoid, which saturates
    into ties, the sigmoid's input is used. If it broadcasts, each end is projected once and not
    once per pair.
    """

    def __init__(self, link_pred: LinkPredictor | None) -> None:
        super().__init__()
        self.link_pred = link_pred
        owner = getattr(link_pred, "__self__", None)
        self.owner = owner if isinstance(owner, nn.Module) else None  # Of a bound method.
        self._habits: _Habits | None = None

    def forward(self, z_src: Tensor, z_dst: Tensor) -> Tensor:
        if self.link_pred is None:
            if len(z_dst) == 1:
                return z_src @ z_dst[0].T
            return (z_dst @ z_src.unsqueeze(2)).squeeze(2)
        if not z_src.is_cpu or z_src.numel() * z_dst.size(1) <= _LARGE:
            return self._logits(z_src, z_dst)
        tiles = z_dst.split(max(_TILE // z_src.numel(), 1), dim=1)
        return torch.cat([self._logits(z_src, tile) for tile in tiles], dim=1)

    def _logits(self, z_src: Tensor, z_dst: Tensor) -> Tensor:
        self._habits = self._habits or self._try_out(z_src)
        if not self._habits.ends_in_sigmoid:
            return self._all_pairs(z_src, z_dst, broadcast=self._habits.broadcasts)
        with _SigmoidWatcher() as watcher:
            out = self._all_pairs(z_src, z_dst, broadcast=self._habits.broadcasts)
        return watcher.inputs[-1].reshape(out.shape)

    def _all_pairs(self, z_src: Tensor, z_dst: Tensor, *, broadcast: bool) -> Tensor:
        assert self.link_pred is not None
        shape = len(z_src), z_dst.size(1)
        ends: Sequence[Tensor] = z_src.unsqueeze(1), z_dst
        if not broadcast:
            ends = [z.expand(*shape, -1).flatten(0, 1) for z in ends]
        out = self.link_pred(*ends)
        if out.numel() != shape[0] * shape[1]:
            raise ModelError(
                f"link_pred must give one score per pair, but gave shape {list(out.shape)} "
                f"for {shape[0] * shape[1]} pairs."
            )
        return out.reshape(shape)

    @torch.no_grad()
    def _try_out(self, like: Tensor) -> _Habits:
        with seeded(like.device, "decoder"), mode(self, training=False):
            z = torch.randn(8, like.size(1), dtype=like.dtype, device=like.device)
            z_src, z_dst = z[:3], z[None, 3:]
            with _SigmoidWatcher() as watcher:
                flat = self._all_pairs(z_src, z_dst, broadcast=False)
            last = watcher.inputs[-1:]
            squashed = any(torch.equal(x.sigmoid().flatten(), flat.flatten()) for x in last)
            try:
                wide = self._all_pairs(z_src, z_dst, broadcast=True)
            except Exception:  # Whatever it raises, it wants one row per pair.
                return _Habits(squashed, broadcasts=False)
            return _Habits(squashed, torch.allclose(wide, flat, rtol=1e-4, atol=1e-6))


class _SigmoidWatcher(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.inputs: list[Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.sigmoid, Tensor.sigmoid, torch.special.expit):
            self.inputs.append(args[0])
        return func(*args, **(kwargs or {}))
