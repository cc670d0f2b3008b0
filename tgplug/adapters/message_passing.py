"""What `from_gnn` and `from_tgn` share: running a user's GNN on a sampled subgraph."""

import inspect
import warnings
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor, nn
from torch_geometric.data import TemporalData

from tgplug._common import mode, seeded
from tgplug.adapters.encoder_model import EncoderModel
from tgplug.core.features import FeatureScale
from tgplug.errors import EventError, ModelError
from tgplug.graph.events import Events
from tgplug.graph.subgraph import Subgraph

_ABOUT_EDGES = ("n_id", "e_id", "outgoing")
_NAMED = ("edge_type", *_ABOUT_EDGES)
Call = Callable[..., Tensor]
Relay = Callable[[Subgraph, Tensor], tuple[Tensor, Tensor]]
"""From a subgraph and its rows' inputs [N, F] to some edges [M] and what they send instead."""


class GNNArguments:
    """The `usual` inputs go by position, whatever the GNN calls them, and any others by name.

    A GNN that takes fewer inputs, or one such as `edge_type` in a usual place, gets all it can by
    name. That is how `SAGEConv` and `RGCNConv` work as they stand.
    """

    def __init__(
        self, gnn: nn.Module, call: Callable[..., Tensor] | None, usual: Sequence[str]
    ) -> None:
        if not isinstance(gnn, nn.Module):
            raise ModelError(f"gnn must be a torch.nn.Module, not {type(gnn).__name__}.")
        found = inspect.signature(gnn.forward if call is None else call).parameters.values()
        own = [p for p in list(found)[call is not None :] if p.kind is not p.VAR_KEYWORD]
        placed = [p.name for p in own if p.kind < p.VAR_POSITIONAL][: len(usual)]
        takes_any = any(p.kind is p.VAR_POSITIONAL for p in own)
        self.places = list(usual)
        """What goes in each position."""
        is_short = len(placed) < len(usual) and not takes_any
        if set(placed) & set(_NAMED) or (is_short and "edge_index" in placed):
            known = (*usual, *_NAMED, "edge_attr")
            optional = [p.name for p in own if p.default is not p.empty and p.name not in known]
            placed = list(takewhile(lambda name: name not in optional, placed))
            self.places = [n if n in known else u for n, u in zip(placed, usual, strict=False)]
        elif is_short:
            listed = ", ".join(usual)
            subject = (
                f"gnn cannot be called as gnn({listed})" if call is None else "call does not fit"
            )
            raise ModelError(f"{subject}. Pass call=lambda gnn, {listed}: gnn(...).")
        further = [p for p in own if p.name not in placed and p.kind is not p.VAR_POSITIONAL]
        self.keywords = {p.name: p.default is p.empty for p in further}
        """Each further argument, and whether it is required."""

    @property
    def names(self) -> list[str]:
        return [*self.places, *self.keywords]

    def bind(self, inputs: Mapping[str, Tensor]) -> tuple[list[Tensor], dict[str, Tensor]]:
        """Positional and keyword arguments out of `inputs`, which holds all that are required."""
        keywords = {name: inputs[name] for name in self.keywords if name in inputs}
        return [inputs[name] for name in self.places], keywords


