"""Runs a user's GNN on a sampled subgraph: all of `from_gnn`, and the base of `from_tgn`."""

import inspect
import warnings
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor, nn
from torch_geometric.data import TemporalData

from tgplug._common import mode, require_count, seeded
from tgplug.adapters.encoder_model import EncoderModel, LinkPredictor
from tgplug.core import State, TemporalModel
from tgplug.core.features import FeatureScale, NodeFeatures
from tgplug.errors import EventError, ModelError
from tgplug.graph import Clock, Events
from tgplug.graph.dedup import Subgraph, sample_subgraph

_ABOUT_EDGES = ("n_id", "e_id", "outgoing")
_NAMED = ("edge_type", *_ABOUT_EDGES)
_Arguments = tuple[list[str], dict[str, bool]]
Call = Callable[..., Tensor]
Relay = Callable[[Subgraph, Tensor], tuple[Tensor, Tensor]]
"""From a subgraph and its rows' inputs [N, F] to some edges [M] and what they send instead."""


def from_gnn(
    gnn: nn.Module,
    link_pred: LinkPredictor | None = None,
    *,
    x: Tensor | nn.Embedding,
    num_layers: int = 2,
    num_neighbors: int = 16,
    layers: Sequence[str | nn.Module] | None = None,
    refresh: int = 1,
    history: TemporalData | None = None,
    call: Call | None = None,
    time_origin: int | float = 0,
    time_unit: int | float = 1,
) -> TemporalModel:
    """Bring a stateless message-passing model, such as a TGAT, under the model contract.

    tgplug samples the temporal subgraph and calls `gnn(x, edge_index, rel_t, msg)`: features
    [N, F], edges [2, E] from neighbour to centre, each edge's age [E] in `time_unit`, and its
    features [E, M]. An argument named `edge_type`, `n_id`, `e_id`, `outgoing`, or after any other
    attribute of the events, gets that. The modules are borrowed: training the result trains them.

    Args:
        gnn: Returns one embedding per row of `x`. Only the first `num_roots` are used, so a `gnn`
            with that optional argument may leave out the rest.
        link_pred: Scores `(z_src, z_dst)`. Without it, the dot product does.
        x: Node features [N, F], or an `nn.Embedding` of learned ids.
        num_layers: Hops to sample.
        num_neighbors: Newest earlier events to sample per node and hop.
        layers: Submodules of `gnn`, or their names, whose outputs `LTDOLoss` compares.
        refresh: Embeddings follow the stream only every this many events, so that nearby
            queries share them. A few hundred makes ranking after every event affordable.
        history: Events to observe at once.
        call: `call(gnn, x, edge_index, rel_t, msg)`, for a `gnn` with another signature.
        time_origin: The time at which the stream starts.
        time_unit: How much time counts as 1, such as 3600 for hours from seconds.

    Returns:
        The model, ready for any plug-in.

    Raises:
        ModelError: If `gnn` cannot be called so, or `layers` names no part of it.

    Example:
        >>> from torch_geometric.nn import RGCNConv
        >>> src, dst, t, kind = torch.tensor([[0, 0], [2, 3], [10, 20], [0, 1]])
        >>> events = TemporalData(src=src, dst=dst, t=t, edge_type=kind)
        >>> model = from_gnn(RGCNConv(8, 8, 2), x=nn.Embedding(4, 8), num_layers=1, history=events)
        >>> model.score([0, 1], [2, 3]).shape
        torch.Size([2])
    """
    require_count("num_layers", num_layers)
    require_count("num_neighbors", num_neighbors)
    require_count("refresh", refresh)
    model = GNNModel(gnn, link_pred, x, call=call, clock=Clock(time_origin, time_unit))
    model.num_layers = int(num_layers)
    model.num_neighbors = int(num_neighbors)
    model.refresh = int(refresh)
    model.layer_names = [_name_within(gnn, layer) for layer in layers or ()]
    if history is not None:
        model.observe(history)
    return model


def _name_within(gnn: nn.Module, layer: str | nn.Module) -> str:
    for name, module in gnn.named_modules():
        if layer is module or layer == name:
            return name
    children = ", ".join(name for name, _ in gnn.named_children())
    raise ModelError(f"layers names {layer!r}, which is no part of gnn. Its parts are: {children}.")


