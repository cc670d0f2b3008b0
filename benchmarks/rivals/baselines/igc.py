"""Incremental graph convolution (Ding et al., TNNLS 2022), without that paper's distillation.

It is LightGCN over the newest period's pairs alone. Each layer adds the layer stored from the
period before, and degrees add up, with a learned weight on the old.
"""

import torch
from torch import Tensor, nn
from torch_geometric.nn import LGConv
from torch_geometric.utils import degree

from benchmarks.rivals.baselines.graphs import DIM
from benchmarks.rivals.baselines.periods import Period, PeriodModel

LAYERS = 3


class IGC(PeriodModel):
    def __init__(self, num_nodes: int) -> None:
        super().__init__(num_nodes)
        self.conv = LGConv(normalize=False)
        self.old_degree_weights = nn.Parameter(torch.ones(2))
        self.mixes = nn.Parameter(torch.ones(LAYERS, 2))

    def blank(self) -> Period:
        zeros = self.ids.weight.new_zeros
        return {"layers": zeros(LAYERS, self.num_nodes, DIM), "degrees": zeros(self.num_nodes)}

    def carried(self, period: Period, end: int) -> Period:
        layers, degrees = self.convolve(period, end, torch.arange(self.num_nodes))
        return {"layers": layers, "degrees": degrees}

    def convolve(self, period: Period, end: int, nodes: Tensor) -> tuple[Tensor, Tensor]:
        """Layers [LAYERS, n, DIM] and degrees of `nodes` [n], with `period` up to event `end`."""
        graph = self.graph(int(period["start"]), end)
        used, place = torch.cat([nodes, graph.flatten()]).unique(return_inverse=True)
        asked, edges = place[: len(nodes)], place[len(nodes) :].view(2, -1)
        old, new = period["degrees"][used], degree(edges[0], len(used))
        in_total, in_scale = self.old_degree_weights.relu()
        norm = (in_total * old + new).clamp(min=1e-6).rsqrt()
        scale = ((in_scale * old).clamp(min=1e-12).sqrt() * norm)[asked].unsqueeze(1)
        x, layers = self.ids(used), []
        for stored, (of_old, of_new) in zip(period["layers"], self.mixes, strict=True):
            x = self.conv(x, edges, norm[edges[0]] * norm[edges[1]])
            layers.append(of_old * scale * stored[nodes] + of_new * x.index_select(0, asked))
        return torch.stack(layers), (old + new)[asked]

    def embeddings(self, nodes: Tensor, seen: int) -> Tensor:
        layers, _ = self.convolve(self.period(seen), seen, nodes)
        return (self.ids(nodes) + layers.sum(0)) / (LAYERS + 1)
