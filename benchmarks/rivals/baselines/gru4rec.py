"""GRU4Rec (Hidasi et al., ICLR 2016), with one item table for input and output."""

import torch
from torch import Tensor, nn

from benchmarks.rivals.baselines.graphs import DIM, IdModel

LENGTH = 10


class GRU4Rec(IdModel):
    """A session is a source's last `LENGTH` events. The source's own id plays no part."""

    def __init__(self, num_nodes: int) -> None:
        super().__init__(num_nodes)
        self.cell, self.bias = nn.GRUCell(DIM, DIM), nn.Embedding(num_nodes, 1)
        nn.init.zeros_(self.bias.weight)

    def score_rows(self, src: Tensor, dst: Tensor, t: Tensor) -> Tensor:
        session = self.history.neighbors(src, t, LENGTH)
        items, state = self.ids(session.n_id), self.ids.weight.new_zeros(len(src), DIM)
        for step in reversed(range(LENGTH)):
            state = self.cell(items[:, step], state).where(session.mask[:, step, None], state)
        return torch.einsum("bd,bkd->bk", state, self.ids(dst)) + self.bias(dst).squeeze(2)