class MessagePassingModel(EncoderModel):
    """A user's `gnn`, whose `usual` arguments end in `msg`."""

    usual: tuple[str, ...]
    relay: Relay | None = None
    feature_scale: FeatureScale | None = None
    """Only the built-in models have one: a user's model reads features as it was trained to."""

    def __init__(self, gnn: nn.Module, *parts: Any, call: Call | None, **options: Any) -> None:
        self._arguments = GNNArguments(gnn, call, self.usual)
        super().__init__(gnn, *parts, **options)
        self._call = call
        self._examples: dict[str, Tensor] = {}
        """One row of each attribute, which gives its shape while the history is empty."""

    def validate(self, data: TemporalData | Events) -> Events:
        events = super().validate(data)
        if len(events) and not len(self.history):
            self._require_attributes(events)
            self._examples = {name: rows[:1].clone() for name, rows in events.attributes.items()}
            self._try_out(events)
        for name in ("edge_type", "edge_attr"):
            if name in events.attributes and not self._uses(name, events):
                warnings.warn(
                    f"The events' `{name}` is kept in the history, but the model does not use it. "
                    f"Give gnn an argument named `{name}`.",
                    stacklevel=2,
                )
        return events

    def _uses(self, name: str, events: Events) -> bool:
        if name in (*self._arguments.names, *self.query_attributes):
            return True
        stands_in = name == "edge_attr" and not events.msg.size(1)
        return stands_in and self._takes_msg(events.attributes[name][0].numel())

    def _require_attributes(self, events: Events) -> None:
        arguments = self._arguments
        given = (*self.usual, *_ABOUT_EDGES, *events.attributes, "edge_attr")
        for name in arguments.names:
            is_packed = name == arguments.places[-1] and events.msg.size(1) > 0
            if name not in given and arguments.keywords.get(name, not is_packed):
                raise EventError(
                    f"gnn takes `{name}`, which the events lack. Pass TemporalData({name}=...)."
                )

    @abstractmethod
    def _takes_msg(self, width: int) -> bool:
        """Whether edge features of this `width` fit."""

    @abstractmethod
    def _blank_width(self) -> int:
        """How many zeros `gnn` wants per edge while the events have no features that fit."""

    def _try_out(self, events: Events) -> None:
        """Refuse features of the wrong width, and give lazy layers their weights."""
        if any(map(nn.parameter.is_lazy, self.parameters())):
            query = {k: v for k, v in self._examples.items() if k in self.query_attributes}
            with torch.no_grad(), seeded(self.device, "trial"), mode(self, training=False):
                self.score([0], [0], **query)

    def _run_gnn(self, graph: Subgraph, msg: Tensor, **usual: Any) -> Tensor:
        """`gnn` on `graph`, whose `edge_features` are `msg`."""
        if self.relay is not None:
            graph, usual = self._relayed(self.relay, graph, usual)
        e_id = graph.e_id
        stored = self.history.attributes
        wanted = stored.keys() & self._arguments.names
        picked = {name: stored[name].index_select(0, e_id) for name in wanted}
        attributes = {
            k: v.to(self.dtype) if v.is_floating_point() else v for k, v in picked.items()
        }
        about = {"n_id": graph.n_id, "e_id": e_id + self.history.forgotten}
        return self._call_gnn({**usual, **about, **attributes}, graph, msg)

    def _relayed(
        self, relay: Relay, graph: Subgraph, usual: dict[str, Tensor]
    ) -> tuple[Subgraph, dict[str, Tensor]]:
        """Each edge that `relay` names gets a new row to come from, since rows are shared."""
        name = self.usual[0]
        edges, sent = relay(graph, usual[name])
        senders = graph.edge_index[0, edges]
        edge_index = graph.edge_index.clone()
        edge_index[0, edges] = len(graph.n_id) + torch.arange(len(edges), device=self.device)
        added = {name: sent.to(usual[name])}
        if "last_update" in usual:
            added["last_update"] = usual["last_update"][senders]
        n_id = torch.cat([graph.n_id, graph.n_id[senders]])
        longer = {key: torch.cat([usual[key], rows]) for key, rows in added.items()}
        return graph._replace(n_id=n_id, edge_index=edge_index), usual | longer

    def edge_features(self, e_id: Tensor) -> Tensor:
        """The `msg` [E, F] of events; failing that their `edge_attr`, or else zeros."""
        stored = self.history["msg"]
        if not stored.size(1):
            stored = self.history.attributes.get("edge_attr", stored)
            stored = stored.reshape(len(stored), stored.shape[1:].numel())
            if not stored.size(1) or not self._takes_msg(stored.size(1)):
                return self._like.new_zeros(len(e_id), self._blank_width())
        rows = stored.index_select(0, e_id)
        return (rows if self.feature_scale is None else self.feature_scale(rows)).to(self.dtype)

    def settings(self) -> dict[str, Any]:
        return super().settings() | {
            "feature_scale": self.feature_scale and self.feature_scale.rows
        }

    def configure(self, settings: Mapping[str, Any]) -> None:
        super().configure(settings)
        rows = settings["feature_scale"]
        self.feature_scale = None if rows is None else FeatureScale(rows)

    def _call_gnn(self, inputs: Mapping[str, Tensor], graph: Subgraph, msg: Tensor) -> Tensor:
        known = {"edge_index": graph.edge_index, "outgoing": graph.outgoing, "msg": msg, **inputs}
        for name in set(self._arguments.names) - known.keys():
            example = self._examples.get(name, self.history.attributes.get(name))
            if example is not None:
                known[name] = example.new_zeros(len(msg), *example.shape[1:]).to(self.device)
            elif self._arguments.keywords.get(name, True):
                # Either nothing was observed yet, or the user packed it into `msg`.
                is_msg = name == "edge_attr" or self.history["msg"].size(1)
                known[name] = msg if is_msg else graph.e_id.new_zeros(len(msg))
        args, keywords = self._arguments.bind(known)
        if self._call is None:
            return self.gnn(*args, **keywords)
        return self._call(self.gnn, *args, **keywords)

    def _gnn_refusal(self, msg_width: int, **usual: Tensor) -> Exception | None:
        """What `gnn` raises on one edge between two rows. This also gives lazy layers weights."""
        ids = torch.arange(2, device=self.device)
        graph = Subgraph(ids * 0, ids.flip(0).view(2, 1), ids[:1], ids[:1], ids[:1].bool())
        inputs = {**usual, "n_id": graph.n_id, "e_id": graph.e_id}
        try:
            with torch.no_grad(), seeded(self.device, "trial"), mode(self, training=False):
                self._call_gnn(inputs, graph, self._like.new_zeros(1, msg_width))
        except (RuntimeError, AssertionError) as error:
            return error
        return None
