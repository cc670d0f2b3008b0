"""The baselines that make each period's vectors from those of the period before."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.functional import normalize
from torch_geometric.nn import LGConv
from torch_geometric.utils import degree

from benchmarks.rivals.baselines.bases import DIM, Period, PeriodModel, dots
from tgplug.core import TrainingStage

SOURCE = 0
DESTINATION = 1
LAYERS = 3


class Transfer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        # The convolutions span the three inputs of one dimension, which makes them linear layers.
        self.conv = nn.Sequential(nn.Linear(3, 10), nn.GELU(), nn.Linear(10, 5), nn.GELU())
        self.out = nn.Sequential(nn.Linear(5 * DIM, 512), nn.GELU(), nn.Linear(512, DIM))

    def forward(self, old: Tensor, new: Tensor) -> Tensor:
        stacked = torch.stack([old, new, normalize(old) * new.detach()], dim=2)
        return self.out(self.conv(stacked).flatten(1))


class SML(PeriodModel):
    """SML (Zhang et al., SIGIR 2020): MF whose vectors a small CNN makes of the old and the new.

    On each period the CNN learns first, from how well it predicted that period. Its output becomes
    the old vectors, and the new ones then learn the period through the fixed CNN. They go on from
    the last period's new ones, where the authors start them from the old, and there is one round a
    period.
    """

    def __init__(self, num_nodes: int) -> None:
        super().__init__(num_nodes)
        self.transfers = nn.ModuleList([Transfer(), Transfer()])

    def blank(self) -> Period:
        zeros = self.ids.weight.new_zeros
        return {"old": zeros(2, self.num_nodes, DIM), "new": zeros(self.num_nodes, DIM)}

    def carried(self, period: Period, end: int) -> Period:
        nodes = torch.arange(self.num_nodes)
        old = [self.next_old(period, end, role, nodes) for role in (SOURCE, DESTINATION)]
        return {"old": torch.stack(old), "new": self.ids.weight.detach().clone()}

    @torch.no_grad()
    def next_old(self, period: Period, end: int, role: int, nodes: Tensor) -> Tensor:
        """What `period` hands on. It is zero for the nodes that have not yet had this role."""
        events, old = self.history.events[:end], self.ids.weight.new_zeros(len(nodes), DIM)
        known = torch.isin(nodes, (events.src, events.dst)[role])
        rows = nodes[known]
        old[known] = self.transfers[role](period["old"][role, rows], period["new"][rows])
        return old

    def served(self, seen: int, role: int, nodes: Tensor, *, fixed_new: bool = False) -> Tensor:
        new = self.ids(nodes).detach() if fixed_new else self.ids(nodes)
        return self.transfers[role](self.period(seen)["old"][role, nodes], new)

    def coming(self, seen: int, role: int, nodes: Tensor) -> Tensor:
        """What will be served after the coming period, through a fixed transfer."""
        fixed = {name: p.detach() for name, p in self.transfers[role].named_parameters()}
        old = self.next_old(self.period(seen), seen, role, nodes)
        return functional_call(self.transfers[role], fixed, (old, self.ids(nodes)))

    def logits(self, src: Tensor, dst: Tensor, t: Tensor, seen: int) -> Tensor:
        return products(partial(self.served, seen), src, dst)

    def training_stages(self) -> list[TrainingStage]:
        def score(vectors: Callable[..., Tensor], src: Tensor, dst: Tensor, t: Tensor) -> Tensor:
            return products(partial(vectors, int(self.history.bound(t.min()[None]))), src, dst)

        return [
            TrainingStage(self.transfers, partial(score, partial(self.served, fixed_new=True))),
            TrainingStage(self.ids, partial(score, self.coming)),
        ]


def products(vectors: Callable[[int, Tensor], Tensor], src: Tensor, dst: Tensor) -> Tensor:
    candidates, column = (dst if dst.stride(0) else dst[:1]).unique(return_inverse=True)
    return dots(vectors(SOURCE, src), vectors(DESTINATION, candidates), column)


class IGC(PeriodModel):
    """Incremental graph convolution (Ding et al., TNNLS 2022), without that paper's distillation.

    It is LightGCN over the newest period's pairs alone. Each layer adds the layer stored from the
    period before, and degrees add up, with a learned weight on the old.
    """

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
