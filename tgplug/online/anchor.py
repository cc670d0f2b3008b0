"""The global parameters, stored as their difference from the served weights."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from tgplug.adapters import HistoryModel
from tgplug.adapters.contract import State
from tgplug.online.weights import Values
from tgplug.storage import prefixed, section

# How far the global parameters follow each accepted update. ROLAND's moving average is between.
_FOLLOW = {"global": 0.0, "average": 0.5, "meta": 0.5, "previous": 1.0}


@dataclass(frozen=True)
class Anchor:
    """`values` is where the next update starts, for the weights and rows that are elsewhere now."""

    fitted: Tensor
    """[N] bool: the nodes that the global parameters know. The others' embeddings never restart."""
    values: Mapping[str, Values] = field(default_factory=dict)

    @staticmethod
    def at(model: HistoryModel) -> Anchor:
        """Declare the present weights global."""
        if len(model.history):
            return Anchor(model.history.index().counts > 0)
        return Anchor(torch.ones(model.num_nodes, dtype=torch.bool, device=model.device))

    def served(self, model: nn.Module) -> dict[str, Values]:
        """The served weights that `restart` would overwrite."""
        return {n: Values.read(model.get_parameter(n), v.rows) for n, v in self.values.items()}

    def restart(self, model: nn.Module) -> None:
        put(model, self.values)

    def after(self, model: HistoryModel, start: Mapping[str, Values], restart: str) -> Anchor:
        """The anchor once an update that began at `start` is accepted."""
        if restart == "previous":
            return Anchor(self.fitted)
        values = {}
        for name, (rows, began) in start.items():
            parameter = model.get_parameter(name)
            data = began.lerp(Values.read(parameter, rows).data, _FOLLOW[restart])
            if rows is not None and len(parameter) == model.num_nodes:
                fitted = self.fitted.to(rows.device)
                known = rows < len(fitted)
                known[known.clone()] = fitted[rows[known]]
                rows, data = rows[known], data[known]
            values[name] = Values(rows, data)
        return Anchor(self.fitted, values)

    def to_state(self) -> State:
        rows = {name: v.rows for name, v in self.values.items() if v.rows is not None}
        data = {name: v.data for name, v in self.values.items()}
        return {"fitted": self.fitted} | prefixed("rows", rows) | prefixed("values", data)

    @staticmethod
    def from_state(state: Mapping[str, Tensor]) -> Anchor:
        rows, data = section("rows", state), section("values", state)
        return Anchor(state["fitted"], {n: Values(rows.get(n), v) for n, v in data.items()})


def put(model: nn.Module, values: Mapping[str, Values]) -> None:
    for name, value in values.items():
        value.write(model.get_parameter(name))
