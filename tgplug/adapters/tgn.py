"""The adapter for memory models in the shape of PyG's TGN example, with the state that it keeps."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch_geometric.data import TemporalData

from tgplug._common import mode
from tgplug.adapters.encoder_model import LinkPredictor
from tgplug.adapters.gnn import Call, MessagePassingModel
from tgplug.core import State, TemporalModel, TemporalState
from tgplug.core.history_model import float_like
from tgplug.errors import EventError, ModelError, SettingError
from tgplug.graph.dedup import sample_subgraph
from tgplug.graph.events import Clock, Events, split_chunks
from tgplug.graph.history import DESTINATION, SOURCE, History
from tgplug.graph.ragged import Column, find, pair_key, reduce_by, where_each, where_set
from tgplug.storage import prefixed

DROPPED = "dropped_by_loader"
"""A column [E, 2] of the history: the ends of each event whose own loader no longer listed it."""
_APPLIED = -1
_PARTS = ("msg_s_module", "msg_d_module", "aggr_module", "time_enc")
_SIZES = ("num_nodes", "raw_msg_dim", "memory_dim")
_STATE_LOGIC = (
    "forward",
    "update_state",
    "_update_memory",
    "_get_updated_memory",
    "_update_msg_store",
    "_compute_msg",
)


def from_tgn(
    memory: nn.Module,
    gnn: nn.Module,
    link_pred: LinkPredictor | None = None,
    neighbor_loader: Any = None,
    *,
    x: Tensor | nn.Embedding | None = None,
    history: TemporalData | None = None,
    take_over: bool = False,
    call: Call | None = None,
    time_origin: int | float = 0,
    time_unit: int | float = 1,
) -> TemporalModel:
    """Bring a TGN in the shape of PyG's example, or TGB's copy of it, under the model contract.

    The weighted modules are borrowed, so training the result trains them. Memory, messages and
    neighbours are kept by the result; those inside `memory` and `neighbor_loader` are left alone.

    Args:
        memory: A `TGNMemory`, with any message module and aggregator.
        gnn: Called as `gnn(z, last_update, edge_index, t, msg)`, and with any further arguments
            that `from_gnn` knows by name, such as `edge_type`.
        link_pred: Scores `(z_src, z_dst)`. Without it, the dot product does.
        neighbor_loader: Its `size` is the number of neighbours; 10 without it.
        x: Node features [N, F] or learned ids. They are concatenated to the memory, or added to
            it if `gnn` takes only the memory's width and F equals that.
        history: Events to replay under the present weights, which adopts a trained model.
        take_over: Copy the memory and the neighbours that your loop has built from `history`,
            instead of replaying it. The first scores then equal your loop's.
        call: `call(gnn, z, last_update, edge_index, t, msg)`, for another signature.
        time_origin: The time at which the stream starts, such as `data.t[0]`.
        time_unit: How much time counts as 1, such as 3600 for hours from seconds.

    Returns:
        The model, ready for any plug-in.

    Raises:
        ModelError: If `memory` has state logic of its own, if `gnn` cannot be called so, or if it
            is TGM's and came trained, since TGM's example sends messages the other way.

    Example:
        >>> from torch_geometric.nn.models.tgn import IdentityMessage, LastAggregator, TGNMemory
        >>> memory = TGNMemory(4, 1, 8, 8, IdentityMessage(1, 8, 8), LastAggregator())
        >>> events = TemporalData(*torch.tensor([[0, 0], [2, 3], [10, 20]]))
        >>> no_edges = lambda gnn, z, *_: gnn(z)
        >>> model = from_tgn(memory, nn.Linear(8, 8), call=no_edges, history=events)
        >>> model.embed([0, 1]).shape
        torch.Size([2, 8])
    """
    model = TGNModel(memory, gnn, link_pred, x, call=call, clock=Clock(time_origin, time_unit))
    # TGM's modules are PyG's in all but name, so only that tells which loop trained them.
    is_from_tgm = call is None and type(gnn).__module__.startswith("tgm.")
    if is_from_tgm and (history is not None or memory.get_buffer("memory").any()):
        raise ModelError(
            "TGM's example sends messages from a batch's nodes to their neighbours, and from_tgn "
            "sends them the other way. If such a loop trained this model, pass the loop to "
            "tgplug.from_step. If not, pass call=lambda gnn, *inputs: gnn(*inputs)."
        )
    if neighbor_loader is not None:
        if not isinstance(getattr(neighbor_loader, "size", None), int):
            raise ModelError("neighbor_loader must have a `size`, as LastNeighborLoader has.")
        model.num_neighbors = neighbor_loader.size
    if take_over:
        _take_over(model, memory, neighbor_loader, history)
    elif history is not None:
        model.observe(history)
    return model


class TGNModel(MessagePassingModel):
    """Reads always apply the pending messages, as the stock loop does in train mode."""

    looks_back = False
    shares_embeddings = True
    usual = ("z", "last_update", "edge_index", "t", "msg")
    saved_settings = ("chunk_size", "num_neighbors")
    num_neighbors = 10
    chunk_size = 200
    """How many events move the memory at a time."""

    def __init__(
        self, memory: Any, gnn: nn.Module, link_pred: LinkPredictor | None, x: Any, **options: Any
    ) -> None:
        updater = MemoryUpdater(memory)
        super().__init__(gnn, link_pred, x, float_like(updater), **options)
        size = int(memory.num_nodes)
        if x is None:
            self.resize(size)
        elif self.num_nodes < size:
            raise EventError(f"`x` has {self.num_nodes} rows, but the memory has {size} nodes.")
        self.updater = updater
        self._msg_width = updater.msg_dim
        self.state = TGNState(self)
        self.add_state("", self.state)  # Without a name, as in checkpoints of format 1.
        self._adds_features = x is not None and self._must_add()

    def _must_add(self) -> bool:
        assert self.features is not None
        width = self.features.weight.size(1)
        dim = self.updater.dim
        t = self.history.now()
        z = self._like.new_zeros(2, dim + width)
        refusal = self._gnn_refusal(self.updater.msg_dim, z=z, last_update=t.expand(2), t=t)
        if refusal is not None and width != dim:
            raise ModelError(
                f"With `x`, gnn must take {dim + width} input channels ({dim} of memory and "
                f"{width} of features), but it failed on them: {refusal}"
            ) from refusal
        return refusal is not None

    def _canonical_times(self, t: Tensor) -> Tensor:
        now = self.history.now()
        newest = self.newest()
        if newest is None or (len(t) > 1 and (t > newest).all()):
            return now
        return torch.where(t <= newest, newest, now)

    def encode(self, nodes: Tensor, t: Tensor) -> list[Tensor]:
        hidden = t < self.history.now()
        count = int(hidden.sum())
        if count in (0, len(nodes)):
            return self._encode_at(nodes, t, hide=count > 0)
        order = hidden.argsort(stable=True)
        shown, tied = order.split([len(nodes) - count, count])
        first = self._encode_at(nodes[shown], t[shown], hide=False)
        second = self._encode_at(nodes[tied], t[tied], hide=True)
        return [torch.cat(depth)[order.argsort()] for depth in zip(first, second, strict=True)]

    def _encode_at(self, nodes: Tensor, t: Tensor, *, hide: bool) -> list[Tensor]:
        size = self.num_neighbors
        index = "listed" if DROPPED in self.history else self.neighbor_index
        graph = sample_subgraph(self.history, nodes, t, hops=1, size=size, index=index)
        n_id, row = graph.n_id.unique(return_inverse=True)
        _, z, last_update, _ = self.state.updated(n_id, hide=hide)
        if self.features is not None:
            x = self.features(n_id).to(z.dtype)
            z = z + x if self._adds_features else torch.cat([z, x], dim=1)
        z = z.index_select(0, row)
        msg = self.edge_features(graph.e_id)
        last_update = self.clock.elapsed(last_update[row])
        times = self.clock.elapsed(self.history["t"][graph.e_id])
        out = self._run_gnn(graph, msg, z=z, last_update=last_update, t=times)
        return [z[: len(nodes)], out[: len(nodes)]]

    def _refusal_of(self, msg_width: int) -> str | None:
        expected = self.updater.msg_dim
        return None if msg_width == expected else f"the memory takes {expected}."

    def settings(self) -> dict[str, Any]:
        # An aggregator has no weights by which a checkpoint of another model would be noticed.
        return super().settings() | {"aggregator": type(self.updater.aggr_module).__name__}


class TGNState(TemporalState):
    """The memory and the pending messages of all nodes, which follow `model`'s history."""

    before_newest: Rows
    """Sorted nodes, as they would be without the newest timestamp's events."""

    def __init__(self, model: TGNModel) -> None:
        self.model = model
        self.reset()

    def read(self, nodes: Tensor, *, hide: bool = False) -> Rows:
        """With `hide`, the events at the newest observed time are left out."""
        place = nodes.clamp(max=len(self._columns["memory"]) - 1)
        rows = Rows(nodes, **{k: c.data.index_select(0, place) for k, c in self._columns.items()})
        if not hide or not len(self.before_newest.nodes):
            return rows
        place, found = find(self.before_newest.nodes, nodes)
        return self.before_newest.select(place).where(found, rows)

    def updated(self, nodes: Tensor, *, hide: bool = False) -> Rows:
        """As `read`, with the pending messages applied."""
        return self.model.updater(nodes, partial(self.read, hide=hide), self.model)

    def write(self, rows: Rows) -> None:
        self._follow_time_type()
        for name, column in self._columns.items():
            column.data[rows.nodes] = getattr(rows, name).to(column.data.dtype)

    def append(self, events: Events) -> None:
        history = self.model.history
        first = history.total - len(events)
        old = len(history) - len(events)
        self._follow_time_type()
        *earlier, last = split_chunks(events, self.model.chunk_size)
        with mode(self.model.updater, training=False):
            for chunk in earlier:
                self.write(self._commit(chunk, first))
                first += len(chunk)
            after = self._commit(last, first)
        if not earlier and old > 0 and history["t"][old - 1] == last.t[-1]:  # The tie goes on.
            nodes = torch.cat([self.before_newest.nodes, after.nodes]).unique()
            self.before_newest = self.read(nodes, hide=True)
        else:
            self.before_newest = self._without_newest(last, first, after)
        self.write(after)

    def snapshot(self, nodes: Tensor | None = None) -> State:
        if nodes is None:
            nodes = where_set(self._columns["pending"].data.flatten(1).any(1))
        hidden = prefixed("before_newest", self.before_newest._asdict())
        return hidden | prefixed("rows", self.read(nodes.unique())._asdict())

    def restore(self, state: State, *, partial: bool = False) -> None:
        if not partial:
            self.reset()
            if DROPPED in self.model.history:
                self.model.history.add_index("listed", _still_listed)
        rows = self._stored("rows", state)
        self.model.grow(int(rows.nodes[-1]) + 1 if len(rows.nodes) else 0)
        self.before_newest = self._stored("before_newest", state)
        self.write(rows)

    def reset(self) -> None:
        model = self.model
        # The last row stays blank, and answers for every node beyond it.
        whole = torch.zeros(model.num_nodes + 1, dtype=torch.long, device=model.device)
        self._columns = {
            "memory": Column(whole.new_zeros(len(whole), model.updater.dim, dtype=model.dtype)),
            "last_update": Column(whole),
            "pending": Column(whole.new_zeros(len(whole), 2, 2)),
        }
        self.before_newest = self.read(whole[:0])

    def resize(self, num_nodes: int) -> None:
        for column in self._columns.values():
            column.resize(num_nodes + 1)
            column.data[-1] = 0

    def truncate(self, count: int) -> None:
        # Messages that are about to lose their events go into the memory first.
        history = self.model.history
        nodes = history.events[:count].nodes.unique()
        newest = self.read(nodes).pending[:, :, 1].amax(1)
        with mode(self.model.updater, training=False):
            self.write(self.updated(nodes[newest <= history.forgotten + count]))

    def _stored(self, name: str, state: State) -> Rows:
        rows = Rows(*(state[f"{name}/{field}"].to(self.model.device) for field in Rows._fields))
        return rows._replace(memory=rows.memory.to(self.model.dtype))

    def _follow_time_type(self) -> None:
        """Keep times in the history's type, which changes if fractions join integers."""
        dtype = self.model.history["t"].dtype
        if (times := self._columns["last_update"].data).dtype != dtype:
            self._columns["last_update"] = Column(times.to(dtype))
        hidden = self.before_newest
        self.before_newest = hidden._replace(last_update=hidden.last_update.to(dtype))

    def _commit(self, chunk: Events, first: int) -> Rows:
        """The chunk's nodes with their old messages applied, and the chunk's waiting instead."""
        chunk, numbers = self._senders(chunk, first)
        rows = self.updated(chunk.nodes.unique())
        pending = _with_messages(rows, chunk, numbers)
        return rows._replace(memory=rows.memory.to(self.model.dtype), pending=pending)

    def _without_newest(self, chunk: Events, first: int, after: Rows) -> Rows:
        """What `_commit` would have left, had the chunk ended before its last timestamp."""
        early, numbers = self._senders(chunk[chunk.t < chunk.t[-1]], first)
        before = self.read(after.nodes)
        touched = torch.isin(after.nodes, early.nodes)
        return after._replace(pending=_with_messages(before, early, numbers)).where(touched, before)

    def _senders(self, chunk: Events, first: int) -> tuple[Events, Tensor]:
        """The events of `chunk` that carry a message, and their numbers in the stream."""
        numbers = torch.arange(first, first + len(chunk), device=chunk.t.device)
        if not self.model.hides_dislikes or chunk.weight is None:
            return chunk, numbers
        return chunk[chunk.weight > 0], numbers[chunk.weight > 0]


