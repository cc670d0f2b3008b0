"""Node inputs that can grow: fixed features or a learned id table."""

import torch
from torch import Tensor, nn

from tgplug.errors import EventError
from tgplug.graph.events import as_features
from tgplug.graph.ragged import Column


class NodeFeatures(nn.Module):
    """Rows [N, F] by node id. A node that was given no row, or is beyond the table, has zeros."""

    def __init__(self, x: Tensor | nn.Embedding) -> None:
        super().__init__()
        self.table = x if isinstance(x, nn.Embedding) else None
        if self.table is None:
            rows = as_features(x, "x")
            self.fixed = x if isinstance(x, nn.Parameter) else nn.Parameter(rows, False)
        self._spare: Column | None = None

    @property
    def weight(self) -> Tensor:
        return self.fixed if self.table is None else self.table.weight

    def forward(self, n_id: Tensor) -> Tensor:
        known = n_id < len(self.weight)
        n_id = n_id * known
        if self.table is None:
            rows = self.fixed.index_select(0, n_id.flatten()).view(*n_id.shape, self.fixed.size(1))
        else:
            rows = self.table(n_id)
        return rows * known.unsqueeze(-1)

    def resize(self, num_nodes: int, x: Tensor | None = None) -> None:
        """Change the number of rows inside the same parameter, which the user may hold too."""
        weight = self.weight
        if x is not None and x.size(1) != weight.size(1):
            raise EventError(f"`x` has {x.size(1)} features; the model has {weight.size(1)}.")
        if num_nodes == len(weight):
            return
        if self._spare is None or self._spare.data.data_ptr() != weight.data_ptr():
            self._spare = Column(weight.data)
        self._spare.resize(num_nodes)
        if x is not None:
            self._spare.data[num_nodes - len(x) :] = x.to(weight)
        # Autograd caches the shape while any old loss is alive; a change of type drops the cache.
        other = torch.float32 if weight.dtype == torch.float64 else torch.float64
        weight.grad = None
        try:
            weight.data = weight.new_empty(0, dtype=other)
        finally:
            weight.data = self._spare.data
        if self.table is not None:
            self.table.num_embeddings = num_nodes
