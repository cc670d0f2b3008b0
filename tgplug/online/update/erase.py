"""Takes nodes out of a model, as far as the model contract reaches."""

from dataclasses import replace
from itertools import pairwise

import torch
from torch import Tensor

from tgplug.core import HistoryModel
from tgplug.graph import Events
from tgplug.online.update.update import LearnerState
from tgplug.online.update.window import Window
from tgplug.online.weights.parameters import GlobalWeights, Overlay, Values


def erase_nodes(
    model: HistoryModel, nodes: Tensor, state: LearnerState, support: int
) -> LearnerState:
    """Erase the events and attributes of `nodes` [n], and their rows in per-node tables.

    The temporal state is built anew from the other events, under the present weights.
    """
    nodes = nodes.to(model.device)
    nodes = nodes[nodes < model.num_nodes]
    contest = state.contest
    window = state.window.of(model, support)
    by_row = (weight for g in model.parameter_groups() if g.by_row for weight in g.parameters)
    per_node = {table for table in by_row if len(table) == model.num_nodes}
    events = model.history.events
    cuts = window.cuts(model)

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

    fitted = contest.global_weights.fitted.clone()
    fitted[nodes[nodes < len(fitted)].to(fitted.device)] = False
    contest = replace(
        contest,
        global_weights=GlobalWeights(fitted, erased(contest.global_weights.values)),
        moments={},  # A user's optimiser keeps a row for each node.
        learner=erased(contest.learner),
        reference=erased(contest.reference),
        halfway=erased(contest.halfway),
    )
    return LearnerState(window, contest)


def _without(values: Values, nodes: Tensor) -> Values:
    nodes = nodes.to(values.data.device)
    if values.rows is None:
        return Values(None, values.data.index_fill(0, nodes[nodes < len(values.data)], 0))
    kept = ~torch.isin(values.rows, nodes)
    return Values(values.rows[kept], values.data[kept])
