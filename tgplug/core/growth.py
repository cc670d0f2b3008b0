"""Lets a table of weights change its length under a user's own optimiser and checkpoints."""

from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.nn.functional import pad
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook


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
