"""The pieces that the prior's networks are made of."""

from itertools import pairwise

import torch
from torch import Tensor, nn

from tgplug.graph.arrays import add_product, cast, library, stack

_LARGEST_LOG = 8.0


def mlp(*widths: int, last_bias: float = 0.0) -> nn.Sequential:
    """A network whose output starts as the constant `last_bias`."""
    layers: list[nn.Module] = []
    for width, next_width in pairwise(widths[:-1]):
        layers += [nn.Linear(width, next_width), nn.SiLU()]
    last = nn.Linear(widths[-2], widths[-1])
    nn.init.zeros_(last.weight)
    nn.init.constant_(last.bias, last_bias)
    return nn.Sequential(*layers, last)


class PowerLaws(nn.Module):
    """C products of powers, such as `scale * age ** -0.3 * degree ** -0.5`, all learned.

    Args:
        log_scale: The first values [C] of the scales' logarithms.
        **exponents: For each input, the first values [C] of its exponents.
    """

    def __init__(self, log_scale: list[float], **exponents: list[float]) -> None:
        super().__init__()
        self.inputs = tuple(exponents)
        first = torch.tensor([log_scale, *exponents.values()]).float()
        self.exponents = nn.Parameter(first.T.contiguous())

    def forward(self, **logs: Tensor) -> Tensor:
        """[C, P], from the logarithm [P] of each input."""
        xp = library(self.exponents)
        inputs = stack([cast(logs[name], self.exponents.dtype) for name in self.inputs])
        log_scale = self.exponents[:, :1] + xp.zeros_like(inputs[:1])
        total = add_product(log_scale, self.exponents[:, 1:], inputs)
        return xp.exp(total.clip(max=_LARGEST_LOG))