def _with_messages(rows: Rows, chunk: Events, numbers: Tensor) -> Tensor:
    """`pending` [n, 2, 2] of the sorted `rows`, replaced in each role that `chunk` gives them."""
    nodes = rows.nodes
    ends = torch.searchsorted(nodes, torch.stack([chunk.src, chunk.dst], dim=1))
    slot = (2 * ends + torch.arange(2, device=nodes.device)).flatten()
    number = numbers.repeat_interleave(2)
    start = reduce_by(slot, number, 2 * len(nodes), "amin")
    stop = reduce_by(slot, number + 1, 2 * len(nodes), "amax")
    fresh = torch.stack([start, stop], dim=1).view(-1, 2, 2)
    return torch.where(fresh[:, :, 1:] > 0, fresh, rows.pending)


@torch.no_grad()
def _take_over(model: TGNModel, memory: Any, loader: Any, history: TemporalData | None) -> None:
    """Make the blank `model` read as `memory` and `loader` do, which have seen `history`."""
    if history is None or loader is None:
        raise SettingError("take_over needs neighbor_loader, and its events as history=.")
    if model.clock != Clock():
        raise SettingError(
            "take_over needs the raw times of your loop: no time_origin or time_unit."
        )
    events = model.validate(history)
    model.grow(events.num_nodes)
    model.history.append(events, **{DROPPED: _dropped(events, loader)})
    model.history.add_index("listed", _still_listed)
    nodes = torch.arange(memory.num_nodes, device=model.device)
    # In train mode this applies the stored messages, as the loop's next batch would.
    z, last_update = memory(nodes)
    pending = nodes.new_full((len(nodes), 2, 2), _APPLIED)
    model.state.write(Rows(nodes, z, last_update, pending))


