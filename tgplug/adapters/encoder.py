"""The adapter for models that sample their own neighbours."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch_geometric.data import TemporalData

from tgplug.adapters.encoder_model import (
    BorrowingModel,
    EncoderModel,
    LinkPredictor,
    further_arguments,
)
from tgplug.core import TemporalModel
from tgplug.errors import ModelError

# Such a model lays out all of each row's neighbours, so its memory grows quickly with the rows.
_ROWS_AT_ONCE = 256
# Such models are trained event by event against one negative. Updates that switch to another
# objective, or take larger steps, undo what they have learned.
_DEFAULTS = {"loss": "bce", "advance": "event", "lr": 1e-4}


def from_encoder(
    encoder: nn.Module,
    link_pred: LinkPredictor | None = None,
    *,
    call: Callable[..., Any] | None = None,
    pairs: bool = False,
    x: Tensor | nn.Embedding | None = None,
    history: TemporalData | None = None,
) -> TemporalModel:
    """Bring a model that samples its own neighbours under the model contract.

    tgplug calls `encoder(nodes [B], t [B])` for embeddings [B, D], once for each distinct node and
    time. They must depend only on events strictly before `t`. If the encoder has an argument named
    `history`, it gets the observed events as a `History` to sample from. The modules are borrowed,
    so training the result trains them, by default event by event with one negative (Eq. 7).

    Args:
        encoder: Embeds nodes at times.
        link_pred: Scores `(z_src, z_dst)`. Without it, the dot product does.
        call: `call(encoder, nodes, t)`, for an encoder with another signature.
        pairs: The two ends are embedded together: `encoder(src, dst, t)` gives `(z_src, z_dst)`.
        x: Node features [N, F] or learned ids, for an encoder with an argument named `x`. It gets
            a function from ids to rows, and the table grows with new nodes.
        history: Events to observe at once.

    Returns:
        The model, ready for any plug-in.

    Raises:
        ModelError: If `encoder` is no module, or needs an argument that tgplug cannot give.

    Example:
        >>> class MeanOfPartners(nn.Module):
        ...     def forward(self, nodes, t, history, x):
        ...         near = history.neighbors(nodes, t, 5)
        ...         return x(nodes) + (x(near.n_id) * near.mask.unsqueeze(-1)).mean(1)
        >>> events = TemporalData(*torch.tensor([[0, 0], [2, 3], [10, 20]]))
        >>> model = from_encoder(MeanOfPartners(), x=torch.eye(4), history=events)
        >>> model.embed([0])
        tensor([[1.0000, 0.0000, 0.2000, 0.2000]])
    """
    if not isinstance(encoder, nn.Module):
        raise ModelError(f"encoder must be a torch.nn.Module, not {type(encoder).__name__}.")
    usual = ["src", "dst", "t"] if pairs else ["nodes", "t"]
    further = further_arguments(call or encoder, after=len(usual) + (call is not None))
    offered = ("history",) if x is None else ("history", "x")
    if missing := [name for name, needed in further.items() if needed and name not in offered]:
        listed = ", ".join(usual)
        raise ModelError(
            f"The encoder needs `{missing[0]}` after ({listed}). Pass call=lambda encoder, "
            f"{listed}, history: ..., or x= for `x`, or pairs=True if it takes both ends."
        )
    if x is not None and "x" not in further:
        raise ModelError("`x` was given, but the encoder has no argument named `x`.")
    model = (PairModel if pairs else NodeModel)(encoder, link_pred, x)
    model.run = partial(_run, call, [name for name in offered if name in further])
    if history is not None:
        model.observe(history)
    return model


def _run(call: Any, wanted: list[str], model: BorrowingModel, *columns: Tensor) -> list[Any]:
    """Calls the user's encoder on a bounded number of rows at a time."""
    known = {"history": model.history, "x": model.features}
    run = model.gnn if call is None else partial(call, model.gnn)
    chunks = zip(*(column.contiguous().split(_ROWS_AT_ONCE) for column in columns), strict=True)
    return [run(*chunk, **{name: known[name] for name in wanted}) for chunk in chunks]


class NodeModel(EncoderModel):
    default_settings = _DEFAULTS | {"negatives": 128, "batch_size": 200}
    run: Callable[..., list[Any]]

    def encode(self, nodes: Tensor, t: Tensor) -> list[Tensor]:
        z = torch.cat(self.run(self, nodes, t))
        return [z] if self.features is None else [self.features(nodes).to(z.dtype), z]


class PairModel(BorrowingModel):
    default_settings = _DEFAULTS
    run: Callable[..., list[Any]]
    scores_pairs = True

    def score_rows(self, src: Tensor, dst: Tensor, t: Tensor, **query: Tensor) -> Tensor:
        grid = torch.broadcast_tensors(src.unsqueeze(1), dst, t.unsqueeze(1))
        ends = zip(*self.run(self, *(column.flatten() for column in grid)), strict=True)
        z_src, z_dst = map(torch.cat, ends)
        query = {name: values.repeat_interleave(dst.size(1), 0) for name, values in query.items()}
        return self.decoder(z_src, z_dst.unsqueeze(1), **query).view(grid[0].shape)
