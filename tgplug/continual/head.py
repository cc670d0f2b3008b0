"""The paper's discriminator: an MLP whose last layer grows with each new class."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn.functional import dropout, linear

from tgplug.core import State
from tgplug.storage import prefixed, section


class Head(nn.Module):
    """A trainable copy of the weights that a strategy's `state` holds under `head/`."""

    def __init__(self, state: Mapping[str, Tensor], dropout: float = 0.0) -> None:
        super().__init__()
        # By name, because a checkpoint does not keep the order of its tensors.
        saved = sorted(section("head", state).items())
        self.weights = nn.ParameterDict({name: value.clone() for name, value in saved})
        self.dropout = dropout

    def forward(self, z: Tensor) -> Tensor:
        # Even a dropout of 0 in training mode would make a reader wait for the random generator.
        hidden = dropout(self.hidden(z), self.dropout, self.training and self.dropout > 0)
        return linear(hidden, self.weights["class_weight"], self.weights["class_bias"])

    def hidden(self, z: Tensor) -> Tensor:
        return linear(z, self.weights["hidden_weight"], self.weights["hidden_bias"]).relu()

    def hear(self, votes: Tensor) -> Tensor:
        """[B, H] from `votes` [B, C, 4]. This layer counts as part of the encoder."""
        weight = self.weights["vote_weight"].flatten(0, 1)
        return (votes.flatten(1).to(weight) @ weight).relu()

    def to_state(self) -> State:
        return prefixed("head", {name: value.detach() for name, value in self.weights.items()})


def grown_head(state: State, like: Tensor, hidden: int, num_classes: int, *, votes: bool) -> State:
    """The head of `state` with room for `num_classes`, for embeddings such as `like` [B, D]."""
    weights = section("head", state) or {
        "hidden_weight": _fresh_rows(like, hidden, like.size(1) + hidden * votes),
        "hidden_bias": like.new_zeros(hidden),
        "class_weight": like.new_zeros(0, hidden),
        "class_bias": like.new_zeros(0),
    }
    if votes and "vote_weight" not in weights:
        weights["vote_weight"] = like.new_zeros(0, 4, hidden)
        # The embedding is noise until the model has learned something, so it starts unheard.
        weights["hidden_weight"][:, : like.size(1)] = 0
    added = num_classes - len(weights["class_bias"])
    rows = {"class_weight": _fresh_rows(like, added, hidden), "class_bias": like.new_zeros(added)}
    if votes:
        rows["vote_weight"] = like.new_empty(added, 4, hidden).normal_()
    wider = {name: torch.cat([weights[name], new]) for name, new in rows.items()}
    return prefixed("head", weights | wider)


def _fresh_rows(like: Tensor, rows: int, width: int) -> Tensor:
    """He's initialisation: a class whose row starts smaller loses to the trained ones."""
    bound = (6 / width) ** 0.5
    return like.new_empty(rows, width).uniform_(-bound, bound)
