"""The inner loop (Eq. 3): gradient steps on the link loss plus the PAC-Bayes term."""

from collections.abc import Container, Mapping

import torch
from torch import Tensor, nn
from torch.linalg import vector_norm

from tgplug.online.pac_bayes import kl_divergence, pull
from tgplug.online.settings import Settings
from tgplug.online.weights import Values, adaptable, row_gradient, tables

# A row of an id table hears from few events, and has to move further to matter.
_TABLE_GAIN = 40.0
# A row's step is the 3/4 power of its share of the largest: between plain descent and Adam.
_EVENING, _FAINTEST = 1 / 8, 1e-3
# Keeps the rounding noise of a gradient that is truly zero from being scaled up to a full step.
_TINY = 1e-12


class Descent:
    """The arithmetic of the steps, free of side effects so that it can be differentiated.

    The "normalized" step divides a tensor's gradient by one number, its size so far. As with Adam
    one rate then suits all tensors, but unlike with Adam a rarely seen id moves less than a busy.
    """

    def __init__(
        self, model: nn.Module, settings: Settings, events: int, *, without: Container[str] = ()
    ) -> None:
        self.settings, self.events = settings, max(events, 1)
        self.parameters = {name: p for name, p in adaptable(model).items() if name not in without}
        by_row = tables(model)
        self.tables = {name for name, p in self.parameters.items() if p in by_row}
        self.offsets: dict[str, Tensor] = {}
        """θ − θ_global, for the tensors that have moved."""
        self._squares: dict[str, list[Tensor]] = {}

    def step(self, gradients: Mapping[str, Tensor]) -> None:
        """Move the tensors that the link loss has `gradients` for."""
        sigma = self.settings.sigma
        strength = None
        if sigma is not None and self.offsets:
            strength = pull(self.offsets.values(), sigma, self.events)
        for name, gradient in gradients.items():
            if name not in self.offsets:
                self.offsets[name] = gradient * -self._rate(name, gradient)
                continue
            offset = self.offsets[name]
            if strength is not None:
                gradient = gradient.addcmul(strength, offset)
            self.offsets[name] = offset.addcmul(gradient, self._rate(name, gradient), value=-1)

    def kl(self) -> float:
        sigma = self.settings.sigma or 1.0
        return float(kl_divergence(self.offsets.values(), sigma)) if self.offsets else 0.0

    def _rate(self, name: str, gradient: Tensor) -> Tensor:
        lr = self.settings.lr
        if self.settings.optimizer == "sgd" or not gradient.numel():
            return gradient.new_full((), lr)
        squares = self._squares.setdefault(name, [])
        rate: Tensor | float = lr
        if name in self.tables:
            # A norm makes no copy of the rows, as squaring them would.
            rows = vector_norm(gradient, dim=1, keepdim=True).square() / gradient.size(1)
            squares.append(rows.max())
            rate = lr * _TABLE_GAIN * (rows / (squares[-1] + _TINY) + _FAINTEST) ** -_EVENING
        else:
            squares.append(gradient.square().mean())
        return rate * (torch.stack(squares).mean() + _TINY).rsqrt()


class Adaptation:
    """A `Descent` on the live parameters, which it can put back.

    Of an id table it holds only the rows that have had a gradient. The others have not moved and
    would not, so this equals dense descent at a cost that is free of the table's size.
    """

    def __init__(self, descent: Descent) -> None:
        self.descent, self.parameters = descent, descent.parameters
        self.start: dict[str, Values] = {}

    def step(self, loss: Tensor) -> None:
        found = gradients(loss, self.parameters)
        self.descent.step({name: self._aligned(name, grad) for name, grad in found.items()})
        for name in found:
            rows, start = self.start[name]
            Values(rows, start + self.descent.offsets[name]).write(self.parameters[name])

    def undo(self) -> None:
        for name, start in self.start.items():
            start.write(self.parameters[name])

    def is_finite(self) -> bool:
        moved = (Values.read(self.parameters[name], at.rows) for name, at in self.start.items())
        return all(bool(values.data.isfinite().all()) for values in moved)

    def _aligned(self, name: str, gradient: Tensor) -> Tensor:
        """`gradient` on the rows that are held, once those include all of its own."""
        parameter = self.parameters[name]
        if name not in self.descent.tables:
            if name not in self.start:
                self.start[name] = Values.read(parameter, None)
            return gradient.to_dense()
        gradient = row_gradient(gradient)
        if name not in self.start:
            self.start[name] = Values.read(parameter, gradient.indices()[0])
            return gradient.values()
        held, start = self.start[name]
        assert held is not None
        rows, place = torch.cat([held, gradient.indices()[0]]).unique(return_inverse=True)
        old, new = place[: len(held)], place[len(held) :]
        zeros = start.new_zeros(len(rows), start.size(1))
        if len(rows) > len(held):
            widened = Values.read(parameter, rows).data.index_copy_(0, old, start)
            self.start[name] = Values(rows, widened)
            self.descent.offsets[name] = zeros.index_copy(0, old, self.descent.offsets[name])
        return zeros.index_copy_(0, new, gradient.values())


def gradients(
    loss: Tensor, tensors: Mapping[str, Tensor], *, create_graph: bool = False
) -> dict[str, Tensor]:
    """The gradients of those `tensors` that `loss` depends on."""
    if not loss.requires_grad or not tensors:
        return {}
    found = torch.autograd.grad(
        loss, list(tensors.values()), allow_unused=True, create_graph=create_graph
    )
    return {name: grad for name, grad in zip(tensors, found, strict=True) if grad is not None}
