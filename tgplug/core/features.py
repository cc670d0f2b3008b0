"""A model's inputs: node features or learned ids that can grow, and the scale of event features.

A table of weights changes its length in place, under a user's own optimiser and checkpoints.
"""

from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.nn.functional import embedding, pad
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from tgplug.errors import EventError
from tgplug.graph.events import as_features
from tgplug.graph.ragged import Column

_SMALLEST = 0.01
_LARGEST = 10.0
_TAMING = 4.0  # A value a thousand spreads from the centre then becomes about 2.
_SAMPLED_EVENTS = 50_000


class NodeFeatures(nn.Module):
    """Rows [N, F] by node id. A node that was given no row, or is beyond the table, has zeros."""

    def __init__(self, x: Tensor | nn.Embedding) -> None:
        super().__init__()
        self.table = x if isinstance(x, nn.Embedding) else None
        if self.table is None:
            rows = as_features(x, "x")
            self.fixed = x if isinstance(x, nn.Parameter) else nn.Parameter(rows, False)
        else:
            self.table._register_load_state_dict_pre_hook(take_saved_length, with_module=True)
        if self.weight.requires_grad:
            self.weight.grad = None  # Left by earlier training, it would be copied at each growth.
            keep_optimizers_in_step()
        self._spare: Column | None = None

    @property
    def weight(self) -> Tensor:
        return self.fixed if self.table is None else self.table.weight

    def forward(self, n_id: Tensor) -> Tensor:
        known = n_id < len(self.weight)
        n_id = n_id * known
        rows = embedding(n_id, self.fixed) if self.table is None else self.table(n_id)
        return rows if known.is_cpu and known.all() else rows * known.unsqueeze(-1)

    def take(self, rows: Tensor) -> None:
        """Go on in the memory of `rows` [N, F] from a checkpoint, and not in a copy of them."""
        self._spare = Column.taken(rows)
        replace_rows(self.weight, self._spare.data)
        if self.table is not None:
            self.table.num_embeddings = len(rows)

    def resize(self, num_nodes: int, x: Tensor | None = None) -> None:
        """Change the number of rows inside the same parameter, which the user may hold too."""
        weight = self.weight
        if x is not None and x.size(1) != weight.size(1):
            raise EventError(f"`x` has {x.size(1)} features; the model has {weight.size(1)}.")
        if num_nodes == len(weight):
            return
        if self._spare is None or self._spare.data.data_ptr() != weight.data_ptr():
            self._spare = Column(weight.data)
        self._spare.resize(num_nodes)
        if x is not None:
            self._spare.data[num_nodes - len(x) :] = x.to(weight)
        replace_rows(weight, self._spare.data)
        if self.table is not None:
            self.table.num_embeddings = num_nodes


class FeatureScale:
    """Brings event features of any size and skew into a range that a network can read.

    A column that is in that range already stays as it is. Any other is centred on its median,
    divided by its typical distance from there, and compressed like a logarithm in its tails. Later
    values are bounded a little beyond the fitted ones.

    Args:
        rows: For F columns, their centres, spreads (0 to stay as it is), lowest and highest values.
    """

    def __init__(self, rows: list[list[float]]) -> None:
        self.rows = rows
        self._table = torch.tensor(rows, dtype=torch.float64, device="cpu")

    @staticmethod
    def of(features: Tensor) -> "FeatureScale | None":
        """For the `features` [E, F] of the events that a model is fitted on."""
        if not features.numel():
            return None
        ends = torch.stack(features.aminmax(dim=0)).cpu().double()
        largest = ends.abs().amax(0)
        sample = features[:: len(features) // _SAMPLED_EVENTS + 1].cpu().double()
        centre = sample.median(0).values
        distance = (sample - centre).abs()
        # Without the zeros, or a column that is mostly one value would have no spread.
        spread = distance.where(distance > 0, torch.nan).nanmedian(0).values.nan_to_num(1.0)
        is_ordinary = (largest <= _LARGEST) & ((largest >= _SMALLEST) | (largest == 0))
        spread[is_ordinary] = 0
        lowest, highest = _compressed(ends, centre, spread).clamp(-_LARGEST, _LARGEST)
        return FeatureScale(torch.stack([centre, spread, lowest - 1, highest + 1]).tolist())

    def __call__(self, features: Tensor) -> Tensor:
        self._table = self._table.to(features.device)
        centre, spread, lowest, highest = self._table
        return _compressed(features, centre, spread).clamp(lowest, highest)


def _compressed(features: Tensor, centre: Tensor, spread: Tensor) -> Tensor:
    return (((features - centre) / spread).asinh() / _TAMING).where(spread > 0, features)


def replace_rows(weight: Tensor, rows: Tensor) -> None:
    """Put `rows` [N, D] into the same parameter, which the user may hold too."""
    gradient = weight.grad if len(rows) >= len(weight) else None
    if weight.requires_grad:
        with torch.enable_grad():
            accumulator = get_gradient_edge(weight).node
        accumulator.register_prehook(partial(_add_late_gradient, weight))
    # Autograd caches the shape while any old loss is alive; a change of type drops the cache.
    other = torch.float32 if weight.dtype == torch.float64 else torch.float64
    weight.grad = None
    try:
        weight.data = weight.new_empty(0, dtype=other)
    finally:
        weight.data = rows
    weight.grad = _lengthened(gradient, weight)
    vars(weight)["is_resized"] = True


def _add_late_gradient(weight: Tensor, gradients: tuple[Tensor | None]) -> tuple[None]:
    """Takes autograd's place for a loss that was computed before the table grew."""
    if (late := _lengthened(gradients[0], weight)) is not None:
        weight.grad = late if weight.grad is None else weight.grad + late
    return (None,)


def take_saved_length(
    table: nn.Embedding, state: Mapping[str, Tensor], prefix: str, *_: Any
) -> None:
    """A hook before loading, for a parent that reaches `table` before the model that grew it."""
    rows = state.get(f"{prefix}weight")
    if prefix and rows is not None and len(rows) != len(table.weight):
        replace_rows(table.weight, table.weight.new_zeros(len(rows), table.embedding_dim))
        table.num_embeddings = len(rows)


@cache
def keep_optimizers_in_step() -> None:
    """From now on, what any optimiser holds for each row of a resized table follows the table."""
    register_optimizer_step_pre_hook(_before_step)


def _before_step(optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any]:
    if closure := kwargs.get("closure"):  # Lightning's whole step runs in it, and may add nodes.
        return args, kwargs | {"closure": partial(_catch_up, optimizer, closure)}
    _catch_up(optimizer)
    return args, kwargs


def _catch_up(optimizer: Optimizer, closure: Callable[[], Any] = lambda: None) -> Any:
    loss = closure()
    weights = (weight for group in optimizer.param_groups for weight in group["params"])
    for weight in (weight for weight in weights if hasattr(weight, "is_resized")):
        state = optimizer.state.get(weight, {})
        state.update({name: _lengthened(value, weight) for name, value in state.items()})
    return loss


def _lengthened(value: Any, weight: Tensor) -> Any:
    """If `value` has a row for each earlier row of `weight`, it gets zeros for the later ones."""
    is_by_row = isinstance(value, Tensor) and value.shape[1:] == weight.shape[1:]
    if not is_by_row or len(value) >= len(weight):
        return value
    if value.is_sparse:
        return value.clone().sparse_resize_(weight.shape, 1, 1)
    return pad(value, (0, 0, 0, len(weight) - len(value)))