def _still_listed(history: History, first: int) -> Tensor | None:
    """In a history that was taken over, selects the ends that its loader kept, and all later."""
    return ~history[DROPPED][first:] if DROPPED in history else None


def _dropped(events: Events, loader: Any) -> Tensor:
    if (seen := getattr(loader, "cur_e_id", None)) != len(events):
        raise EventError(
            f"history has {len(events):,} events, but neighbor_loader has seen {seen}. "
            "Pass exactly those that your loop inserted since its last reset_state()."
        )
    node, slot = (loader.e_id >= 0).nonzero(as_tuple=True)
    listed = pair_key(loader.e_id[node, slot], node).to(events.src.device)
    e_id = torch.arange(len(events), device=listed.device).unsqueeze(1)
    ends = pair_key(e_id, torch.stack([events.src, events.dst], dim=1))
    if not torch.isin(listed, ends).all():
        raise EventError(
            "history holds other events than neighbor_loader saw, or in another order."
        )
    return ~torch.isin(ends, listed)


class Rows(NamedTuple):
    """The state of n nodes."""

    nodes: Tensor
    memory: Tensor
    """[n, D], before the pending messages."""
    last_update: Tensor
    """[n], the time that `memory` has reached."""
    pending: Tensor
    """[n, 2, 2]: as source and as destination, the range of events whose messages still wait.

    Events are numbered from the stream's start, so forgetting old ones shifts nothing.
    """

    def select(self, index: Tensor) -> Rows:
        return Rows(*(field.index_select(0, index) for field in self))

    def where(self, condition: Tensor, other: Rows) -> Rows:
        """These rows where `condition` [n] holds, `other`'s elsewhere."""
        pairs = zip(self, other, strict=True)
        return Rows(*(a.where(condition.view(-1, *[1] * (a.dim() - 1)), b) for a, b in pairs))


