"""Takes nodes out of a model, as far as the model contract reaches."""

from dataclasses import replace

import torch
from torch import Tensor

from tgplug.core import HistoryModel
from tgplug.graph import Events
from tgplug.graph.events import split_chunks
from tgplug.online.update.update import LearnerState
from tgplug.online.update.window import Window
from tgplug.online.weights.parameters import GlobalWeights, Overlay, Values

_MOST_PERIODS = 64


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
    events, end = model.history.events, len(model.history) - window.waiting
    periods = _periods(events[:end], window.sizes)

    def others(period: Events) -> Events:
        return period[~(torch.isin(period.src, nodes) | torch.isin(period.dst, nodes))]

    with torch.inference_mode(False), torch.no_grad():
        for table in per_node:
            table[nodes] = 0
        if model.node_attributes is not None:
            model.node_attributes.erase(nodes)
        model.reset()
        window = Window()
        for period in filter(len, map(others, periods)):
            window = window.with_period(len(period), model.snapshot(period.nodes), support)
            model.append(period)
        if len(rest := others(events[end:])):
            window = replace(window, waiting=len(rest), waiting_snapshot=model.snapshot(rest.nodes))
            model.append(rest)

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


def _periods(events: Events, last_sizes: tuple[int, ...]) -> list[Events]:
    """`events` in periods of `last_sizes` at the end, and of about that size before them."""
    periods: list[Events] = []
    end = len(events)
    for size in reversed(last_sizes):
        periods.insert(0, events[max(end - size, 0) : end])
        end = max(end - size, 0)
    size = max(sum(last_sizes) // max(len(last_sizes), 1), 1)
    distant = max(end - _MOST_PERIODS * size, 0)
    return [events[:distant], *split_chunks(events[distant:end], size), *periods]


def _without(values: Values, nodes: Tensor) -> Values:
    nodes = nodes.to(values.data.device)
    if values.rows is None:
        return Values(None, values.data.index_fill(0, nodes[nodes < len(values.data)], 0))
    kept = ~torch.isin(values.rows, nodes)
    return Values(values.rows[kept], values.data[kept])
