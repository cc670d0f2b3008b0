"""What every plug-in may assume about a model."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

from torch import Tensor, nn
from torch_geometric.data import TemporalData

from tgplug.errors import ModelError

State = dict[str, Tensor]


class TemporalModel(nn.Module, ABC):
    """A model whose weights and temporal state (memory, neighbours) are separate things.

    Subclass it for a model that `from_tgn` and `from_gnn` do not fit, and test the subclass with
    `check_model`. Besides the abstract methods it needs two attributes or properties.

    Attributes:
        num_nodes: One more than the largest id that the model has room for.
        last_time: The time of the newest observed event, or `None` before the first.
        max_nodes: The limit on growth. A larger id is refused instead of allocated.
    """

    max_nodes: int = 10_000_000

    if TYPE_CHECKING:

        @property
        def num_nodes(self) -> int: ...

        @property
        def last_time(self) -> int | float | None: ...

    @abstractmethod
    def score(self, src: Tensor, dst: Tensor, t: Tensor) -> Tensor:
        """Logits, shaped like `dst` ([B] or [B, K]), of links from `src` [B] at times `t` [B].

        Differentiable, changes nothing, and uses no event at `t` or later.
        """

    @abstractmethod
    def observe(self, events: TemporalData) -> None:
        """Add `events` to the temporal state. This is the only way that time advances."""

    @abstractmethod
    def snapshot(self) -> State:
        """The temporal state, without the weights. Later calls leave the result as it is."""

    @abstractmethod
    def restore(self, state: State) -> None:
        """Go back to a snapshot, any number of times. Nodes added since then start blank."""

    @abstractmethod
    def reset(self) -> None:
        """Forget every event, and keep the weights."""

    def grow(self, num_nodes: int, x: Tensor | None = None) -> None:
        """Make room for ids below `num_nodes`. `x` holds one row of features per added node."""
        if num_nodes > self.num_nodes:
            raise self._lacks("grow", f"room for {num_nodes} nodes")

    def embed(self, nodes: Tensor, t: Tensor) -> Tensor:
        """Optional: embeddings [B, D] of `nodes` [B] at times `t` [B]."""
        raise self._lacks("embed", "node embeddings")

    def decode(self, z_src: Tensor, z_dst: Tensor) -> Tensor:
        """Optional: logits [B] of the links between embeddings [B, D]."""
        raise self._lacks("decode", "scores from embeddings")

    def layers(self, nodes: Tensor, t: Tensor) -> list[Tensor]:
        """Optional: `nodes` [B] at each depth [B, D_l], from the input to the embedding."""
        return [self.embed(nodes, t)]

    def forward(self, src: Tensor, dst: Tensor, t: Tensor) -> Tensor:
        return self.score(src, dst, t)

    def _lacks(self, method: str, need: str) -> ModelError:
        return ModelError(f"This call needs {need}, but {type(self).__name__} has no `{method}`.")
