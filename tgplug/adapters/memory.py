"""A TGN's memory: the states of some nodes, and the weights that move them."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tgplug.adapters.gnn import MessagePassingModel
from tgplug.errors import ModelError
from tgplug.graph.history import DESTINATION, SOURCE, History
from tgplug.graph.ragged import reduce_by, where_each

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
