"""Matrix factorisation (Rendle et al., UAI 2009): the dot product of two learned vectors."""

from torch import Tensor

from benchmarks.rivals.baselines.graphs import IdModel


class MF(IdModel):
    def embeddings(self, nodes: Tensor, seen: int) -> Tensor:
        return self.ids(nodes)
