"""The adapter for memory models in the shape of PyG's TGN example."""

from typing import Any

import torch
from torch import Tensor, nn
from torch_geometric.data import TemporalData

from tgplug.adapters.decoder import LinkPredictor
from tgplug.adapters.memory import MemoryUpdater
from tgplug.adapters.message_passing import Call, MessagePassingModel
from tgplug.adapters.take_over import take_over_state
from tgplug.adapters.tgn_state import TGNState
from tgplug.core import TemporalModel
from tgplug.core.features import NodeFeatures
from tgplug.core.history_model import float_like
from tgplug.errors import EventError, ModelError
from tgplug.graph.clock import Clock
from tgplug.graph.events import Events
from tgplug.graph.subgraph import sample_subgraph


def from_tgn(
    memory: nn.Module,
    gnn: nn.Module,
    link_pred: LinkPredictor | None = None,
    neighbor_loader: Any = None,
    *,
    x: Tensor | nn.Embedding | None = None,
    history: TemporalData | None = None,
    take_over: bool = False,
    call: Call | None = None,
    time_origin: int | float = 0,
    time_unit: int | float = 1,
) -> TemporalModel:
    """Bring a TGN in the shape of PyG's example, or TGB's copy of it, under the model contract.

    The weighted modules are borrowed, so training the result trains them. Memory, messages and
    neighbours are kept by the result; those inside `memory` and `neighbor_loader` are left alone.

    Args:
        memory: A `TGNMemory`, with any message module and aggregator.
        gnn: Called as `gnn(z, last_update, edge_index, t, msg)`, and with any further arguments
            that `from_gnn` knows by name, such as `edge_type`.
        link_pred: Scores `(z_src, z_dst)`. Without it, the dot product does.
        neighbor_loader: Its `size` is the number of neighbours; 10 without it.
        x: Node features [N, F] or learned ids. They are concatenated to the memory, or added to
            it if `gnn` takes only the memory's width and F equals that.
        history: Events to replay under the present weights, which adopts a trained model.
        take_over: Copy the memory and the neighbours that your loop has built from `history`,
            instead of replaying it. The first scores then equal your loop's.
        call: `call(gnn, z, last_update, edge_index, t, msg)`, for another signature.
        time_origin: The time at which the stream starts, such as `data.t[0]`.
        time_unit: How much time counts as 1, such as 3600 for hours from seconds.

    Returns:
        The model, ready for any plug-in.

    Raises:
        ModelError: If `memory` has state logic of its own, or `gnn` cannot be called so.

    Example:
        >>> from torch_geometric.nn.models.tgn import IdentityMessage, LastAggregator, TGNMemory
        >>> memory = TGNMemory(4, 1, 8, 8, IdentityMessage(1, 8, 8), LastAggregator())
        >>> events = TemporalData(*torch.tensor([[0, 0], [2, 3], [10, 20]]))
        >>> no_edges = lambda gnn, z, *_: gnn(z)
        >>> model = from_tgn(memory, nn.Linear(8, 8), call=no_edges, history=events)
        >>> model.embed([0, 1]).shape
        torch.Size([2, 8])
    """
    features = None if x is None else NodeFeatures(x)
    model = TGNModel(memory, gnn, link_pred, features, call, Clock.of(time_origin, time_unit))
    if neighbor_loader is not None:
        if not isinstance(getattr(neighbor_loader, "size", None), int):
            raise ModelError("neighbor_loader must have a `size`, as LastNeighborLoader has.")
        model.num_neighbors = neighbor_loader.size
    if take_over:
        take_over_state(model, memory, neighbor_loader, history)
    elif history is not None:
        model.observe(history)
    return model


