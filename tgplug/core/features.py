"""A model's inputs: node features or learned ids that can grow, and the scale of event features."""

import torch
from torch import Tensor, nn

from tgplug.core.growth import keep_optimizers_in_step, replace_rows, take_saved_length
from tgplug.errors import EventError
from tgplug.graph.events import as_features
from tgplug.graph.ragged import Column

_SMALLEST = 0.01
_LARGEST = 10.0
_TAMING = 4.0  # A value a thousand spreads from the centre then becomes about 2.
_SAMPLED_EVENTS = 50_000


class NodeFeatures(nn.Module):
    """Rows [N, F] by node id. A node that was given no row, or is beyond the table, has zeros."""

    def __init__(self, x: Tensor | nn.Embedding) -> None:
        super().__init__()
        self.table = x if isinstance(x, nn.Embedding) else None
        if self.table is None:
            rows = as_features(x, "x")
            self.fixed = x if isinstance(x, nn.Parameter) else nn.Parameter(rows, False)
        else:
            self.table._register_load_state_dict_pre_hook(take_saved_length, with_module=True)
        if self.weight.requires_grad:
            self.weight.grad = None  # Left by earlier training, it would be copied at each growth.
            keep_optimizers_in_step()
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

    def take(self, rows: Tensor) -> None:
        """Go on in the memory of `rows` [N, F] from a checkpoint, and not in a copy of them."""
        self._spare = Column.taken(rows)
        replace_rows(self.weight, self._spare.data)
        if self.table is not None:
            self.table.num_embeddings = len(rows)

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
        replace_rows(weight, self._spare.data)
        if self.table is not None:
            self.table.num_embeddings = num_nodes


class FeatureScale:
    """Brings event features of any size and skew into a range that a network can read.

    A column that is in that range already stays as it is. Any other is centred on its median,
    divided by its typical distance from there, and compressed like a logarithm in its tails. Later
    values are bounded a little beyond the fitted ones.

    Args:
        rows: For F columns, their centres, spreads (0 to stay as it is), lowest and highest values.
    """

    def __init__(self, rows: list[list[float]]) -> None:
        self.rows = rows
        self._table = torch.tensor(rows, dtype=torch.float64, device="cpu")

    @staticmethod
    def of(features: Tensor) -> "FeatureScale | None":
        """For the `features` [E, F] of the events that a model is fitted on."""
        if not features.numel():
            return None
        ends = torch.stack(features.aminmax(dim=0)).cpu().double()
        largest = ends.abs().amax(0)
        sample = features[:: len(features) // _SAMPLED_EVENTS + 1].cpu().double()
        centre = sample.median(0).values
        distance = (sample - centre).abs()
        # Without the zeros, or a column that is mostly one value would have no spread.
        spread = distance.where(distance > 0, torch.nan).nanmedian(0).values.nan_to_num(1.0)
        is_ordinary = (largest <= _LARGEST) & ((largest >= _SMALLEST) | (largest == 0))
        spread[is_ordinary] = 0
        lowest, highest = _compressed(ends, centre, spread).clamp(-_LARGEST, _LARGEST)
        return FeatureScale(torch.stack([centre, spread, lowest - 1, highest + 1]).tolist())

    def __call__(self, features: Tensor) -> Tensor:
        self._table = self._table.to(features.device)
        centre, spread, lowest, highest = self._table
        return _compressed(features, centre, spread).clamp(lowest, highest)


def _compressed(features: Tensor, centre: Tensor, spread: Tensor) -> Tensor:
    return (((features - centre) / spread).asinh() / _TAMING).where(spread > 0, features)
