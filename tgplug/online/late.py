"""What to do with events that are older than the history."""

from dataclasses import replace

from torch_geometric.data import TemporalData

from tgplug.adapters import HistoryModel
from tgplug.graph.events import Events, checked_rows


def settle_late(
    model: HistoryModel, data: TemporalData | Events, policy: str
) -> tuple[Events, int]:
    """The events that `model` admits under `policy`, and how many of `data` were late."""
    newest = model.newest()
    if policy == "refuse" or newest is None:
        return model.admit(data), 0
    rows = model.history.conform(checked_rows(data))
    late = rows.t < newest
    rows = rows[~late] if policy == "drop" else replace(rows, t=rows.t.maximum(newest))
    return model.admit(rows), int(late.sum())
