"""Gives a model the nodes and events of a task, which may overlap older tasks in time."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import TemporalData

from tgplug.continual.reading import node_features
from tgplug.core import HistoryModel
from tgplug.core.history_model import query_nodes
from tgplug.errors import EventError
from tgplug.graph.events import Events, already_in, as_events, as_features, in_time_order


def extend_graph(model: HistoryModel, events: TemporalData | None, x: Any) -> None:
    """Add one node for each row of `x`, then `events`; or raise and change nothing."""
    new = model.history.events[:0] if events is None else model.history.conform(as_events(events))
    rows = None if x is None else as_features(x, "x")
    size = model.num_nodes + (0 if rows is None else len(rows))
    _require_features(model, new.nodes, size)
    _refuse_observed(model, new)
    add_to_graph(model, new, size, rows)


def add_to_graph(model: HistoryModel, new: Events, size: int = 0, x: Tensor | None = None) -> None:
    """Grow to `size` and observe `new`, replaying the whole history if they reach back into it."""
    overlaps = len(new) and len(model.history) and bool(new.t[0] < model.history["t"][-1])
    # Without the whole log there is nothing to replay, and `observe` refuses the late events.
    replay = overlaps and not model.history.forgotten
    with model.transaction() if replay else model.transaction(new.nodes):
        model.grow(size, x)
        if replay:
            new = in_time_order(Events.cat([model.history.events, new]))
            model.reset()
        model.observe(new)


def node_ids(model: HistoryModel, nodes: Any) -> Tensor:
    """Checked ids [B], from ids or from a mask over the model's nodes."""
    values = nodes if isinstance(nodes, Tensor) else np.asarray(nodes)
    if values.dtype == (torch.bool if isinstance(values, Tensor) else bool):
        if values.shape != (model.num_nodes,):
            raise EventError(
                f"A mask must have one entry for each of the model's {model.num_nodes} nodes, "
                f"not shape {list(values.shape)}."
            )
        values = values.nonzero()[:, 0] if isinstance(values, Tensor) else values.nonzero()[0]
    ids = query_nodes(values, "nodes", model.id_limit, model.device)
    _require_features(model, ids, model.num_nodes)
    return ids


def _refuse_observed(model: HistoryModel, new: Events) -> None:
    """Since older events are welcome here, nothing else would stop the history from doubling."""
    known = already_in(new, model.history.events)
    count = int(known.sum())
    if count and count == len(new):
        raise EventError(
            f"The model has already observed all {count:,} of these events, through `history=` or "
            "an earlier call. Leave the events out, or pass only new ones."
        )
    # Twins at the newest time may be two events that a cut between tasks has parted.
    if count and (count == len(model.history) or (new.t[known] < model.history["t"][-1]).any()):
        raise EventError(
            f"The model has already observed {count:,} of these {len(new):,} events. "
            "Pass only the new ones."
        )


def _require_features(model: HistoryModel, nodes: Tensor, size: int) -> None:
    table = node_features(model)
    if table is not None and table.table is None and len(nodes) and int(nodes.max()) >= size:
        raise EventError(
            f"Node {int(nodes.max())} has no feature row: the model has {size}. "
            "Pass the new nodes' rows as x= to learn_task or observe."
        )
