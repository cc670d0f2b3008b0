"""The adapters for models that sample their own neighbours: any encoder, DyGLib's and TGM's.

tgplug's history stands in for those libraries' samplers. DyGLib's models keep the whole graph in a
sampler and two tables. TGM's are handed both ends' neighbours.
"""

import copy
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from torch_geometric.data import TemporalData

from tgplug._common import require_count
from tgplug.adapters import encoder_model
from tgplug.adapters.encoder_model import BorrowingModel, EncoderModel, LinkPredictor
from tgplug.core import TemporalModel
from tgplug.errors import EventError, ModelError
from tgplug.graph import Events, History
from tgplug.graph.ragged import where_set

# Such a model lays out all of each row's neighbours, so its memory grows quickly with the rows.
_ROWS_AT_ONCE = 256
# Such models are trained event by event against one negative. Updates that switch to another
# objective, or take larger steps, undo what they have learned.
_DEFAULTS = {"loss": "bce", "advance": "event", "lr": 1e-4}
_BY_NODE = "compute_node_temporal_embeddings"
_BY_PAIR = "compute_src_dst_node_temporal_embeddings"
_PADDING = -1


def from_encoder(
    encoder: nn.Module,
    link_pred: LinkPredictor | None = None,
    *,
    call: Callable[..., Any] | None = None,
    pairs: bool = False,
    x: Tensor | nn.Embedding | None = None,
    history: TemporalData | None = None,
) -> TemporalModel:
    """Bring a model that samples its own neighbours under the model contract.

    tgplug calls `encoder(nodes [B], t [B])` for embeddings [B, D], once for each distinct node and
    time. They must depend only on events strictly before `t`. If the encoder has an argument named
    `history`, it gets the observed events as a `History` to sample from. The modules are borrowed,
    so training the result trains them, by default event by event with one negative (Eq. 7).

    Args:
        encoder: Embeds nodes at times.
        link_pred: Scores `(z_src, z_dst)`. Without it, the dot product does.
        call: `call(encoder, nodes, t)`, for an encoder with another signature.
        pairs: The two ends are embedded together: `encoder(src, dst, t)` gives `(z_src, z_dst)`.
        x: Node features [N, F] or learned ids, for an encoder with an argument named `x`. It gets
            a function from ids to rows, and the table grows with new nodes.
        history: Events to observe at once.

    Returns:
        The model, ready for any plug-in.

    Raises:
        ModelError: If `encoder` is no module, or needs an argument that tgplug cannot give.

    Example:
        >>> class MeanOfPartners(nn.Module):
        ...     def forward(self, nodes, t, history, x):
        ...         near = history.neighbors(nodes, t, 5)
        ...         return x(nodes) + (x(near.n_id) * near.mask.unsqueeze(-1)).mean(1)
        >>> events = TemporalData(*torch.tensor([[0, 0], [2, 3], [10, 20]]))
        >>> model = from_encoder(MeanOfPartners(), x=torch.eye(4), history=events)
        >>> model.embed([0])
        tensor([[1.0000, 0.0000, 0.2000, 0.2000]])
    """
    if not isinstance(encoder, nn.Module):
        raise ModelError(f"encoder must be a torch.nn.Module, not {type(encoder).__name__}.")
    usual = ["src", "dst", "t"] if pairs else ["nodes", "t"]
    further = encoder_model.further_arguments(
        call or encoder, after=len(usual) + (call is not None)
    )
    offered = ("history",) if x is None else ("history", "x")
    if missing := [name for name, needed in further.items() if needed and name not in offered]:
        listed = ", ".join(usual)
        raise ModelError(
            f"The encoder needs `{missing[0]}` after ({listed}). Pass call=lambda encoder, "
            f"{listed}, history: ..., or x= for `x`, or pairs=True if it takes both ends."
        )
    if x is not None and "x" not in further:
        raise ModelError("`x` was given, but the encoder has no argument named `x`.")
    model = (PairModel if pairs else NodeModel)(encoder, link_pred, x)
    model.call = None if call is None else partial(call)  # Or a module would become a part.
    model.wanted = [name for name in offered if name in further]
    if history is not None:
        model.observe(history)
    return model


