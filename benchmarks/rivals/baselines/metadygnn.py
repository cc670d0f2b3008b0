"""MetaDyGNN (Yang et al., WSDM 2022): each source adapts the model to its last few events.

Two things differ from the authors' code. Only the encoder's output layer adapts, so that all
sources share the candidates' lower layers. And the intervals are mixed by their loss on the
support events, where that code uses the labels of the links that it is asked to predict.
"""

import torch
from torch import Tensor, nn
from torch.func import grad, vmap
from torch.nn.functional import softplus

from benchmarks.rivals.baselines.bases import DIM
from tgplug.core import ModelWrapper, TemporalModel

INTERVALS, SHOTS, INNER_LR = 2, 6, 0.025
Weights = dict[str, Tensor]


class MetaDyGNN(ModelWrapper):
    """`encoder.embed` gives the inputs of the output layer, which an MLP head follows."""

    def __init__(self, encoder: TemporalModel) -> None:
        super().__init__(encoder)
        shapes = {"out": (DIM, DIM), "hidden": (2 * DIM, DIM), "last": (DIM, 1)}
        self.own = nn.ParameterDict(
            {name: nn.init.xavier_normal_(torch.empty(shape)) for name, shape in shapes.items()}
            | {"hidden_bias": torch.zeros(DIM), "last_bias": torch.zeros(1)}
        )

    def score_rows(self, src: Tensor, dst: Tensor, t: Tensor) -> Tensor:
        adapted = vmap(adapt, in_dims=(None, 0, 0, 0))(dict(self.own), *self._support(src, t))
        shared = len(dst) == len(t) == 1
        z_dst = (
            self._embed(dst[0], t) if shared else self._embed(dst.expand(len(src), -1), t[:, None])
        )
        z_src = self._embed(src, t).unsqueeze(1)
        return vmap(logits, in_dims=(0, 0, None if shared else 0))(adapted, z_src, z_dst)

    def _support(self, src: Tensor, t: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """By source and interval: its inputs, its partners' and as many false ones', and a mask."""
        last = self.history.neighbors(src, t, SHOTS)
        # Some earlier event's destination stands for a random one, since scores may draw nothing.
        other = last.e_id * 2_654_435_761 % 1_000_003 % (last.e_id + 1)
        false = self.history.events.dst[other] if len(self.history) else other
        ends = torch.stack([src.unsqueeze(1).expand_as(false), last.n_id, false], dim=2)
        z = self.own["out"].new_zeros(*ends.shape, DIM)
        if last.mask.any():
            z[last.mask] = self._embed(ends[last.mask], last.t[last.mask].unsqueeze(1))
        z, mask = z.unflatten(1, (INTERVALS, -1)), last.mask.unflatten(1, (INTERVALS, -1))
        return z[..., :1, :], z[..., 1:, :], mask

    def _embed(self, nodes: Tensor, t: Tensor) -> Tensor:
        return self.embed(nodes.flatten(), t.expand_as(nodes).flatten()).view(*nodes.shape, DIM)


def logits(weights: Weights, z_src: Tensor, z_dst: Tensor) -> Tensor:
    of_src, of_dst = weights["out"] @ weights["hidden"].view(2, DIM, DIM)
    hidden = z_src @ of_src + z_dst @ of_dst + weights["hidden_bias"]
    return (hidden.relu() @ weights["last"] + weights["last_bias"]).squeeze(-1)


def support_loss(weights: Weights, z_src: Tensor, z_dst: Tensor, mask: Tensor) -> Tensor:
    true, false = logits(weights, z_src, z_dst).unbind(-1)
    return ((softplus(-true) + softplus(false)) * mask).sum() / (2 * mask.sum().clamp(min=1))


def adapt(weights: Weights, z_src: Tensor, z_dst: Tensor, mask: Tensor) -> Weights:
    """One source's weights: a step on each interval, first the encoder's and then the head's."""

    def on_interval(*support: Tensor) -> tuple[Weights, Tensor]:
        fast = dict(weights)
        for names in (["out"], [name for name in weights if name != "out"]):
            moving = {name: fast[name] for name in names}
            slopes = grad(lambda part, rest: support_loss(rest | part, *support))(moving, fast)
            fast |= {name: fast[name] - INNER_LR * slopes[name] for name in names}
        return fast, support_loss(fast, *support).detach()

    fast, losses = vmap(on_interval)(z_src, z_dst, mask)
    shares = (-losses).masked_fill(~mask.any(1), -1e9).softmax(0)
    return {name: torch.tensordot(shares, each, dims=1) for name, each in fast.items()}
