"""The adapter for memory models in the shape of PyG's TGN example."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch_geometric.data import TemporalData

from tgplug._common import mode
from tgplug.adapters.contract import State, TemporalModel
from tgplug.adapters.decoder import LinkPredictor
from tgplug.adapters.encoder_model import Call, EncoderModel
from tgplug.adapters.features import NodeFeatures
from tgplug.adapters.history_model import float_like
from tgplug.adapters.memory import MemoryUpdater
from tgplug.adapters.memory_state import MemoryState, Patch, Rows
from tgplug.errors import EventError, ModelError
from tgplug.graph.clock import Clock
from tgplug.graph.events import Events
from tgplug.graph.periods import split_chunks
from tgplug.graph.ragged import reduce_by, where_set
from tgplug.graph.subgraph import sample_subgraph
from tgplug.storage import prefixed, section


def from_tgn(
    memory: nn.Module,
    gnn: nn.Module,
    link_pred: LinkPredictor | None = None,
    neighbor_loader: Any = None,
    *,
    x: Tensor | nn.Embedding | None = None,
    history: TemporalData | None = None,
    call: Call | None = None,
    time_origin: int | float = 0,
    time_unit: int | float = 1,
) -> TemporalModel:
    """Bring a TGN in the shape of PyG's example, or TGB's copy of it, under the model contract.

    The weighted modules are borrowed, so training the result trains them. Memory, messages and
    neighbours are kept by the result; those inside `memory` and `neighbor_loader` are left alone.

    Args:
        memory: A `TGNMemory`, with any message module and aggregator.
        gnn: Called as `gnn(z, last_update, edge_index, t, msg)`.
        link_pred: Scores `(z_src, z_dst)`. Without it, the dot product does.
        neighbor_loader: Its `size` is the number of neighbours; 10 without it.
        x: Node features [N, F] or learned ids. They are concatenated to the memory, or added to
            it if `gnn` takes only the memory's width and F equals that.
        history: Events to replay under the present weights, which adopts a trained model.
        call: `call(gnn, z, last_update, edge_index, t, msg)`, for another signature.
        time_origin: The time at which the stream starts, such as `data.t[0]`.
        time_unit: How much time counts as 1, such as 3600 for hours from seconds.
    """
    features = None if x is None else NodeFeatures(x)
    model = TGNModel(memory, gnn, link_pred, features, call, Clock.of(time_origin, time_unit))
    if neighbor_loader is not None:
        if not isinstance(getattr(neighbor_loader, "size", None), int):
            raise ModelError("neighbor_loader must have a `size`, as LastNeighborLoader has.")
        model.num_neighbors = neighbor_loader.size
    if history is not None:
        model.observe(history)
    return model


class TGNModel(EncoderModel):
    """Reads always apply the pending messages, as the stock loop does in train mode."""

    looks_back = False
    saved_settings = ("chunk_size", "num_neighbors")
    num_neighbors = 10
    chunk_size = 200
    """How many events move the memory at a time."""

    def __init__(
        self,
        memory: Any,
        gnn: nn.Module,
        link_pred: LinkPredictor | None,
        features: NodeFeatures | None,
        call: Call | None,
        clock: Clock,
    ) -> None:
        updater = MemoryUpdater(memory)
        like, num_nodes = float_like(updater), int(memory.num_nodes)
        if features is not None:
            if len(features.weight) < num_nodes:
                rows = len(features.weight)
                raise EventError(f"`x` has {rows} rows, but the memory has {num_nodes} nodes.")
            features, num_nodes = features.to(like.device), len(features.weight)
        super().__init__(
            num_nodes,
            gnn,
            link_pred,
            features=features,
            call=call,
            arguments=("z", "last_update", "edge_index", "t", "msg"),
            like=like,
            clock=clock,
        )
        self.updater = updater
        self.state = MemoryState(num_nodes, updater.dim, self._like)
        self._adds_features = features is not None and self._must_add(features.weight.size(1))

    def _must_add(self, width: int) -> bool:
        dim, t = self.updater.dim, self.history.now()
        edge_index = torch.tensor([[1], [0]], device=self.device)
        rest = t.expand(2), edge_index, t, self._like.new_zeros(1, self.updater.msg_dim)
        refusal = self._gnn_refusal(self._like.new_zeros(2, dim + width), *rest)
        if refusal is not None and width != dim:
            raise ModelError(
                f"With `x`, gnn must take {dim + width} input channels ({dim} of memory and "
                f"{width} of features), but it failed on them: {refusal}"
            ) from refusal
        return refusal is not None

    def _moments(self, t: Tensor) -> Tensor:
        now = self.history.now()
        if not len(self.history):
            return now
        at_newest = t <= self.history["t"][-1]
        if len(t) > 1 and not at_newest.any():
            return now
        return torch.where(at_newest, self.history["t"][-1], now)

    def _encode(self, nodes: Tensor, t: Tensor) -> list[Tensor]:
        hidden = t < self.history.now()
        count = int(hidden.sum())
        if count in (0, len(nodes)):
            return self._encode_at(nodes, t, hide=count > 0)
        order = hidden.argsort(stable=True)
        shown, tied = order.split([len(nodes) - count, count])
        parts = zip(
            self._encode_at(nodes[shown], t[shown], hide=False),
            self._encode_at(nodes[tied], t[tied], hide=True),
            strict=True,
        )
        return [torch.cat(part)[order.argsort()] for part in parts]

    def _encode_at(self, nodes: Tensor, t: Tensor, *, hide: bool) -> list[Tensor]:
        graph = sample_subgraph(self.history, nodes, t, hops=1, size=self.num_neighbors)
        n_id, row = graph.n_id.unique(return_inverse=True)
        z, last_update, _ = self.updater(n_id, self.state, self.history, self.clock, hide=hide)
        if self.features is not None:
            x = self.features(n_id).to(z.dtype)
            z = z + x if self._adds_features else torch.cat([z, x], dim=1)
        z = z.index_select(0, row)
        out = self._run_gnn(
            z,
            self.clock.elapsed(last_update[row]),
            graph.edge_index,
            self.clock.elapsed(self.history["t"][graph.e_id]),
            self._edge_features(graph.e_id, self.updater.msg_dim),
        )
        return [z[: len(nodes)], out[: len(nodes)]]

    def _try_out(self, msg_width: int) -> None:
        if msg_width not in (0, self.updater.msg_dim):
            expected = f"the memory takes {self.updater.msg_dim}"
            raise EventError(f"`msg` has {msg_width} features from row 0 on; {expected}.")
        super()._try_out(msg_width)

    def _absorb(self, events: Events) -> None:
        first, previous = self.history.total, self.last_time
        self.history.append(events)
        self.state.follow_time_type(events.t)
        *earlier, last = split_chunks(events, self.chunk_size)
        with torch.no_grad(), mode(self.updater, training=False):
            for chunk in earlier:
                self.state.write(self._commit(chunk, first))
                first += len(chunk)
            after = self._commit(last, first)
            tie_goes_on = not earlier and previous == self.last_time
            self.state.before_newest = self._without_newest(last, first, after, tie_goes_on)
            self.state.write(after)

    def _commit(self, chunk: Events, first: int) -> Patch:
        """The chunk's nodes with their old messages applied, and the chunk's waiting instead."""
        nodes = chunk.nodes.unique()
        rows = self.updater(nodes, self.state, self.history, self.clock, hide=False)
        pending = _with_messages(rows.pending, nodes, chunk, first)
        return Patch(nodes, Rows(rows.memory.to(self.dtype), rows.last_update, pending))

    def _without_newest(self, chunk: Events, first: int, after: Patch, tie_goes_on: bool) -> Patch:
        """What `_commit` would have left, had the chunk ended before its last timestamp."""
        if tie_goes_on:
            nodes = torch.cat([self.state.before_newest.nodes, after.nodes]).unique()
            return Patch(nodes, self.state.read(nodes, hide_newest=True))
        early, before = chunk[chunk.t < chunk.t[-1]], self.state.read(after.nodes)
        pending = _with_messages(before.pending, after.nodes, early, first)
        touched = torch.isin(after.nodes, early.nodes)
        return Patch(after.nodes, after.rows._replace(pending=pending).where(touched, before))

    def resize(self, num_nodes: int, x: Tensor | None = None) -> None:
        super().resize(num_nodes, x)
        self.state.resize(num_nodes)

    def settings(self) -> dict[str, Any]:
        # An aggregator has no weights by which a checkpoint of another model would be noticed.
        return super().settings() | {"aggregator": type(self.updater.aggr_module).__name__}

    def snapshot(self) -> State:
        active = where_set(self.state.rows.pending.flatten(1).any(1))
        return super().snapshot() | self._rows_of(active)

    def restore(self, state: State) -> None:
        super().restore(state)
        self.state = MemoryState(self.num_nodes, self.updater.dim, self._like)
        self._put_rows(state)

    def reset(self) -> None:
        super().reset()
        self.state = MemoryState(self.num_nodes, self.updater.dim, self._like)

    def bookmark(self, nodes: Tensor, depth: int = 0) -> State:
        return super().bookmark(nodes, depth) | self._rows_of(nodes.unique())

    def rewind(self, mark: State) -> None:
        super().rewind(mark)
        self._put_rows(mark)

    def _rows_of(self, nodes: Tensor) -> State:
        hidden = prefixed("before_newest", self.state.before_newest.to_state())
        return hidden | prefixed("rows", self.state.patch(nodes).to_state())

    def _put_rows(self, state: State) -> None:
        patch = Patch.from_state(section("rows", state), self._like)
        self.grow(int(patch.nodes[-1]) + 1 if len(patch.nodes) else 0)
        self.state.before_newest = Patch.from_state(section("before_newest", state), self._like)
        self.state.follow_time_type(self.history["t"])
        self.state.write(patch)

    @torch.no_grad()
    def forget(self, count: int) -> None:
        # Messages that are about to lose their events go into the memory first.
        nodes = self.history.events[:count].nodes.unique()
        newest = self.state.read(nodes).pending[:, :, 1].amax(1)
        nodes = nodes[newest <= self.history.forgotten + count]
        with mode(self.updater, training=False):
            rows = self.updater(nodes, self.state, self.history, self.clock, hide=False)
        self.state.write(Patch(nodes, rows))
        super().forget(count)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "TGNModel":
        super()._apply(fn, recurse)
        self.state.convert(self._like)
        return self


def _with_messages(pending: Tensor, nodes: Tensor, chunk: Events, first: int) -> Tensor:
    """`pending` [n, 2, 2] of the sorted `nodes`, replaced in each role that `chunk` gives them."""
    ends = torch.searchsorted(nodes, torch.stack([chunk.src, chunk.dst], dim=1))
    slot = (2 * ends + torch.arange(2, device=nodes.device)).flatten()
    number = torch.arange(first, first + len(chunk), device=nodes.device).repeat_interleave(2)
    start = reduce_by(slot, number, 2 * len(nodes), "amin")
    stop = reduce_by(slot, number + 1, 2 * len(nodes), "amax")
    fresh = torch.stack([start, stop], dim=1).view(-1, 2, 2)
    return torch.where(fresh[:, :, 1:] > 0, fresh, pending)