class _SamplingModel(BorrowingModel):
    call: Callable[..., Any] | None
    wanted: list[str]
    """The encoder's further arguments."""
    require: Callable[[Events], None] | None = None
    """Refuses events that the encoder cannot read."""

    def validate(self, data: TemporalData | Events) -> Events:
        events = super().validate(data)
        if self.require is not None:
            self.require(events)
        return events

    def run(self, *columns: Tensor) -> list[Any]:
        """Calls the user's encoder on a bounded number of rows at a time."""
        known = {"history": self.history, "x": self.features}
        run = self.gnn if self.call is None else partial(self.call, self.gnn)
        chunks = zip(*(column.contiguous().split(_ROWS_AT_ONCE) for column in columns), strict=True)
        return [run(*chunk, **{name: known[name] for name in self.wanted}) for chunk in chunks]


class NodeModel(_SamplingModel, EncoderModel):
    default_settings = _DEFAULTS | {"negatives": 128, "batch_size": 200}

    def encode(self, nodes: Tensor, t: Tensor) -> list[Tensor]:
        z = torch.cat(self.run(nodes, t))
        return [z] if self.features is None else [self.features(nodes).to(z.dtype), z]


class PairModel(_SamplingModel):
    default_settings = _DEFAULTS
    scores_pairs = True

    def score_rows(self, src: Tensor, dst: Tensor, t: Tensor, **query: Tensor) -> Tensor:
        grid = torch.broadcast_tensors(src.unsqueeze(1), dst, t.unsqueeze(1))
        ends = zip(*self.run(*(column.flatten() for column in grid)), strict=True)
        z_src, z_dst = map(torch.cat, ends)
        query = {name: values.repeat_interleave(dst.size(1), 0) for name, values in query.items()}
        return self.decoder(z_src, z_dst.unsqueeze(1), **query).view(grid[0].shape)


def from_dyglib(
    backbone: nn.Module,
    head: LinkPredictor | None = None,
    *,
    history: TemporalData | None = None,
    **options: Any,
) -> TemporalModel:
    """Bring DyGLib's TGAT, GraphMixer or DyGFormer, unedited, under the model contract.

    The weights are borrowed, so training the result trains them. The backbone's own sampler and
    edge table are left alone: it sees the newest of the observed events, with their `msg`. A node's
    id is its row in `node_raw_features`.

    Args:
        backbone: The first half of DyGLib's `nn.Sequential(backbone, link_predictor)`.
        head: The second half. Without it, the dot product scores.
        history: Events to observe at once.
        **options: What you pass to the backbone's `compute_` methods, such as `num_neighbors`.

    Returns:
        The model, ready for any plug-in.

    Raises:
        ModelError: For a backbone that has a memory or samples at random, or is not DyGLib's.
        EventError: If the events lack features that `edge_raw_features` has.

    Example:
        ```python
        model = tgplug.from_dyglib(backbone, link_predictor, history=events, num_neighbors=20)
        tgplug.OnlineMetaWrapper(model).update(new_events)
        ```
    """
    parts: Any = backbone
    name = type(backbone).__name__
    needed = (_BY_PAIR, "node_raw_features", "edge_raw_features")
    if missing := [part for part in needed if not hasattr(backbone, part)]:
        raise ModelError(
            f"Unlike DyGLib's backbones, {name} has no {missing[0]}. Use from_encoder."
        )
    if hasattr(backbone, "memory_bank") or hasattr(backbone, "walk_length"):
        raise ModelError(f"{name} has a memory or takes walks. Pass your loop to tgplug.from_step.")
    method = _BY_NODE if hasattr(backbone, _BY_NODE) else _BY_PAIR
    takes = inspect.signature(getattr(backbone, method)).parameters
    sampler = getattr(backbone, "neighbor_sampler", None)
    strategy = getattr(sampler, "sample_neighbor_strategy", "recent")
    if strategy != "recent" and "num_neighbors" in takes:  # DyGFormer never samples.
        raise ModelError(
            f"{name} samples {strategy} neighbours, and would get the most recent ones. To keep "
            "its sampler, pass your loop to tgplug.from_step. To change over, first set "
            'backbone.neighbor_sampler.sample_neighbor_strategy = "recent".'
        )
    for argument, own in (("current_layer_num", "num_layers"), ("num_neighbors", "num_tokens")):
        if argument in takes and hasattr(backbone, own):
            options.setdefault(argument, getattr(backbone, own))
    if unknown := options.keys() - takes.keys():
        raise ModelError(f"{name} takes no option `{unknown.pop()}`.")
    call = partial(_run_dyglib, method, options)
    x = parts.node_raw_features
    model: Any = from_encoder(backbone, head, call=call, pairs=method == _BY_PAIR, x=x)
    table = parts.edge_raw_features
    used = max(where_set(table.any(0)).tolist(), default=-1) + 1
    model.require = partial(_require_features, table.size(1), used)
    if history is not None:
        model.observe(history)
    return model


