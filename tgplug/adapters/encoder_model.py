"""What the adapters share: embed each distinct node once, then run the link predictor on pairs."""

import inspect
from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from tgplug._common import mode, safe_for_times, seeded, update_device_attributes
from tgplug.core import ParameterGroup, State, history_model
from tgplug.core.features import NodeFeatures
from tgplug.core.history_model import HistoryModel, Ranking, float_like, kept, query_nodes
from tgplug.errors import CheckpointError, EventError, ModelError
from tgplug.graph.dedup import embed_ends, unique_pairs
from tgplug.graph.history import hiding

LinkPredictor = Callable[..., Tensor]
# On a CPU, a large grid of pairs goes through in tiles whose hidden layer stays in the cache.
_LARGE = 1 << 23
_TILE = 1 << 19
_GPU_TILE = 1 << 26
_FEW_TIMES = 4


class Decoder(nn.Module):
    """Logits [B, K] from `z_src` [B, D] and `z_dst` [B or 1, K, D]; a dot product by default.

    One trial run finds out two things about `link_pred`. If it ends in a sigmoid, which saturates
    into ties, the sigmoid's input is used. If it broadcasts, each end is projected once and not
    once per pair.
    """

    def __init__(self, link_pred: LinkPredictor | None) -> None:
        super().__init__()
        self.link_pred = link_pred
        owner = getattr(link_pred, "__self__", None)
        self.owner = owner if isinstance(owner, nn.Module) else None  # Of a bound method.
        self._traits: tuple[bool, bool] | None = None
        self._wanted = {} if link_pred is None else further_arguments(link_pred, after=2)
        self.attributes = tuple(
            name for name, needed in self._wanted.items() if needed or name == "edge_type"
        )
        """The attributes of a link that `link_pred` takes after the two embeddings."""

    def forward(self, z_src: Tensor, z_dst: Tensor, **query: Tensor) -> Tensor:
        for name in self.attributes:
            if self._wanted[name] and name not in query:
                cure = f"Give the events that attribute, and pass {name}= to score and recommend."
                raise EventError(f"link_pred takes `{name}`. {cure}")
        if self.link_pred is None:
            if len(z_dst) == 1:
                return z_src @ z_dst[0].T
            return (z_dst @ z_src.unsqueeze(2)).squeeze(2)
        large, size = (_LARGE, _TILE) if z_src.is_cpu else (_GPU_TILE, _GPU_TILE)
        if z_src.numel() * z_dst.size(1) <= large:
            return self._logits(z_src, z_dst, query)
        tiles = z_dst.split(max(size // z_src.numel(), 1), dim=1)
        return torch.cat([self._logits(z_src, tile, query) for tile in tiles], dim=1)

    def _logits(self, z_src: Tensor, z_dst: Tensor, query: State) -> Tensor:
        self._traits = self._traits or self._try_out(z_src, query)
        ends_in_sigmoid, broadcasts = self._traits
        with _SigmoidWatcher() if ends_in_sigmoid else nullcontext() as watcher:
            out = self._all_pairs(z_src, z_dst, query, broadcast=broadcasts)
        return out if watcher is None else watcher.inputs[-1].reshape(out.shape)

    def _all_pairs(self, z_src: Tensor, z_dst: Tensor, query: State, *, broadcast: bool) -> Tensor:
        assert self.link_pred is not None
        shape = len(z_src), z_dst.size(1)
        ends: Sequence[Tensor] = z_src.unsqueeze(1), z_dst
        query = {name: values.unsqueeze(1) for name, values in query.items()}
        if not broadcast:
            query = {k: v.expand(*shape, *v.shape[2:]).flatten(0, 1) for k, v in query.items()}
            ends = [z.expand(*shape, -1).flatten(0, 1) for z in ends]
        out = self.link_pred(*ends, **query)
        if out.numel() != shape[0] * shape[1]:
            raise ModelError(
                f"link_pred must give one score per pair, but gave shape {list(out.shape)} "
                f"for {shape[0] * shape[1]} pairs."
            )
        return out.reshape(shape)

    @torch.no_grad()
    def _try_out(self, like: Tensor, query: State) -> tuple[bool, bool]:
        with seeded(like.device, "decoder"), mode(self, training=False):
            z = torch.randn(8, like.size(1), dtype=like.dtype, device="cpu").to(like.device)
            z_src = z[:3]
            z_dst = z[None, 3:]
            query = {k: v[:1].expand(3, *v.shape[1:]) for k, v in query.items()}
            with _SigmoidWatcher() as watcher:
                flat = self._all_pairs(z_src, z_dst, query, broadcast=False)
            last = watcher.inputs[-1:]
            squashed = any(torch.equal(x.sigmoid().flatten(), flat.flatten()) for x in last)
            try:
                wide = self._all_pairs(z_src, z_dst, query, broadcast=True)
            except Exception:  # Whatever it raises, it wants one row per pair.
                return squashed, False
            return squashed, torch.allclose(wide, flat, rtol=1e-4, atol=1e-6)


class _SigmoidWatcher(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.inputs: list[Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.sigmoid, Tensor.sigmoid, torch.special.expit):
            self.inputs.append(args[0])
        return func(*args, **(kwargs or {}))


class BorrowingModel(HistoryModel):
    """A user's `gnn`, `link_pred` and node features `x`, borrowed by reference.

    It has a node for each row of `x`, and by default its tensors are `like` those modules'.
    """

    def __init__(
        self, gnn: nn.Module, link_pred: LinkPredictor | None, x: Any, like: Tensor | None = None
    ) -> None:
        features = None if x is None else NodeFeatures(x)
        size = 1 if features is None else len(features.weight)
        super().__init__(size, like=float_like(gnn, features) if like is None else like)
        self.gnn = gnn
        self.decoder = Decoder(link_pred)
        self.query_attributes = self.decoder.attributes
        self.features = None if features is None else features.to(self.device)
        update_device_attributes(self, self.device)

    def resize(self, num_nodes: int, x: Tensor | None = None) -> None:
        if self.features is not None:
            self.features.resize(num_nodes, x)
        elif x is not None:
            raise EventError("`x` was given, but this model was made without node features.")
        super().resize(num_nodes)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        super()._load_from_state_dict(state, prefix, *rest)
        # Weights that come without a temporal state say by their table how far the model grew.
        rows = state.get(f"{prefix}features.table.weight", state.get(f"{prefix}features.fixed"))
        if rows is not None:
            if len(rows) < self.num_nodes:
                sizes = f"{len(rows):,} nodes, and this model has {self.num_nodes:,}"
                raise CheckpointError(f"The weights are of {sizes}. Load them into a new model.")
            self.grow(len(rows))


class EncoderModel(BorrowingModel):
    """A model whose `gnn` embeds each node by itself."""

    for_requests: Callable[..., Callable[[Tensor], Tensor]] | None = None
    """`(model, t, embed) -> embed`: a faster way to embed the sources of a request."""

    @abstractmethod
    def encode(self, nodes: Tensor, t: Tensor) -> list[Tensor]:
        """Distinct `nodes` [U] at `t` [U], at each depth [U, D_l]."""

    def _canonical_times(self, t: Tensor) -> Tensor:
        """`t`, with times that give the same embeddings made equal, so that they deduplicate."""
        return t

    def layers(self, nodes: Any, t: Any = None) -> list[Tensor]:
        nodes = query_nodes(nodes, "nodes", self.id_limit, self.device)
        t = self._canonical_times(self.read_times(t, len(nodes))).expand(len(nodes))
        with safe_for_times(self.device):
            depths, inverse = self._encode_once(nodes, t)
        return [z.index_select(0, inverse) for z in depths]

    def embed(self, nodes: Any, t: Any = None) -> Tensor:
        return self.layers(nodes, t)[-1]

    def decode(self, z_src: Tensor, z_dst: Tensor) -> Tensor:
        if z_dst.dim() == 3:
            return self.decoder(z_src, z_dst)
        return self.decoder(z_src, z_dst.unsqueeze(1)).squeeze(1)

    def score_rows(self, src: Tensor, dst: Tensor, t: Tensor, **query: Tensor) -> Tensor:
        t = self._canonical_times(t)
        dst_t, slot = t.unique(return_inverse=True) if len(dst) == 1 < len(t) else (t, None)
        z_src, z_dst = embed_ends(self._embed_once, src, t, dst, dst_t)
        if slot is None or len(z_dst) == 1:
            return self.decoder(z_src, z_dst, **query)
        if len(z_dst) > _FEW_TIMES or query:
            return self.decoder(z_src, z_dst.index_select(0, slot), **query)
        # The rows of one moment share their candidates' embeddings, which need no copy per row.
        order = slot.argsort(stable=True)
        groups = z_src.index_select(0, order).split(torch.bincount(slot).tolist())
        parts = [self.decoder(*ends) for ends in zip(groups, z_dst.split(1), strict=True)]
        return torch.cat(parts).index_select(0, order.argsort())

    def prepare_ranking(self, dst: Tensor, t: Tensor) -> Ranking:
        if self.scores_pairs or type(self).score_rows is not EncoderModel.score_rows:
            return super().prepare_ranking(dst, t)
        t = self._canonical_times(t)

        def embed(nodes: Tensor) -> Tensor:
            return self._embed_once(nodes, t.expand(len(nodes)))

        def embed_all() -> Tensor:
            blocks = [embed(block) for block in dst.split(history_model.NODES_AT_ONCE)]
            # A dot product is twice as fast on columns as on rows.
            return torch.cat([z.T for z in blocks], dim=1) if is_dot else torch.cat(blocks)

        is_dot = self.decoder.link_pred is None
        z_dst = kept("embeddings", embed_all)
        z_dst = (z_dst.T if is_dot else z_dst).unsqueeze(0)
        embed_src = embed if self.for_requests is None else self.for_requests(self, t, embed)
        return lambda src, **query: self.decoder(embed_src(src), z_dst, **query)

    def parameter_groups(self) -> list[ParameterGroup]:
        (tables,) = super().parameter_groups()
        own = [] if self.features is None else [self.features.weight]
        return [replace(tables, parameters=[*tables.parameters, *own])]

    def _embed_once(self, nodes: Tensor, t: Tensor) -> Tensor:
        depths, inverse = self._encode_once(nodes, t)
        return depths[-1].index_select(0, inverse)

    def _encode_once(self, nodes: Tensor, t: Tensor) -> tuple[list[Tensor], Tensor]:
        if len(nodes) == 1 or hiding.get():  # Which makes the rows of one node differ.
            return self.encode(nodes, t), torch.arange(len(nodes), device=self.device)
        nodes, t, inverse = unique_pairs(nodes, t)
        return self.encode(nodes, t), inverse


def further_arguments(function: Callable[..., Any], *, after: int) -> dict[str, bool]:
    """The names of the arguments after the first few, and whether each is required."""
    try:
        found = inspect.signature(function.forward if isinstance(function, nn.Module) else function)
    except ValueError:  # Compiled functions have no signature.
        return {}
    return {
        argument.name: argument.default is argument.empty
        for place, argument in enumerate(found.parameters.values())
        if argument.kind is argument.KEYWORD_ONLY
        or (place >= after and argument.kind < argument.VAR_POSITIONAL)
    }
