"""The adapter for TGM's encoders that are handed both ends' neighbours."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch_geometric.data import TemporalData

from tgplug._common import require_count
from tgplug.adapters.encoder import from_encoder
from tgplug.adapters.encoder_model import LinkPredictor
from tgplug.core import TemporalModel
from tgplug.core.features import NodeFeatures
from tgplug.errors import ModelError
from tgplug.graph import History

_PADDING = -1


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

    tgplug takes the place of TGM's `RecencyNeighborHook`. TGM's TGN goes through `from_tgn`.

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
            "Subclass tgplug.TemporalModel for it, or build it with random_projections=None."
        )
    call = _TGMRun(num_neighbors, edge_dim)
    return from_encoder(encoder, link_pred, call=call, pairs=True, x=x, history=history)


@dataclass(frozen=True)
class _TGMRun:
    num_neighbors: int
    edge_dim: int

    def __call__(
        self, encoder: Any, src: Tensor, dst: Tensor, t: Tensor, history: History, x: NodeFeatures
    ) -> tuple[Tensor, Tensor]:
        ends = torch.stack([src, dst])
        near = history.neighbors(ends.flatten(), t.repeat(2), self.num_neighbors)
        n_id, e_id, real, times = (column.flip(1) for column in near)  # TGM lists oldest first.
        msg = x.weight.new_zeros(*e_id.shape, self.edge_dim)
        if history["msg"].numel():
            msg = history["msg"][e_id].to(msg.dtype) * real.unsqueeze(-1)
        # Numbered within the call, so that a node beyond the table reads as zeros.
        nodes, row = torch.cat([ends.flatten(), n_id.flatten()]).unique(return_inverse=True)
        neighbors = row[ends.numel() :].view_as(n_id).where(real, _PADDING)
        return encoder(x(nodes), row[: ends.numel()].view_as(ends), t, neighbors, times * real, msg)
