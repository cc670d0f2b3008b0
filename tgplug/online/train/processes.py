"""Shares each training batch out among the processes of `torchrun`.

All processes draw the same batch and the same negatives, and compute the same loss. On the way
there, each runs the model's costly methods on only its own rows, and gets the rest from the others.
"""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from tgplug._distributed import averaged, of_each, padded, rank_and_size, summed
from tgplug._random import global_generator
from tgplug.adapters.encoder_model import Decoder, EncoderModel
from tgplug.core import HistoryModel, ModelWrapper
from tgplug.core.history_model import stand_ins
from tgplug.online.weights.descent import gradients

_ROUNDING = 1e-4
# A smaller grid of pairs is decoded in less time than a message takes.
_LEAST_GRID = 1 << 12


class OneProcess:
    """One process does all the work."""

    @contextmanager
    def scoring(self) -> Iterator[None]:
        """The block that scores a batch."""
        yield

    def gradients(self, loss: Tensor, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return gradients(loss, weights)

    def any(self, wish: bool) -> bool:
        """Whether any of the processes has the `wish`."""
        return wish


class SharedBatches(OneProcess):
    """Processes that hold equal copies of `model`, and make the same calls in the same order.

    A method that draws random numbers (dropout) or mixes its rows (batch norm) would give another
    result in parts. Every process runs such a method whole.
    """

    def __init__(self, model: HistoryModel) -> None:
        self.device = model.device
        self._stand_ins: dict[object, Callable[..., Any]] = {
            method: partial(self._call, owner, method, least)
            for owner, method, least in _costly_methods(model)
        }
        self._calls: Counter[object] = Counter()
        self._whole: set[object] = set()
        self._inside = self._is_partial = False

    @contextmanager
    def scoring(self) -> Iterator[None]:
        self._is_partial = False
        token = stand_ins.set(self._stand_ins)
        try:
            yield
        finally:
            stand_ins.reset(token)

    def gradients(self, loss: Tensor, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Of the `loss` that was scored last."""
        found = gradients(loss, weights)
        return averaged(found, weights) if self._is_partial else found

    def any(self, wish: bool) -> bool:
        return bool(summed(torch.tensor([int(wish)], device=self.device)))

    def _call(
        self, owner: nn.Module, method: Callable[..., Any], least: int, /, *args: Any, **query: Any
    ) -> Any:
        rank, size = rank_and_size()
        rows = len(args[0])
        whole = partial(method, *args, **query)
        key = (method, owner.training)
        width = max((each.size(1) for each in args if each.dim() > 1), default=1)
        is_small = rows < 2 * size or rows * width < least
        if self._inside or key in self._whole or is_small or _keeps_statistics(owner):
            return whole()

        def mine(values: Tensor) -> Tensor:
            return values[rank::size] if values.shape[:1] == (rows,) else values

        with self._trial() as drew:
            inputs, options = tree_map_only(Tensor, mine, _pooling_gradients((args, query)))
            own, form = tree_flatten(method(*inputs, **options))
            differs = drew()
            self._calls[key] += 1
            # An untrained model without a history hides much, so look again at 2, 4, 8, ... calls.
            if self._calls[key].bit_count() == 1 and not differs:
                with torch.no_grad():
                    differs = not _are_close(own, [mine(part) for part in tree_leaves(whole())])
        flags = torch.tensor([differs, *(part.requires_grad for part in own)], device=self.device)
        flags, *stacks = of_each(flags, *(padded(part, -(-rows // size)) for part in own))
        told = flags.tolist()
        if any(differs for differs, *_ in told):
            self._whole.add(key)
        # A process with no backward pass to make would leave the others waiting in theirs.
        if key in self._whole or told.count(told[0]) < size:
            return whole()
        self._is_partial |= any(part.requires_grad for part in own)
        joined = (stack.transpose(0, 1).flatten(0, 1)[:rows] for stack in stacks)
        return tree_unflatten(list(map(_AmongOthers.apply, own, joined)), form)

    @contextmanager
    def _trial(self) -> Iterator[Callable[[], bool]]:
        """Undoes the block's random draws, and gives a function that says if there were any."""
        generators = [global_generator(place) for place in {torch.device("cpu"), self.device}]
        before = {generator: generator.get_state() for generator in generators}
        self._inside = True
        try:
            yield lambda: any(not state.equal(each.get_state()) for each, state in before.items())
        finally:
            self._inside = False
            for generator, state in before.items():
                generator.set_state(state)


class _AmongOthers(torch.autograd.Function):
    """All rows, in place of this process's own. The gradient is scaled for averaging."""

    @staticmethod
    def forward(context: Any, own: Tensor, joined: Tensor) -> Tensor:
        return joined.clone()

    @staticmethod
    def backward(context: Any, *gradient: Tensor) -> tuple[Tensor, None]:
        rank, size = rank_and_size()
        return gradient[0][rank::size] * size, None


class _PoolGradients(torch.autograd.Function):
    """Changes nothing, but its inputs get the mean of all processes' gradients."""

    @staticmethod
    def forward(context: Any, *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(each.view_as(each) for each in inputs)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, ...]:
        return tuple(stack.mean(0) for stack in of_each(*gradients))


def _pooling_gradients(inputs: Any) -> Any:
    """An earlier method's own rows need the gradient of every process's use of them."""
    learning = [each for each in tree_leaves(inputs) if getattr(each, "requires_grad", False)]
    pooled = dict(zip(learning, _PoolGradients.apply(*learning), strict=True)) if learning else {}
    return tree_map_only(Tensor, lambda each: pooled.get(each, each), inputs)


def workers_for(model: HistoryModel, job: Callable[[], object]) -> OneProcess:
    """`SharedBatches`, if several processes run and agree on the weights and on `job()`."""
    if rank_and_size()[1] == 1:
        return OneProcess()
    sums = [float(weight.detach().double().sum()) for weight in model.parameters()]
    digest = hashlib.sha256(repr((job(), sums)).encode()).digest()
    (digests,) = of_each(torch.tensor(list(digest), device=model.device))
    return SharedBatches(model) if bool((digests == digests[0]).all()) else OneProcess()


def _costly_methods(model: HistoryModel) -> Iterator[tuple[nn.Module, Callable[..., Any], int]]:
    """The `shareable` methods that are worth sharing, with their owners and their least grids."""
    while isinstance(model, ModelWrapper):
        model = model.model
    # By node and not by query, since a batch's queries have their candidates in common.
    yield model, model.encode if isinstance(model, EncoderModel) else model.score_rows, 0
    for part in model.modules():
        if isinstance(part, Decoder) and part.link_pred is not None:
            yield part, part.in_tiles, _LEAST_GRID


def _keeps_statistics(module: nn.Module) -> bool:
    return any(m.training and getattr(m, "track_running_stats", False) for m in module.modules())


def _are_close(found: Sequence[Tensor], expected: Sequence[Tensor]) -> bool:
    return all(
        a.shape == b.shape and bool((a - b).norm() <= _ROUNDING * b.norm())
        for a, b in zip(found, expected, strict=True)
    )
