"""Labels that come after their events: where those events are, and the way back to them."""

from bisect import bisect_right
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import TemporalData

from tgplug.adapters.step.model import FIRST, TARGET, StepModel, whole_rows
from tgplug.core import HistoryModel, State
from tgplug.errors import EventError, LateEventError, ModelError
from tgplug.graph.events import Events, refuse_rows, require_alike, row_kinds
from tgplug.online.update.arrival import as_sent
from tgplug.online.update.window import Window


class LateLabels:
    """The events of `data` are in the history of `model`, and their attributes are new.

    Attributes:
        recent: The events that the state can go back over, with the new attributes.
        rows: Where the labelled events are among them.
    """

    def __init__(self, model: HistoryModel, window: Window, data: TemporalData | Events) -> None:
        if not isinstance(model, StepModel):
            raise ModelError("Only a model from from_step has labels to learn. Call update.")
        self.model = model
        self.window = window
        labelled = whole_rows(data).to(model.device)
        history = model.history
        self.recent = Events.cat([history.events[len(history) - window.depth - window.waiting :]])
        self.rows = self._find(labelled)
        if len(labelled) and not labelled.attributes:
            raise EventError("The events have no labels. Pass them as `y`.")
        for name, values in labelled.attributes.items():
            if name not in self.recent.attributes:
                raise EventError(
                    f"The history has no `{name}`. Give events one when they arrive, with NaN for "
                    "a label that is not known yet."
                )
            column = self.recent.attributes[name]
            require_alike(name, values, column)
            column[self.rows] = values.to(column.dtype)

    def present(self) -> State:
        """A snapshot of the model as it is, but with the labels in its history."""
        columns = {f"history/attributes/{n}": v for n, v in self.recent.attributes.items()}
        return self.model.snapshot(self.recent.nodes, len(self.recent)) | columns

    def go_back(self) -> tuple[Window, Events]:
        """To the first period that has labels. Gives the window of then, and what follows it."""
        window = self.window
        sizes = window.rewindable_sizes
        starts = np.cumsum([0, *sizes]).tolist()
        period = bisect_right(starts, int(self.rows.min())) - 1
        undone = len(sizes) - period
        window.rewind_waiting(self.model)
        window.rewind(self.model, undone)
        place = torch.arange(len(self.recent), device=self.model.device)
        marks = {
            TARGET: torch.isin(place, self.rows),
            FIRST: torch.isin(place, place.new_tensor(starts)),
        }
        events = replace(self.recent, attributes={**self.recent.attributes, **marks})
        sizes = window.sizes[: len(window.sizes) - undone]
        earlier = Window(sizes, window.snapshots[:period], self.model.history.total)
        return earlier, events[starts[period] :]

    def _find(self, labelled: Events) -> Tensor:
        """By ends and time, and by `msg` if it is given. Equal rows are matched in their order."""
        held = replace(as_sent(self.recent), attributes={})
        if not labelled.msg.size(1) or not len(held):
            held = replace(held, msg=labelled.msg.new_zeros(len(held), labelled.msg.size(1)))
        else:
            labelled = self.model.history.conform(labelled)
        kinds = row_kinds(Events.cat([held, replace(labelled, attributes={})]))
        places: dict[int, list[int]] = {}
        for row in reversed(range(len(held))):
            places.setdefault(kinds[row], []).append(row)
        found = [places[kind].pop() if places.get(kind) else -1 for kind in kinds[len(held) :]]
        rows = torch.tensor(found, dtype=torch.long, device=self.model.device)
        if len(held) < self.model.history.total:
            is_old = labelled.t <= (held.t[0] if len(held) else self.model.history["t"][-1])
            rule = (
                f"the state can go back only {len(self.window.snapshots)} periods. Set label_delay "
                "to the number of periods that labels take, before their events arrive"
            )
            refuse_rows(is_old & (rows < 0), labelled.t, "t", rule, LateEventError)
        rule = "the history has no such event. Pass it to `update` or `observe` first"
        refuse_rows(rows < 0, labelled.t, "t", rule)
        return rows
