"""What the adapters share: embed each distinct node once, then decode the pairs."""

from abc import abstractmethod
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from tgplug._precision import safe_for_times
from tgplug.adapters.decoder import Decoder, LinkPredictor
from tgplug.core import ParameterGroup
from tgplug.core.ends import embed_ends
from tgplug.core.features import NodeFeatures
from tgplug.core.history_model import HistoryModel
from tgplug.core.queries import query_nodes
from tgplug.core.ranking import NODES_AT_ONCE, Ranking
from tgplug.errors import EventError
from tgplug.graph.clock import Clock
from tgplug.graph.dedup import unique_pairs

_FEW_TIMES = 4


class BorrowingModel(HistoryModel):
    """A user's `gnn`, `link_pred` and node features, borrowed by reference."""

    def __init__(
        self,
        num_nodes: int,
        gnn: nn.Module,
        link_pred: LinkPredictor | None,
        *,
        features: NodeFeatures | None,
        like: Tensor,
        clock: Clock | None = None,
    ) -> None:
        super().__init__(num_nodes, like=like, clock=clock)
        self.gnn = gnn
        self.decoder = Decoder(link_pred)
        self.query_attributes = self.decoder.attributes
        self.features = features

    def resize(self, num_nodes: int, x: Tensor | None = None) -> None:
        if self.features is not None:
            self.features.resize(num_nodes, x)
        elif x is not None:
            raise EventError("`x` was given, but this model was made without node features.")
        super().resize(num_nodes)


class EncoderModel(BorrowingModel):
    """A model whose `gnn` embeds each node by itself."""

    dedup = True
    """Off only to measure what deduplication saves."""

    @abstractmethod
    def _encode(self, nodes: Tensor, t: Tensor) -> list[Tensor]:
        """Distinct `nodes` [U] at `t` [U], at each depth [U, D_l]."""

    @abstractmethod
    def _canonical_times(self, t: Tensor) -> Tensor:
        """`t`, with times that give the same embeddings made equal, so that they deduplicate."""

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

        z_dst = torch.cat([embed(block) for block in dst.split(NODES_AT_ONCE)]).unsqueeze(0)
        return lambda src, **query: self.decoder(embed(src), z_dst, **query)

    def parameter_groups(self) -> list[ParameterGroup]:
        (tables,) = super().parameter_groups()
        own = [] if self.features is None else [self.features.weight]
        return [replace(tables, parameters=[*tables.parameters, *own])]

    def _embed_once(self, nodes: Tensor, t: Tensor) -> Tensor:
        depths, inverse = self._encode_once(nodes, t)
        return depths[-1].index_select(0, inverse)

    def _encode_once(self, nodes: Tensor, t: Tensor) -> tuple[list[Tensor], Tensor]:
        if not self.dedup:
            return self._encode(nodes, t), torch.arange(len(nodes), device=self.device)
        nodes, t, inverse = unique_pairs(nodes, t)
        return self._encode(nodes, t), inverse
