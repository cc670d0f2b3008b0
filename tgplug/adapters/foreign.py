"""Gives a user's own `TemporalModel` subclass the log and the input checks of tgplug's models."""

from typing import Any

import torch
from torch import Tensor

from tgplug._common import mode, seeded
from tgplug.adapters.contract import State, TemporalModel
from tgplug.adapters.history_model import HistoryModel, float_like
from tgplug.adapters.queries import query_nodes, query_times
from tgplug.errors import ModelError
from tgplug.graph.clock import just_after
from tgplug.graph.events import Events, as_times, refuse_rows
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

    def newest(self) -> Tensor | None:
        # The model may have a past that our log has not seen.
        last = self.model.last_time
        return None if last is None else as_times(last).to(self.device)

    def read_times(self, t: Any, rows: int) -> Tensor:
        newest = self.newest()
        if t is None and newest is not None:
            return just_after(newest.view(1))
        return query_times(t, rows, self.history)  # Whether it can look back is for it to say.

    def score_rows(self, src: Tensor, dst: Tensor, t: Tensor) -> Tensor:
        """A pair with a node that the model has no room for scores 0."""
        known_src, known_dst = src < self.num_nodes, dst < self.num_nodes
        dst = (dst * known_dst).expand(len(src), -1).contiguous()
        scores = self.model.score(src * known_src, dst, t.expand(len(src)).contiguous())
        return scores.where(known_src.unsqueeze(1) & known_dst, 0)

    def embed(self, nodes: Any, t: Any = None) -> Tensor:
        return self.model.embed(*self._nodes_at(nodes, t))

    def layers(self, nodes: Any, t: Any = None) -> list[Tensor]:
        return self.model.layers(*self._nodes_at(nodes, t))

    def decode(self, z_src: Tensor, z_dst: Tensor) -> Tensor:
        return self.model.decode(z_src, z_dst)

    def _absorb(self, events: Events) -> None:
        super()._absorb(events)
        stream = seeded(self.device, "observe", self.history.total)
        with stream, torch.no_grad(), mode(self.model, training=False):
            self.model.observe(events.to_pyg())

    def resize(self, num_nodes: int, x: Tensor | None = None) -> None:
        if num_nodes > self.num_nodes:
            with seeded(self.device, "grow", num_nodes):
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
        rule = f"{type(self.model).__name__} has {self.num_nodes} nodes. Call its `grow` first"
        refuse_rows(nodes >= self.num_nodes, nodes, "nodes", rule)
        return nodes, self.read_times(t, len(nodes)).expand(len(nodes)).contiguous()