def _arguments(gnn: nn.Module, call: Call | None, usual: Sequence[str]) -> _Arguments:
    """What goes in each position; then each further argument, and whether it is required.

    The `usual` inputs go by position, whatever the GNN calls them, and any others by name. A GNN
    that takes fewer inputs, or one such as `edge_type` in a usual place, gets all it can by name.
    That is how `SAGEConv` and `RGCNConv` work as they stand.
    """
    if not isinstance(gnn, nn.Module):
        raise ModelError(f"gnn must be a torch.nn.Module, not {type(gnn).__name__}.")
    found = inspect.signature(gnn.forward if call is None else call).parameters.values()
    own = [p for p in list(found)[call is not None :] if p.kind is not p.VAR_KEYWORD]
    placed = [p.name for p in own if p.kind < p.VAR_POSITIONAL][: len(usual)]
    places = list(usual)
    is_short = len(placed) < len(usual) and all(p.kind is not p.VAR_POSITIONAL for p in own)
    if set(placed) & set(_NAMED) or (is_short and "edge_index" in placed):
        known = (*usual, *_NAMED, "edge_attr")
        optional = [p.name for p in own if p.default is not p.empty and p.name not in known]
        placed = list(takewhile(lambda name: name not in optional, placed))
        places = [n if n in known else u for n, u in zip(placed, usual, strict=False)]
    elif is_short:
        listed = ", ".join(usual)
        subject = f"gnn cannot be called as gnn({listed})" if call is None else "call does not fit"
        raise ModelError(f"{subject}. Pass call=lambda gnn, {listed}: gnn(...).")
    further = [p for p in own if p.name not in placed and p.kind is not p.VAR_POSITIONAL]
    return places, {p.name: p.default is p.empty for p in further}


class MessagePassingModel(EncoderModel):
    """A user's `gnn`, whose `usual` arguments end in `msg`."""

    usual: tuple[str, ...]
    relay: Relay | None = None
    feature_scale: FeatureScale | None = None
    """Only the built-in models have one: a user's model reads features as it was trained to."""
    hides_dislikes = False
    """Whether events with a weight of 0 or less carry no message, as in the built-in models."""
    _msg_width: int | None = None
    _misfit_width: int | None = None
    """What trial runs found that `gnn` takes and refuses, so that no later pass tries again."""

    def __init__(self, gnn: nn.Module, *parts: Any, call: Call | None, clock: Clock) -> None:
        self._places, self._keywords = _arguments(gnn, call, self.usual)
        self._names = [*self._places, *self._keywords]
        super().__init__(gnn, *parts)
        self.clock = clock
        self._call = call
        self._examples: dict[str, Tensor] = {}
        """One row of each attribute, which gives its shape while the history is empty."""

    def validate(self, data: TemporalData | Events) -> Events:
        events = super().validate(data)
        if len(events) and not len(self.history):
            self._try_out(events)
        used = (*self.query_attributes, *self.history.read_by_others)
        for name in ("edge_type", "edge_attr"):
            if name not in events.attributes or name in (*self._names, *used):
                continue
            is_msg = name == "edge_attr" and not events.msg.size(1)
            if not (is_msg and self._takes_msg(events.attributes[name][0].numel())):
                warnings.warn(
                    f"The events' `{name}` is kept in the history, but the model does not use it. "
                    f"Give gnn an argument named `{name}`.",
                    stacklevel=2,
                )
        return events

    def _try_out(self, events: Events) -> None:
        """Refuse first events that do not fit `gnn`, and give lazy layers their weights."""
        given = (*self.usual, *_ABOUT_EDGES, *events.attributes, "edge_attr")
        width = events.msg.size(1)
        for name in self._names:
            is_packed = name == self._places[-1] and width > 0
            if name not in given and self._keywords.get(name, not is_packed):
                raise EventError(
                    f"gnn takes `{name}`, which the events lack. Pass TemporalData({name}=...)."
                )
        self._examples = {name: rows[:1].clone() for name, rows in events.attributes.items()}
        self._misfit_width = None
        if width and (cause := self._refusal_of(width)):
            raise EventError(f"`msg` has {width} features from row 0 on, and {cause}")
        self._msg_width = width or self._msg_width
        if any(map(nn.parameter.is_lazy, self.parameters())):
            query = {k: v for k, v in self._examples.items() if k in self.query_attributes}
            with torch.no_grad(), seeded(self.device, "trial"), mode(self, training=False):
                self.score([0], [0], **query)

    @abstractmethod
    def _refusal_of(self, msg_width: int) -> str | None:
        """Why edge features of this width do not fit, if they do not."""

    def _takes_msg(self, width: int) -> bool:
        if width not in (self._msg_width, self._misfit_width):
            if self._refusal_of(width):
                self._misfit_width = width
            else:
                self._msg_width = width
        return self._msg_width == width

    def _blank_width(self) -> int:
        """How many zeros `gnn` wants per edge while the events have no features that fit."""
        # Found on first use, since `validate` sees neither a loaded history nor an empty one.
        if self._msg_width is None:
            weights = (p for p in self.gnn.parameters() if not nn.parameter.is_lazy(p))
            widest = max((p.size(-1) for p in weights if p.dim()), default=0)
            # If none fits, the real call shows the user their own error.
            self._msg_width = next((w for w in range(widest + 1) if not self._refusal_of(w)), 0)
        return self._msg_width

    def _run_gnn(self, graph: Subgraph, msg: Tensor, **usual: Any) -> Tensor:
        """`gnn` on `graph`, whose `edge_features` are `msg`."""
        if self.relay is not None:
            graph = self._relayed(graph, usual, *self.relay(graph, usual[self.usual[0]]))
        inputs = usual | {"e_id": graph.e_id + self.history.forgotten}
        for name, column in self.history.attributes.items():
            if name in self._names:
                rows = column.index_select(0, graph.e_id)
                inputs[name] = rows.to(self.dtype) if rows.is_floating_point() else rows
        return self._call_gnn(inputs, graph, msg)

    def _relayed(self, graph: Subgraph, usual: State, edges: Tensor, sent: Tensor) -> Subgraph:
        """Each of `edges` gets a new row in `graph` and `usual` to come from: rows are shared."""
        senders = graph.edge_index[0, edges]
        edge_index = graph.edge_index.clone()
        edge_index[0, edges] = len(graph.n_id) + torch.arange(len(edges), device=self.device)
        name = self.usual[0]
        usual[name] = torch.cat([usual[name], sent.to(usual[name])])
        if "last_update" in usual:
            usual["last_update"] = torch.cat([usual["last_update"], usual["last_update"][senders]])
        n_id = torch.cat([graph.n_id, graph.n_id[senders]])
        return graph._replace(n_id=n_id, edge_index=edge_index)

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

    @property
    def neighbor_index(self) -> str:
        return "wanted all" if self.hides_dislikes and self.history.weight is not None else "all"

    def settings(self) -> dict[str, Any]:
        scale = self.feature_scale and self.feature_scale.rows
        return super().settings() | {"feature_scale": scale, "hides_dislikes": self.hides_dislikes}

    def configure(self, settings: Mapping[str, Any]) -> None:
        super().configure(settings)
        self.hides_dislikes = settings["hides_dislikes"]
        rows = settings["feature_scale"]
        self.feature_scale = None if rows is None else FeatureScale(rows)

    def _call_gnn(self, inputs: Mapping[str, Tensor], graph: Subgraph, msg: Tensor) -> Tensor:
        known = {name: getattr(graph, name) for name in ("edge_index", *_ABOUT_EDGES)}
        known |= {"msg": msg, **inputs}
        for name in self._names - known.keys():
            example = self._examples.get(name, self.history.attributes.get(name))
            if example is not None:
                known[name] = example.new_zeros(len(msg), *example.shape[1:]).to(self.device)
            elif self._keywords.get(name, True):
                # Either nothing was observed yet, or the user packed it into `msg`.
                is_msg = name == "edge_attr" or self.history["msg"].size(1)
                known[name] = msg if is_msg else graph.e_id.new_zeros(len(msg))
        run = self.gnn if self._call is None else partial(self._call, self.gnn)
        keywords = {name: known[name] for name in self._keywords if name in known}
        return run(*(known[name] for name in self._places), **keywords)

    def _gnn_refusal(self, msg_width: int, **usual: Tensor) -> Exception | None:
        """What `gnn` raises on one edge between two rows. This also gives lazy layers weights."""
        ids = torch.arange(2, device=self.device)
        graph = Subgraph(ids * 0, ids.flip(0).view(2, 1), ids[:1], ids[:1], ids[:1].bool())
        try:
            with torch.no_grad(), seeded(self.device, "trial"), mode(self, training=False):
                self._call_gnn(usual, graph, self._like.new_zeros(1, msg_width))
        except (RuntimeError, AssertionError) as error:
            return error
        return None