class MemoryUpdater(nn.Module):
    """Borrows the weighted parts of `memory`, and not `memory` itself, whose `eval()` mutates."""

    def __init__(self, memory: Any) -> None:
        super().__init__()
        self.cell = _require_stock_shape(memory)
        self.msg_s_module = memory.msg_s_module
        self.msg_d_module = memory.msg_d_module
        self.aggr_module = memory.aggr_module
        self.time_enc = memory.time_enc
        self.dim = int(memory.memory_dim)
        self.msg_dim = int(memory.raw_msg_dim)
        # PyG's own gives a node without messages another node's, so we pick the last ourselves.
        forward = getattr(self.aggr_module, "forward", None)
        self.keeps_last = getattr(forward, "__qualname__", "") == "LastAggregator.forward"

    def forward(self, nodes: Tensor, read: Callable[..., Rows], model: MessagePassingModel) -> Rows:
        """The rows that `read` gives for `nodes` [n], once their pending messages are applied."""
        history = model.history
        rows = read(nodes)
        ranges = (rows.pending - history.forgotten).clamp(min=0)
        waiting = _last_waiting(ranges, history) if self.keeps_last else None
        sent = []
        for role, module in ((SOURCE, self.msg_s_module), (DESTINATION, self.msg_d_module)):
            row, e_id = waiting[role] if waiting else _waiting(nodes, ranges, role, history)
            sender = read(history.other_end(2 * e_id + role)).memory
            t = history["t"][e_id]
            age = self.time_enc(model.clock.gap(t, rows.last_update[row]).to(sender.dtype))
            raw = model.edge_features(e_id)
            sent.append((module(rows.memory[row], sender, raw.to(sender.dtype), age), row, t))
        message, row, t = map(torch.cat, zip(*sent, strict=True))
        if self.keeps_last:
            merged = message.new_zeros(len(nodes), message.size(1)).index_copy(0, row, message)
        else:
            merged = self.aggr_module(message, row, model.clock.elapsed(t), len(nodes))
        last_update = reduce_by(row, t, len(nodes), "amax", empty=model.clock.origin_like(t))
        updated = Rows(nodes, self.cell(merged, rows.memory), last_update, rows.pending)
        # These nodes' last messages are in their memory already: the events were forgotten, or
        # the memory was taken over from a trained TGN (-1).
        newest = rows.pending[:, :, 1].amax(1)
        return rows.where((newest != 0) & (newest <= history.forgotten), updated)