def _run_dyglib(
    method: str, options: Any, backbone: Any, *query: Tensor, history: History, x: Any
) -> Any:
    """Asks a shallow copy of `backbone`, with the same weights, whose graph is `history`.

    Inside, ids are one higher, since 0 means padding.
    """
    like = x.weight
    no_node = backbone.node_raw_features[0].to(like)
    no_edge = backbone.edge_raw_features[0].to(like)

    def edge_features(e_id: Tensor) -> Tensor:
        msg = history["msg"]
        rows = msg[e_id].to(like.dtype) if len(msg) else like.new_zeros(*e_id.shape, 0)
        return pad(rows, (0, len(no_edge) - rows.size(-1)))  # As DyGLib's own loader does.

    view = copy.copy(backbone)
    vars(view).update(
        neighbor_sampler=_Sampler(history, getattr(backbone, "max_input_sequence_length", None)),
        node_raw_features=_Table(no_node, x, len(like)),
        edge_raw_features=_Table(no_edge, edge_features, len(history)),
    )
    ends = (_array(nodes + 1) for nodes in query[:-1])
    return getattr(view, method)(*ends, _array(query[-1].double()), **options)


class _Table:
    """Stands in for a feature table whose row 0 is `padding`, without copying the other `rows`."""

    def __init__(self, padding: Tensor, rows: Callable[[Tensor], Tensor], count: int) -> None:
        self.padding = padding
        self.rows = rows
        self.shape = count + 1, len(padding)
        self.device = padding.device

    def __getitem__(self, ids: Any) -> Tensor:
        ids = torch.as_tensor(ids, device=self.device)
        found = self.rows((ids.flatten() - 1).clamp(min=0)).view(*ids.shape, self.shape[1])
        return found.where((ids != 0).unsqueeze(-1), self.padding)