class TGNModel(MessagePassingModel):
    """Reads always apply the pending messages, as the stock loop does in train mode."""

    looks_back = False
    saved_settings = ("chunk_size", "num_neighbors")
    num_neighbors = 10
    chunk_size = 200
    """How many events move the memory at a time."""

    def __init__(
        self,
        memory: Any,
        gnn: nn.Module,
        link_pred: LinkPredictor | None,
        features: NodeFeatures | None,
        call: Call | None,
        clock: Clock,
    ) -> None:
        updater = MemoryUpdater(memory)
        like, num_nodes = float_like(updater), int(memory.num_nodes)
        if features is not None:
            if len(features.weight) < num_nodes:
                rows = len(features.weight)
                raise EventError(f"`x` has {rows} rows, but the memory has {num_nodes} nodes.")
            features, num_nodes = features.to(like.device), len(features.weight)
        super().__init__(
            num_nodes,
            gnn,
            link_pred,
            features=features,
            call=call,
            usual=("z", "last_update", "edge_index", "t", "msg"),
            like=like,
            clock=clock,
        )
        self.updater = updater
        self.state = TGNState(self)
        self.add_state("", self.state)  # Without a name, as in checkpoints of format 1.
        self._adds_features = features is not None and self._must_add(features.weight.size(1))

    def _must_add(self, width: int) -> bool:
        dim, t = self.updater.dim, self.history.now()
        z = self._like.new_zeros(2, dim + width)
        refusal = self._gnn_refusal(self.updater.msg_dim, z=z, last_update=t.expand(2), t=t)
        if refusal is not None and width != dim:
            raise ModelError(
                f"With `x`, gnn must take {dim + width} input channels ({dim} of memory and "
                f"{width} of features), but it failed on them: {refusal}"
            ) from refusal
        return refusal is not None

    def _canonical_times(self, t: Tensor) -> Tensor:
        now = self.history.now()
        if not len(self.history):
            return now
        at_newest = t <= self.history["t"][-1]
        if len(t) > 1 and not at_newest.any():
            return now
        return torch.where(at_newest, self.history["t"][-1], now)

    def _encode(self, nodes: Tensor, t: Tensor) -> list[Tensor]:
        hidden = t < self.history.now()
        count = int(hidden.sum())
        if count in (0, len(nodes)):
            return self._encode_at(nodes, t, hide=count > 0)
        order = hidden.argsort(stable=True)
        shown, tied = order.split([len(nodes) - count, count])
        parts = zip(
            self._encode_at(nodes[shown], t[shown], hide=False),
            self._encode_at(nodes[tied], t[tied], hide=True),
            strict=True,
        )
        return [torch.cat(part)[order.argsort()] for part in parts]

    def _encode_at(self, nodes: Tensor, t: Tensor, *, hide: bool) -> list[Tensor]:
        size, index = self.num_neighbors, self.state.neighbor_index
        graph = sample_subgraph(self.history, nodes, t, hops=1, size=size, index=index)
        n_id, row = graph.n_id.unique(return_inverse=True)
        z, last_update, _ = self.state.updated(n_id, hide=hide)
        if self.features is not None:
            x = self.features(n_id).to(z.dtype)
            z = z + x if self._adds_features else torch.cat([z, x], dim=1)
        z = z.index_select(0, row)
        out = self._run_gnn(
            graph,
            self.edge_features(graph.e_id),
            z=z,
            last_update=self.clock.elapsed(last_update[row]),
            t=self.clock.elapsed(self.history["t"][graph.e_id]),
        )
        return [z[: len(nodes)], out[: len(nodes)]]

    def _takes_msg(self, width: int) -> bool:
        return width == self.updater.msg_dim

    def _blank_width(self) -> int:
        return self.updater.msg_dim

    def _try_out(self, events: Events) -> None:
        if (msg_width := events.msg.size(1)) not in (0, self.updater.msg_dim):
            expected = f"the memory takes {self.updater.msg_dim}"
            raise EventError(f"`msg` has {msg_width} features from row 0 on; {expected}.")
        super()._try_out(events)

    def settings(self) -> dict[str, Any]:
        # An aggregator has no weights by which a checkpoint of another model would be noticed.
        return super().settings() | {"aggregator": type(self.updater.aggr_module).__name__}
