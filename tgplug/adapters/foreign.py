"""Gives a user's own `TemporalModel` subclass the log and the input checks of tgplug's models."""

from typing import Any

import torch
from torch import Tensor

from tgplug.adapters.contract import State, TemporalModel
from tgplug.adapters.history_model import HistoryModel, float_like
from tgplug.adapters.queries import query_nodes
from tgplug.errors import EventError, LateEventError, ModelError
from tgplug.graph.events import Events, refuse_rows
from tgplug.storage import prefixed, section


def with_history(model: TemporalModel) -> HistoryModel:
    if not isinstance(model, TemporalModel):
        raise ModelError(
            f"Expected a TemporalModel, not {type(model).__name__}. "
            "Wrap your modules with tgplug.from_tgn or tgplug.from_gnn first."
        )
    return model if isinstance(model, HistoryModel) else ForeignModel(model)


class ForeignModel(HistoryModel):
    """Assumes no more than the contract: a bookmark is a whole snapshot, and the past is closed."""

    looks_back = False

    def __init__(self, model: TemporalModel) -> None:
        for name in ("num_nodes", "last_time"):
            if not hasattr(model, name):
                raise ModelError(f"{type(model).__name__} needs an attribute `{name}`.")
        super().__init__(model.num_nodes, like=float_like(model))
        self.model = model
        self.max_nodes = model.max_nodes

    @property
    def num_nodes(self) -> int:
        return self.model.num_nodes

    def score_rows(self, src: Tensor, dst: Tensor, t: Tensor) -> Tensor:
        self._require_room(src, "src")
        self._require_room(dst, "dst")
        dst = dst.expand(len(src), -1).contiguous()
        return self.model.score(src, dst, self._times(t, len(src)))

    def embed(self, nodes: Any, t: Any = None) -> Tensor:
        return self.model.embed(*self._nodes_at(nodes, t))

    def layers(self, nodes: Any, t: Any = None) -> list[Tensor]:
        return self.model.layers(*self._nodes_at(nodes, t))

    def decode(self, z_src: Tensor, z_dst: Tensor) -> Tensor:
        return self.model.decode(z_src, z_dst)

    def admit(self, data: Any) -> Events:
        events = super().admit(data)
        if self.model.last_time is not None:
            rule = f"the model has reached {self.model.last_time}, and events may not be older"
            refuse_rows(events.t < self.model.last_time, events.t, "t", rule, LateEventError)
        return events

    def _absorb(self, events: Events) -> None:
        super()._absorb(events)
        self.model.observe(events.to_pyg())

    def resize(self, num_nodes: int, x: Tensor | None = None) -> None:
        if num_nodes > self.num_nodes:
            self.model.grow(num_nodes, x)

    def snapshot(self) -> State:
        return super().snapshot() | prefixed("model", self.model.snapshot())

    def restore(self, state: State) -> None:
        super().restore(state)
        self._restore_model(state)

    def reset(self) -> None:
        super().reset()
        self.model.reset()

    def bookmark(self, nodes: Tensor, depth: int = 0) -> State:
        return super().bookmark(nodes, depth) | prefixed("model", self.model.snapshot())

    def rewind(self, mark: State) -> None:
        super().rewind(mark)
        self._restore_model(mark)

    def _restore_model(self, state: State) -> None:
        self.model.restore({k: v.to(self.device) for k, v in section("model", state).items()})

    def _nodes_at(self, nodes: Any, t: Any) -> tuple[Tensor, Tensor]:
        nodes = query_nodes(nodes, "nodes", self.id_limit, self.device)
        self._require_room(nodes, "nodes")
        return nodes, self._times(self.read_times(t, len(nodes)), len(nodes))

    def _times(self, t: Tensor, rows: int) -> Tensor:
        last = self.model.last_time
        if not len(self.history) and last is not None:  # It came with a past that we never saw.
            t = torch.where(t > last, t, last + 1)
        return t.expand(rows).contiguous()

    def _require_room(self, ids: Tensor, field: str) -> None:
        rule = f"{type(self.model).__name__} has {self.num_nodes} nodes. Call its `grow` first"
        refuse_rows(ids >= self.num_nodes, ids, field, rule, EventError)