class GNNModel(MessagePassingModel):
    usual = ("x", "edge_index", "rel_t", "msg")
    saved_settings = ("num_layers", "num_neighbors", "refresh")
    features: NodeFeatures
    num_layers: int
    num_neighbors: int
    layer_names: list[str]
    refresh: int

    def _canonical_times(self, t: Tensor) -> Tensor:
        if self.refresh == 1 or not len(self.history):
            return t
        seen = self.history.bound(t)
        last = seen - 1 - (seen - 1 + self.history.forgotten) % self.refresh
        times = self.history["t"]
        return torch.where(seen > 0, times[last.clamp(min=0)], times[0])

    def encode(self, nodes: Tensor, t: Tensor) -> list[Tensor]:
        shape = {"hops": self.num_layers, "size": self.num_neighbors}
        graph = sample_subgraph(self.history, nodes, t, index=self.neighbor_index, **shape)
        x = self.features(graph.n_id).to(self.dtype)
        then = self.history["t"].index_select(0, graph.e_id)
        rel_t = self.clock.gap(graph.t, then).to(self.dtype)
        msg = self.edge_features(graph.e_id)
        inner: list[Tensor] = []
        with ExitStack() as hooks:
            for layer in map(self.gnn.get_submodule, self.layer_names):
                hooks.enter_context(layer.register_forward_hook(lambda *io: inner.append(io[2])))
            z = self._run_gnn(graph, msg, x=x, rel_t=rel_t, num_roots=len(nodes))
        if inner and inner[-1] is z:
            inner.pop()
        return [depth[: len(nodes)] for depth in (x, *inner, z)]

    def _refusal_of(self, msg_width: int) -> str | None:
        x = self._like.new_zeros(2, self.features.weight.size(1))
        error = self._gnn_refusal(msg_width, x=x, rel_t=x.new_ones(1))
        return None if error is None else f"gnn failed on them: {error}"
