"""Shares training out among the processes of `torchrun`.

Each process takes steps of its own on a part of every period. Now and then they add up how far
their weights have moved, and all go on from the result.
"""

import hashlib
from collections.abc import Callable, Mapping
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.linalg import vector_norm
from torch.utils._pytree import tree_map_only

from tgplug._distributed import rank_and_size, summed
from tgplug.core import HistoryModel
from tgplug.graph.ragged import where_set
from tgplug.online.train.loop import MaskedEvents

Value = TypeVar("Value")

_LOCAL_STEPS = 64
# Processes that all make the same move get this many times that move. From 2 on, it could diverge.
_GAIN = 1.5


class Processes:
    """Those that train `model` together: all, if they agree on its weights and on `job()`.

    Otherwise this one is alone. Together, they must make the same calls in the same order.
    """

    def __init__(self, model: HistoryModel, job: Callable[[], object]) -> None:
        self.model = model
        self.rank, self.size = rank_and_size()
        if self.size > 1 and not self._agree(job()):
            self.rank = 0
            self.size = 1

    def _agree(self, job: object) -> bool:
        sums = [float(weight.detach().double().sum()) for weight in self.model.parameters()]
        digest = list(hashlib.sha256(repr((job, sums)).encode()).digest())
        return self.totals(*digest) == [byte * self.size for byte in digest]

    def summed(self, tensor: Tensor) -> Tensor:
        return summed(tensor) if self.size > 1 else tensor

    def totals(self, *numbers: float) -> list[float]:
        return self.summed(torch.tensor(numbers, device=self.model.device).float()).tolist()

    def of_first(self, value: Value) -> Value:
        """The `value` that the first process has."""
        box = [value]
        if self.size > 1:
            box = tree_map_only(Tensor, Tensor.cpu, box)
            dist.broadcast_object_list(box, device=self.model.device)
        return box[0]

    def align_buffers(self) -> None:
        """Take the first process's running statistics, and whatever else moves without a step."""
        if self.size > 1:
            state = self.model.state_dict(keep_vars=True)
            buffers = {name: value for name, value in state.items() if not value.requires_grad}
            self.model.load_state_dict(state | self.of_first(buffers))

    def own_part(self, period: MaskedEvents, advance: str) -> MaskedEvents:
        """Some of the sources or else a stretch of time, so that fewer batches hold any target."""
        src = period.events.src
        if advance == "period":
            return period.only(src.unique(return_inverse=True)[1] % self.size == self.rank)
        place = torch.arange(len(src), device=src.device)
        return period.only(place * self.size // len(src) == self.rank)


class Exchange:
    """Keeps the `weights` of several `processes` together while each takes its own steps."""

    def __init__(self, processes: Processes, weights: Mapping[str, Tensor]) -> None:
        self._processes = processes
        self._weights = [w.detach() for w in weights.values() if processes.size > 1 and w.numel()]
        self._agreed = [_as_rows(weight).clone() for weight in self._weights]
        self._steps = 0

    def after_step(self) -> None:
        self._steps += 1
        if self._weights and self._steps % _LOCAL_STEPS == 0:
            self._merge(is_busy=True)

    def after_period(self) -> None:
        """Merge until every process has ended the period, since some take more steps."""
        self._steps = 0
        while self._weights and self._merge(is_busy=False):
            pass

    def _merge(self, *, is_busy: bool) -> bool:
        """Give all the same weights, and say whether any is busy. Only rows that moved travel.

        Moves in unrelated directions add up, as they would in one process. Where the processes
        have learned the same thing, the sum would overshoot, and shrinks towards their mean.
        """
        pairs = list(zip(self._weights, self._agreed, strict=True))
        moves = [(_as_rows(weight) - agreed).float() for weight, agreed in pairs]
        own = [vector_norm(move, dim=1).square() for move in moves]
        *squares, busy = _summed_at_once([*own, own[0].new_tensor([is_busy])])
        moved = [where_set(square != 0) for square in squares]
        sums = _summed_at_once([move[rows] for move, rows in zip(moves, moved, strict=True)])
        for (weight, agreed), square, rows, total in zip(pairs, squares, moved, sums, strict=True):
            share = (_GAIN * square[rows] / total.square().sum(1)).clamp(max=1)
            agreed[rows] += (total * share.unsqueeze(1)).to(agreed.dtype)
            weight.copy_(agreed.view(weight.shape))
        return bool(busy)


def _as_rows(weight: Tensor) -> Tensor:
    return weight.reshape(len(weight) if weight.dim() else 1, -1)


def _summed_at_once(tensors: list[Tensor]) -> list[Tensor]:
    """In one message, since a message costs more than its bytes."""
    total = summed(torch.cat([tensor.flatten() for tensor in tensors]))
    parts = total.split([tensor.numel() for tensor in tensors])
    return [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]