@dataclass(frozen=True)
class _Sampler:
    """Answers as DyGLib's `NeighborSampler` does with the strategy "recent"."""

    history: History
    longest: int | None
    sample_neighbor_strategy = "recent"

    def get_historical_neighbors(
        self, node_ids: np.ndarray, node_interact_times: np.ndarray, num_neighbors: int = 20
    ) -> tuple[np.ndarray, ...]:
        """Nodes, events and times [B, k], oldest first, behind zeros where there are too few."""
        nodes = torch.as_tensor(node_ids, device=self.history.device) - 1
        t = torch.as_tensor(node_interact_times, device=self.history.device)
        near = self.history.neighbors(nodes.clamp(min=0), t, num_neighbors)
        real = near.mask & (nodes >= 0).unsqueeze(1)
        columns = near.n_id + 1, near.e_id + 1, near.t.double()
        return tuple(_array((column * real).flip(1)) for column in columns)

    def get_all_first_hop_neighbors(
        self, node_ids: np.ndarray, node_interact_times: np.ndarray
    ) -> tuple[list[np.ndarray], ...]:
        """The same without padding, and with all events that the backbone would keep."""
        most = self.longest or max(int(self.history.index().counts.max()), 1)
        padded = self.get_historical_neighbors(node_ids, node_interact_times, most)
        real = padded[0] > 0
        return tuple([row[kept] for row, kept in zip(c, real, strict=True)] for c in padded)


def _require_features(width: int, used: int, events: Events) -> None:
    """Of the backbone's `width` columns, those from `used` on are zeros, as DyGLib pads them."""
    given = events.msg.size(1)
    if given > width:
        raise EventError(f"`msg` has {given} features from row 0 on; the backbone takes {width}.")
    if len(events) and given < used:
        raise EventError(
            f"`msg` has {given} features from row 0 on; the backbone's own events have "
            f"{used}. Pass msg=edge_raw_features[edge_ids], or set that table to zeros."
        )


def _array(values: Tensor) -> np.ndarray:
    return values.cpu().numpy()


def from_tgm(
    encoder: nn.Module,
    link_pred: LinkPredictor | None = None,
    *,
    x: Tensor,
    num_neighbors: int,
    edge_dim: int,
    history: TemporalData | None = None,
) -> TemporalModel:
    """Bring TGM's `DyGFormer` or `TPNet`, unedited, under the model contract.

    tgplug takes the place of TGM's `RecencyNeighborHook`. TGM's TGN goes through `from_step`.

    Args:
        encoder: Called as `encoder(x, edge_index, t, neighbours, their times, their features)`.
        link_pred: Scores `(z_src, z_dst)`. Without it, the dot product does.
        x: Node features [N, F].
        num_neighbors: The hook's `num_nbrs`.
        edge_dim: The width of the events' `msg`. If they have none, so many zeros stand in.
        history: Events to observe at once.

    Returns:
        The model, ready for any plug-in.

    Raises:
        ModelError: For a `TPNet` with random projections, which are a state of its own.

    Example:
        ```python
        model = tgplug.from_tgm(dygformer, decoder, x=x, num_neighbors=31, edge_dim=172)
        ```
    """
    require_count("num_neighbors", num_neighbors)
    require_count("edge_dim", edge_dim, least=0)
    if getattr(encoder, "random_projections", None) is not None:
        raise ModelError(
            "This encoder's random projections follow the events by themselves. "
            "Pass your loop to tgplug.from_step, or build it with random_projections=None."
        )
    call = partial(_run_tgm, num_neighbors, edge_dim)
    return from_encoder(encoder, link_pred, call=call, pairs=True, x=x, history=history)


def _run_tgm(size: int, width: int, encoder: Any, *query: Tensor, history: History, x: Any) -> Any:
    src, dst, t = query
    ends = torch.stack([src, dst])
    near = history.neighbors(ends.flatten(), t.repeat(2), size)
    n_id, e_id, real, times = (column.flip(1) for column in near)  # TGM lists oldest first.
    msg = x.weight.new_zeros(*e_id.shape, width)
    if history["msg"].numel():
        msg = history["msg"][e_id].to(msg.dtype) * real.unsqueeze(-1)
    # Numbered within the call, so that a node beyond the table reads as zeros.
    nodes, row = torch.cat([ends.flatten(), n_id.flatten()]).unique(return_inverse=True)
    neighbors = row[ends.numel() :].view_as(n_id).where(real, _PADDING)
    return encoder(x(nodes), row[: ends.numel()].view_as(ends), t, neighbors, times * real, msg)