def _waiting(nodes: Tensor, ranges: Tensor, role: int, history: History) -> tuple[Tensor, Tensor]:
    """The row in `nodes` and the `e_id` of each message that waits in `role`."""
    row, entries = history.index().between(nodes, *ranges[:, role].unbind(1))
    in_role = entries & 1 == role
    return row[in_role], entries[in_role] >> 1


def _last_waiting(ranges: Tensor, history: History) -> list[tuple[Tensor, Tensor]]:
    """As `_waiting` for both roles, but only each node's newest. A tie goes to the destination."""
    last = ranges[:, :, 1] - 1
    waits = last >= 0
    if len(history):
        t = history["t"][last.clamp(min=0)]
        waits[:, SOURCE] &= ~waits[:, DESTINATION] | (t[:, SOURCE] > t[:, DESTINATION])
        waits[:, DESTINATION] &= ~waits[:, SOURCE]
    rows = where_each(waits[:, SOURCE], waits[:, DESTINATION])
    return [(row, last[row, role]) for role, row in enumerate(rows)]


def _require_stock_shape(memory: Any) -> nn.Module:
    """The recurrent cell of a memory that works as PyG's, or TGB's copy of it, does."""
    name = type(memory).__name__
    cure = "Pass your loop to tgplug.from_step, or subclass tgplug.TemporalModel."
    cell = getattr(memory, "gru", getattr(memory, "memory_updater", None))
    missing = [part for part in _PARTS + _SIZES if not hasattr(memory, part)]
    if missing or cell is None:
        lacks = ", ".join(missing or ["gru"])
        raise ModelError(
            f"`memory`, the first argument, is a {name}. Unlike PyG's TGNMemory it has no {lacks}. "
            f"The order is from_tgn(memory, gnn, link_pred, neighbor_loader). "
            f"If yours is a memory of another kind: {cure}"
        )
    classes = [kind for kind in type(memory).__mro__ if kind is not nn.Module]
    changed = [
        method
        for method in _STATE_LOGIC
        if method in vars(memory) or sum(method in vars(kind) for kind in classes) > 1
    ]
    update = getattr(memory, "update_state", None)
    if update is not None and len(inspect.signature(update).parameters) != 4:
        changed.append("update_state")
    if changed:
        raise ModelError(f"{name} has state logic of its own in `{changed[0]}`. {cure}")
    return cell
