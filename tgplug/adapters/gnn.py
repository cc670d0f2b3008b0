"""The adapter for stateless message-passing models, such as a TGAT."""

from collections.abc import Sequence
from contextlib import ExitStack

import torch
from torch import Tensor, nn
from torch_geometric.data import TemporalData

from tgplug._common import require_count
from tgplug.adapters.encoder_model import LinkPredictor
from tgplug.adapters.message_passing import Call, MessagePassingModel
from tgplug.core.contract import TemporalModel
from tgplug.core.features import NodeFeatures
from tgplug.errors import ModelError
from tgplug.graph.clock import Clock
from tgplug.graph.subgraph import sample_subgraph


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
    model = GNNModel(gnn, link_pred, x, call=call, clock=Clock.of(time_origin, time_unit))
    model.num_layers = int(num_layers)
    model.num_neighbors = int(num_neighbors)
    model.refresh = int(refresh)
    model.layer_names = [_name_within(gnn, layer) for layer in layers or ()]
    if history is not None:
        model.observe(history)
    return model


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
        rel_t = self.clock.gap(graph.t, self.history["t"][graph.e_id]).to(self.dtype)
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


def _name_within(gnn: nn.Module, layer: str | nn.Module) -> str:
    for name, module in gnn.named_modules():
        if layer is module or layer == name:
            return name
    children = ", ".join(name for name, _ in gnn.named_children())
    raise ModelError(f"layers names {layer!r}, which is no part of gnn. Its parts are: {children}.")
