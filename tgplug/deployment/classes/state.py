"""One version of a deployed classifier, and the changes that tables make to it.

Labelled nodes may have attributes that the others lack, such as one filled in with the label. These
gaps are imitated in training, or the classifier would lean on what it will not be given.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tgplug._common import Progress
from tgplug.continual import ContinualClassifier, Strategy
from tgplug.continual.classifier import add_to_graph
from tgplug.continual.inference import node_features
from tgplug.continual.labels import KnownLabels, Label, encode_labels
from tgplug.continual.strategies import STRATEGIES, unpack_strategy
from tgplug.continual.strategies.rules import SCORED, TaskReport, correct_answers
from tgplug.continual.votes import integer_hash
from tgplug.core import HistoryModel, TemporalModel, with_history
from tgplug.deployment.folder import compared
from tgplug.errors import DataError
from tgplug.graph import Events
from tgplug.graph.ragged import where_set
from tgplug.io import IdMap, Labels
from tgplug.io.attributes import encoded_width
from tgplug.models import build_model
from tgplug.online.update.arrival import Arrival
from tgplug.storage import prefixed, section
from tgplug.storage.store import Checkpoint

# N-ForGOT's backbone.
DIM = 100
NEIGHBORS = 5
# An attribute is hidden from no more of the labels than this, so that nodes that have it gain.
MOST_BLANKED = 2 / 3
# A gap that has changed by more than this calls for learning anew.
GAP_TOLERANCE = 0.1
_SMALLEST_RATE = 0.05
_STANDARD_ERRORS = 3


def build_encoder(name: str, events: Any, x: Tensor, seed: int) -> TemporalModel:
    return build_model(name, events, x=x, dim=DIM, num_neighbors=NEIGHBORS, seed=seed)


def untrained(
    name: str, events: Events, x: Tensor, strategy: Strategy, seed: int
) -> ContinualClassifier:
    """A classifier on the device of `x` that has observed `events`, and knows no label."""
    model = build_encoder(name, events, x, seed).to(x.device)
    with_history(model).observe(events)
    return ContinualClassifier(model, strategy=strategy, seed=seed)


@dataclass
class ClassifierState:
    """`labels` are all that were given, whatever the strategy keeps. `notes` are plain JSON."""

    learner: ContinualClassifier
    ids: IdMap
    labels: KnownLabels
    notes: dict[str, Any]
    strategy: Strategy
    seed: int

    @property
    def model(self) -> HistoryModel:
        return with_history(self.learner.model)

    @property
    def x(self) -> Tensor:
        table = node_features(self.model)
        assert table is not None
        return table.weight.data

    @property
    def label_schema(self) -> dict[str, Any]:
        """How to read later labels. Before format 3, only the columns that were named are known."""
        schema = self.notes["label_options"]
        time = None if self.labels.t is None else schema["time"] or "time"
        return {**schema, "time": time, "classes": self.learner.classes}

    def summary(self) -> dict[str, Any]:
        return {
            "events": len(self.model.history),
            "labels": len(self.labels),
            "classes": self.learner.classes,
            "report": {"lacking": {}} | self.notes["report"],
        }

    def _to_state(self) -> Checkpoint:
        meta, tensors = self.learner.pack()
        tensors |= prefixed("ids", self.ids.to_tensors()) | self.labels.to_state("given/")
        return meta | {"notes": self.notes}, tensors

    @staticmethod
    def unpack(stored: Checkpoint, strategy: Strategy | None, device: Any) -> ClassifierState:
        meta, tensors = stored
        notes = meta["notes"]
        none = torch.zeros(0, dtype=torch.long)
        blank = Events(none, none, none, torch.zeros(0, notes["edge_features"]))
        x = torch.zeros(1, notes["node_features"])
        model = build_encoder(notes["model"], blank, x, 0).to(device)
        strategy = unpack_strategy(meta, strategy)
        learner = ContinualClassifier.unpack(stored, model, strategy)
        given = {name: value.to(device) for name, value in section("given", tensors).items()}
        ids = IdMap.from_tensors(section("ids", tensors))
        return ClassifierState(learner, ids, KnownLabels(**given), notes, strategy, meta["seed"])

    def add_nodes(self, ids: IdMap) -> None:
        self.ids = ids
        self.model.grow(len(ids))

    def add_events(self, arrival: Arrival) -> None:
        if len(arrival.replaced):
            e_id = torch.arange(len(self.model.history), device=self.model.device)
            self._drop_events(torch.isin(e_id, arrival.replaced))
        if len(arrival.events):
            add_to_graph(self.model, arrival.events)

    def add_labels(self, table: Labels, *, relabel: bool, progress: Progress) -> dict[str, Any]:
        """Score the rows that are news, then learn them. Returns figures for the log."""
        device = self.model.device
        y, classes = encode_labels(table.labels, len(table.nodes), self.learner.classes, device)
        t = None if table.t is None else table.t.to(device)
        given = KnownLabels(table.nodes.to(device), y, t)
        earlier = self.labels
        kept = earlier.without_contradicted(given) if relabel else earlier
        if found := given.after(kept).conflict():
            node, old, now = found
            raise DataError(
                f"The id {self.ids.decode([node])[0]!r} was labelled {classes[old]!r} before, and "
                f"is {classes[now]!r} now. To replace the label, pass relabel=True (--relabel)."
            )
        joined = given.after(kept).distinct()
        if not len(new := joined[len(kept) :]):
            return {"new_labels": 0}
        self.labels = joined
        entry = {"new_labels": len(new)} | (self._monitored(earlier, new) if len(earlier) else {})
        # Nothing tells where a user's strategy keeps the label that is replaced.
        replaces = len(kept) < len(earlier) and self.learner.strategy not in STRATEGIES
        if len(earlier) and (replaces or self.gaps_moved()):
            self.learn_anew(progress, classes)
        else:
            self._learn(new, classes, progress)
        return entry

    def learn_anew(self, progress: Progress, classes: list[Label] | None = None) -> None:
        """Start again from an untrained model, and learn all labels as one task."""
        classes = classes or self.learner.classes
        names = [classes[column] for column in self.labels.y.tolist()]
        y, classes = encode_labels(names, len(names), [], self.model.device)
        self.labels = replace(self.labels, y=y)
        self.learner = self._untrained()
        self._learn(self.labels, classes, progress)

    def gaps_moved(self) -> bool:
        """Whether the unlabelled nodes lack other attributes than when labels were last learned."""
        before = self.summary()["report"]["lacking"]
        now = {gap.name: gap.rate for gap in self._gaps()}
        moves = (abs(now.get(name, 0) - before.get(name, 0)) for name in now | before)
        return len(self.labels) > 0 and max(moves, default=0) > GAP_TOLERANCE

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
        self.ids = self.ids.without(nodes)
        nodes = nodes.to(self.model.device)
        events = self.model.history.events
        self.x[nodes] = 0
        self._drop_events(torch.isin(events.src, nodes) | torch.isin(events.dst, nodes))
        self.labels = self.labels.without(nodes)
        self.learner.forget(nodes)

    def _gaps(self) -> list[Gap]:
        """Compare the labelled nodes with the unlabelled ones, attribute by attribute."""
        schemas = self.notes["attributes"]
        if not schemas or not len(self.labels) or not len(others := self.unlabelled()):
            return []
        groups = self.labels.nodes.unique(), others.to(self.model.device)
        gaps = []
        for schema in schemas.values():
            columns = slice(schema["first"])
            for part in schema["columns"]:
                columns = slice(columns.stop, columns.stop + encoded_width(part))
                blank, rate = _excess(*(self.x[nodes, columns] for nodes in groups))
                gaps.append(Gap(str(part["column"]), columns, blank, rate))
        return [gap for gap in gaps if gap.rate >= _SMALLEST_RATE]

    def _untrained(self) -> ContinualClassifier:
        events = self.model.history.events
        return untrained(self.notes["model"], events, self.x.clone(), self.strategy, self.seed)

    def _drop_events(self, gone: Tensor) -> None:
        others = self.model.history.events[~gone]
        self.model.reset()
        self.model.observe(others)

    def _learn(self, new: KnownLabels, classes: list[Label], progress: Progress) -> None:
        gaps = self._gaps()
        names = [classes[column] for column in new.y.tolist()]
        with _blanked(self.x, gaps, self.labels.nodes, most=MOST_BLANKED):
            report = self.learner.learn_task(
                new.nodes, names, t=new.t, relabel=True, progress=progress
            )
        report = (self._trial(gaps) if gaps else None) or report
        self.notes["report"] = asdict(report) | {"lacking": {gap.name: gap.rate for gap in gaps}}

    def _trial(self, gaps: list[Gap]) -> TaskReport | None:
        """How such a classifier does on a fifth of the nodes, made as blank as unlabelled ones."""
        aside = integer_hash(self.labels.nodes) % 5 == 0
        held = self.labels[aside]
        train = self.labels[~aside]
        if not len(held) or not len(train):
            return None
        trial = replace(self, learner=self._untrained())
        validation = (held.nodes, held.y, *([] if held.t is None else [held.t]))
        with (
            _blanked(trial.x, gaps, train.nodes, most=MOST_BLANKED),
            _blanked(trial.x, gaps, held.nodes),
        ):
            return trial.learner.learn_task(train.nodes, train.y, t=train.t, validation=validation)

    def _monitored(self, earlier: KnownLabels, new: KnownLabels) -> dict[str, Any]:
        scored = new.few(SCORED)
        with _blanked(self.x, self._gaps(), scored.nodes):
            logits = self.learner.logits(scored.nodes, t=scored.t)
        right = correct_answers(self.model, earlier, len(self.learner.classes), scored, logits)
        return compared({name: {"accuracy": row} for name, row in right.items()})


class Gap(NamedTuple):
    """An attribute that is blank more often among the unlabelled nodes."""

    name: str
    columns: slice
    """Where it is among the features."""
    blank: Tensor
    """Its features when it is empty, or holds a placeholder such as "to do"."""
    rate: float
    """The share of labelled nodes that must lose it to be like the unlabelled ones."""


@contextmanager
def _blanked(x: Tensor, gaps: Sequence[Gap], nodes: Tensor, *, most: float = 1) -> Iterator[None]:
    """Within the block, `nodes` lack each attribute at its rate, or at `most` if that is lower."""
    rows = x[nodes]
    draws = integer_hash(nodes) / 2**31  # A node that lacks an attribute does so in every task.
    for gap in gaps:
        x[nodes[draws < min(gap.rate, most)], gap.columns] = gap.blank
    try:
        yield
    finally:
        x[nodes] = rows


def _excess(labelled: Tensor, unlabelled: Tensor) -> tuple[Tensor, float]:
    """The blank [W] of one attribute and its rate, from the features [n, W] of both groups."""
    empty = torch.zeros_like(unlabelled[0])
    blanks = [empty]
    if len(filled := unlabelled[unlabelled.any(dim=1)]):
        spread = torch.arange(2, len(empty) + 2, device=empty.device).log()
        blanks.append(filled[(filled * spread).sum(dim=1).mode().indices])
    rates = []
    for blank in blanks:
        same = [(rows == blank).all(dim=1).float() for rows in (labelled, unlabelled)]
        before, after = (float(matches.mean()) for matches in same)
        variance = float(torch.cat(same).var()) * (1 / len(labelled) + 1 / len(unlabelled))
        # A real value may be commoner too, where the two groups differ in their classes.
        is_blank = blank is empty or before < 0.1 * after or after > 0.95
        is_clear = after - before > _STANDARD_ERRORS * variance**0.5
        rates.append((after - before) / (1 - before) if is_blank and is_clear else 0)
    return blanks[rates.index(max(rates))], min(sum(rates), 1)
