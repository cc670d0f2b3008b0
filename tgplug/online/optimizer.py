"""The optimiser of ordinary training and of meta-training's outer loop."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from tgplug.core import TemporalModel
from tgplug.online.weights import Weights, grouped, row_gradient, tables, trainable
from tgplug.storage import prefixed, section


class Adam:
    """Adam for dense weights and its sparse form for id tables, leaving every `.grad` as it was."""

    def __init__(self, model: TemporalModel, lr: float) -> None:
        self.parameters, self._tables = trainable(model), tables(model)
        groups = sorted(grouped(model).items()) if lr else []
        self._decaying = [
            torch.optim.Adam(weights.values(), lr=lr * scale, fused=_can_fuse(weights))
            for (by_row, scale), weights in groups
            if not by_row
        ]
        self._parts: list[torch.optim.Optimizer] = list(self._decaying)
        self._parts += [
            _RowAdam(weights.values(), lr=lr * scale)
            for (by_row, scale), weights in groups
            if by_row
        ]

    def anneal(self, share: float) -> None:
        """Scale the dense rates. Tables keep theirs, since the newest ids are learned last."""
        for part in self._decaying:
            part.param_groups[0]["lr"] = part.defaults["lr"] * share

    def forget(self, name: str) -> None:
        """Drop a parameter's moments."""
        for part in self._parts:
            part.state.pop(self.parameters[name], None)

    def step(self, gradients: Mapping[str, Tensor]) -> None:
        laid_out = {
            name: row_gradient(grad) if name in self._tables else grad.to_dense().contiguous()
            for name, grad in gradients.items()
        }
        step_with(self._parts, self.parameters, laid_out)

    def state(self) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        for number, part in enumerate(self._parts):
            for index, state in part.state_dict()["state"].items():
                values = {key: torch.as_tensor(value) for key, value in state.items()}
                tensors |= prefixed(f"{number}/{index}", values)
        return tensors

    def load(self, tensors: Mapping[str, Tensor]) -> None:
        for number, part in enumerate(self._parts):
            indexes = range(len(part.param_groups[0]["params"]))
            found = {index: section(f"{number}/{index}", tensors) for index in indexes}
            state = {
                index: {**values, "step": int(values["step"])}
                for index, values in found.items()
                if values
            }
            part.load_state_dict(part.state_dict() | {"state": state})


class _RowAdam(torch.optim.SparseAdam):
    """The same step on coalesced gradients, several times faster without sparse arithmetic."""

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        first, second = group["betas"]
        for table in (table for table in group["params"] if table.grad is not None):
            rows, gradient, state = (
                table.grad._indices()[0],
                table.grad._values(),
                self.state[table],
            )
            if not state:
                zeros = torch.zeros_like(table)
                state.update(step=0, exp_avg=zeros, exp_avg_sq=zeros.clone())
            state["step"] = step = state["step"] + 1
            mean = state["exp_avg"].index_select(0, rows).lerp_(gradient, 1 - first)
            square = state["exp_avg_sq"].index_select(0, rows).lerp_(gradient.square(), 1 - second)
            state["exp_avg"].index_put_((rows,), mean)
            state["exp_avg_sq"].index_put_((rows,), square)
            rate = group["lr"] * (1 - second**step) ** 0.5 / (1 - first**step)
            table.index_add_(0, rows, mean.div_(square.sqrt_().add_(group["eps"])).mul_(-rate))


def _can_fuse(weights: Weights) -> bool:
    """The fused step pairs values by their place in memory, which scrambles a transposed weight."""
    return all(weight.is_contiguous() for weight in weights.values())


def step_with(
    optimizers: Iterable[torch.optim.Optimizer], weights: Weights, gradients: Mapping[str, Tensor]
) -> None:
    """One step on `gradients`. The user's own `.grad` of each weight is put back afterwards."""
    users_own = {weight: weight.grad for weight in weights.values()}
    try:
        for name, weight in weights.items():
            weight.grad = gradients.get(name)
        for optimizer in optimizers:
            optimizer.step()
    finally:
        for weight, grad in users_own.items():
            weight.grad = grad
