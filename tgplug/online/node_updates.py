"""Changes what a model knows about nodes, by their ids, or erases them from it."""

from __future__ import annotations

import warnings
from dataclasses import replace
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from tgplug.core.features import NodeFeatures
from tgplug.core.history_model import HistoryModel, query_nodes
from tgplug.errors import EventError, ModelError
from tgplug.graph.events import Events, as_features
from tgplug.online.learner import Learner, LearnerState
from tgplug.online.update.arrival import Window
from tgplug.online.update.contest import OVERLAYS
from tgplug.online.weights.parameters import Overlay, Values

if TYPE_CHECKING:
    import pandas as pd


def set_attributes(
    model: HistoryModel, sources: pd.DataFrame | None, destinations: pd.DataFrame | None
) -> None:
    attributes = model.node_attributes
    if attributes is None:
        raise ModelError(
            "This model was made without attributes. Pass attributes=NodeAttributes(...) to "
            "build_model or RecencyPrior, or use set_features for a model that was given `x`."
        )
    with torch.inference_mode(False):
        attributes.set(sources=sources, destinations=destinations, id_limit=model.id_limit)
        model.grow(max(attributes.num_nodes, model.num_nodes))


def set_features(model: HistoryModel, nodes: Any, x: Any) -> None:
    features = fixed_features(model)
    if features is None:
        raise ModelError("This model was made without a table of node features `x`.")
    nodes, x = query_nodes(nodes, "nodes", model.id_limit, model.device), as_features(x, "x")
    wanted = [len(nodes), features.weight.size(1)]
    if list(x.shape) != wanted:
        raise EventError(f"`x` must have shape {wanted}, a row for each node, not {list(x.shape)}.")
    if len(nodes.unique()) < len(nodes):
        raise EventError("`nodes` lists a node twice.")
    with torch.inference_mode(False):
        model.grow(max(int(nodes.max()) + 1 if len(nodes) else 0, model.num_nodes))
        features.weight.detach()[nodes] = x.to(features.weight)


def rows_of_new_nodes(model: HistoryModel, x: Any, events: Events) -> Tensor:
    """The rows of `x` that belong to the nodes from `model.num_nodes` on."""
    x = as_features(x, "x")
    features = fixed_features(model)
    known = model.num_nodes
    if features is not None and len(x) >= known and x.size(1) == features.weight.size(1):
        old = features.weight.detach()
        is_same = (x[: len(old)].to(old) == old).all(1)[old.any(1)]
        if len(is_same) and is_same.all():
            x = x[known:]
        elif 2 * int(is_same.sum()) > len(is_same) or (known and events.num_nodes <= len(x)):
            raise EventError(
                "`x` looks like the whole table with rows changed, but it must hold only the rows "
                "of new nodes. Use set_features(nodes, x) to change or add rows by id."
            )
    if 0 < len(x) < events.num_nodes - known:
        warnings.warn(
            f"`x` goes to the nodes {known} to {known + len(x) - 1}, but the events bring new "
            f"nodes up to {events.num_nodes - 1}. Use set_features(nodes, x) to give rows by id.",
            stacklevel=4,
        )
    return x


def fixed_features(model: HistoryModel) -> NodeFeatures | None:
    tables = (part for part in model.modules() if isinstance(part, NodeFeatures))
    return next((features for features in tables if features.table is None), None)


def erase_nodes(learner: Learner, nodes: Tensor, support: int) -> None:
    """Erase the events and attributes of `nodes` [n], and their rows in per-node tables.

    The temporal state is built anew from the other events, under the present weights.
    """
    model = learner.model
    nodes = nodes.to(model.device)
    nodes = nodes[nodes < model.num_nodes]
    window, contest = learner.state
    by_row = (weight for g in model.parameter_groups() if g.by_row for weight in g.parameters)
    per_node = {table for table in by_row if len(table) == model.num_nodes}
    events = model.history.events
    cuts = window.of(model, support).cuts(model)

    def others(period: Events) -> Events:
        return period[~(torch.isin(period.src, nodes) | torch.isin(period.dst, nodes))]

    with torch.inference_mode(False), torch.no_grad():
        for table in per_node:
            table[nodes] = 0
        if model.node_attributes is not None:
            model.node_attributes.erase(nodes)
        periods = [others(events[first:end]) for first, end in pairwise(cuts)]
        model.reset()
        window = Window().observing(model, periods, others(events[cuts[-1] :]), support)

    def erased(overlay: Overlay) -> Overlay:
        return {
            name: _without(values, nodes) if model.get_parameter(name) in per_node else values
            for name, values in overlay.items()
        }

    fitted = contest.fitted.clone()
    fitted[nodes[nodes < len(fitted)].to(fitted.device)] = False
    overlays: dict[str, Any] = {name: erased(getattr(contest, name)) for name in OVERLAYS}
    # A user's optimiser keeps a row of moments for each node.
    learner.state = LearnerState(window, replace(contest, fitted=fitted, moments={}, **overlays))


def _without(values: Values, nodes: Tensor) -> Values:
    nodes = nodes.to(values.data.device)
    if values.rows is None:
        return Values(None, values.data.index_fill(0, nodes[nodes < len(values.data)], 0))
    kept = ~torch.isin(values.rows, nodes)
    return Values(values.rows[kept], values.data[kept])
