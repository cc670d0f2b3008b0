"""One version of a deployed classifier, and the changes that tables make to it."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor

from tgplug._common import Progress
from tgplug.continual import ContinualClassifier, Strategy
from tgplug.continual.classifier import add_to_graph
from tgplug.continual.inference import node_features
from tgplug.continual.labels import KnownLabels, encode_labels
from tgplug.continual.report import SCORED, correct_answers
from tgplug.core import HistoryModel, TemporalModel, with_history
from tgplug.deployment.classes.tables import write_rows
from tgplug.deployment.monitoring import compared
from tgplug.errors import DataError
from tgplug.graph import Events
from tgplug.graph.events import already_in
from tgplug.graph.ragged import where_set
from tgplug.io import Attributes, IdMap, Labels
from tgplug.models import build_model
from tgplug.storage import prefixed, section
from tgplug.storage.store import Checkpoint

# N-ForGOT's backbone.
DIM = 100
NEIGHBORS = 5


def build_encoder(name: str, events: Any, x: Tensor, seed: int) -> TemporalModel:
    return build_model(name, events, x=x, dim=DIM, num_neighbors=NEIGHBORS, seed=seed)


@dataclass
class ClassifierState:
    """`labels` are all that were given, whatever the strategy keeps. `notes` are plain JSON."""

    learner: ContinualClassifier
    ids: IdMap
    labels: KnownLabels
    notes: dict[str, Any]

    @property
    def model(self) -> HistoryModel:
        return with_history(self.learner.model)

    @property
    def x(self) -> Tensor:
        table = node_features(self.model)
        assert table is not None
        return table.weight.data

    def pack(self) -> Checkpoint:
        meta, tensors = self.learner.pack()
        tensors |= prefixed("ids", self.ids.to_tensors()) | self.labels.to_state("given/")
        return meta | {"notes": self.notes}, tensors

    @staticmethod
    def unpack(
        meta: dict[str, Any],
        tensors: dict[str, Tensor],
        strategy: Strategy | None,
        device: str | torch.device,
    ) -> ClassifierState:
        notes = meta["notes"]
        none = torch.zeros(0, dtype=torch.long)
        blank = Events(none, none, none, torch.zeros(0, notes["edge_features"]))
        x = torch.zeros(1, notes["node_features"])
        model = build_encoder(notes["model"], blank, x, 0).to(device)
        learner = ContinualClassifier.unpack(meta, tensors, model, strategy=strategy)
        labels = KnownLabels.from_state(
            {k: v.to(device) for k, v in section("given", tensors).items()}, ""
        )
        assert labels is not None
        return ClassifierState(learner, IdMap.from_tensors(section("ids", tensors)), labels, notes)

    def add_nodes(self, ids: IdMap, attributes: list[Attributes]) -> bool:
        """Make room for `ids` and store `attributes`. Says whether either brought anything new."""
        changes = [len(ids) > len(self.ids)]
        self.ids = ids
        self.model.grow(len(ids))
        changes += [write_rows(self.x, table, self.notes["attributes"]) for table in attributes]
        return any(changes)

    def add_events(self, events: Events) -> int:
        """Observe those of `events` that are new, however old they are, and count them."""
        events = self.model.history.conform(events)
        new = events[~already_in(events, self.model.history.events)]
        add_to_graph(self.model, new)
        return len(new)

    def add_labels(self, table: Labels, *, relabel: bool, progress: Progress) -> dict[str, Any]:
        """Score the rows that are news, then learn them. Returns figures for the log."""
        learner = self.learner
        device = self.model.device
        y, classes = encode_labels(table.labels, len(table.nodes), learner.classes, device)
        given = KnownLabels(
            table.nodes.to(device), y, None if table.t is None else table.t.to(device)
        )
        kept = self.labels.without_contradicted(given) if relabel else self.labels
        if found := given.after(kept).conflict():
            node, old, now = found
            raise DataError(
                f"The id {self.ids.decode([node])[0]!r} was labelled {classes[old]!r} before, and "
                f"is {classes[now]!r} now. To replace the label, pass relabel=True (--relabel)."
            )
        joined = given.after(kept).distinct()
        if not len(new := joined[len(kept) :]):
            return {"new_labels": 0}
        entry = {"new_labels": len(new)} | (self._monitored(new) if len(self.labels) else {})
        names = [classes[column] for column in new.y.tolist()]
        report = learner.learn_task(new.nodes, names, t=new.t, relabel=relabel, progress=progress)
        self.labels = joined
        return entry | {"report": asdict(report)}

    def unlabelled(self) -> Tensor:
        """The nodes of the labelled kind that have an id and no label."""
        events = self.model.history.events
        labelled = self.labels.nodes
        wanted = torch.zeros(len(self.ids), dtype=torch.bool, device=labelled.device)
        wanted[self.ids.nodes(self.notes["label_options"]["role"]).tolist()] = True
        # Two kinds can share one id space, and then show by never changing sides.
        if not torch.isin(events.src, events.dst).any():
            for side in (events.src, events.dst):
                wanted[side] &= torch.isin(labelled, side).any()
        nodes = where_set(wanted.index_fill(0, labelled, False)).cpu()
        return nodes[[name is not None for name in self.ids.decode(nodes)]]

    def forget(self, nodes: Tensor) -> None:
        """Erase the events, ids, attributes and labels of `nodes`."""
        nodes = nodes[nodes < len(self.ids)]
        self.ids = self.ids.without(nodes)
        nodes = nodes.to(self.model.device)
        events = self.model.history.events
        others = events[~(torch.isin(events.src, nodes) | torch.isin(events.dst, nodes))]
        self.x[nodes] = 0
        self.model.reset()
        self.model.observe(others)
        self.labels = self.labels.without(nodes)
        self.learner.forget(nodes)

    def _monitored(self, new: KnownLabels) -> dict[str, Any]:
        scored = new[:: -(-len(new) // SCORED)]
        classes = len(self.learner.classes)
        logits = self.learner.logits(scored.nodes, t=scored.t)
        right = correct_answers(self.model, self.labels, classes, scored, logits)
        return compared({name: {"accuracy": row} for name, row in right.items()})
