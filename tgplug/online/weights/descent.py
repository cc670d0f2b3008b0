"""The inner loop (Eq. 3): steps on the link loss plus the PAC-Bayes term (Eq. 2)."""

import inspect
import math
from collections.abc import Container, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.linalg import vector_norm

from tgplug._common import describe, full_precision
from tgplug.core import State, TemporalModel
from tgplug.errors import SettingError
from tgplug.online.settings import Settings
from tgplug.online.weights.parameters import Trial, Values, Weights, row_gradient, tables, trainable
from tgplug.storage import section

DELTA = 0.05


def kl_divergence(offsets: Iterable[Tensor], sigma: float) -> Tensor:
    """‖θ − θ_global‖² / 2σ², from the `offsets` θ − θ_global of each tensor."""
    norms = torch.stack([torch.linalg.vector_norm(offset) for offset in offsets])
    return norms.square().sum() / (2 * sigma**2)


def pac_bayes_term(kl: Tensor, events: int) -> Tensor:
    """√((KL + log(n / δ)) / (2n − 1)) for n `events`."""
    return ((kl + math.log(events / DELTA)) / (2 * events - 1)).sqrt()


def pull(offsets: Iterable[Tensor], sigma: float, events: int) -> Tensor:
    """The scalar c for which the term's gradient is c · (θ − θ_global)."""
    term = pac_bayes_term(kl_divergence(offsets, sigma), events)
    return 1 / (2 * term * (2 * events - 1) * sigma**2)


# A row of an id table hears from few events, and has to move further to matter.
_TABLE_GAIN = 40.0
# A row's step is the 3/4 power of its share of the largest: between plain descent and Adam.
_EVENING, _FAINTEST = 1 / 8, 1e-3
# Keeps the rounding noise of a gradient that is truly zero from being scaled up to a full step.
_TINY = 1e-12
_REMEMBERED_STEPS = 100
_NUMBER = " as a number"


class Descent:
    """The arithmetic of the steps, free of side effects so that it can be differentiated.

    The "normalized" step divides a tensor's gradient by one number, its size so far. As with Adam
    one rate then suits all tensors, but unlike with Adam a rarely seen id moves less than a busy.
    "rmsprop" gives each number of a dense tensor a size of its own, and treats tables the same way.
    """

    def __init__(
        self, settings: Settings, events: int, tables: Container[str], earlier: State | None = None
    ) -> None:
        self.settings = settings
        self.events = max(events, 1)
        self.tables = tables
        self.offsets: dict[str, Tensor] = {}
        """θ − θ_global, for the tensors that have moved."""
        self.moments: State = {}
        """For those tensors, the running mean square of the gradient and its number of steps."""
        self._earlier = earlier or {}

    def step(self, gradients: Mapping[str, Tensor], pace: float = 1.0) -> None:
        """Move the tensors that the link loss has `gradients` for, at `pace` times the rate."""
        sigma = self.settings.sigma
        strength = None
        if sigma is not None and self.offsets:
            strength = pull(self.offsets.values(), sigma, self.events)
        for name, gradient in gradients.items():
            if name not in self.offsets:
                self.offsets[name] = gradient * (-pace * self._rate(name, gradient))
                continue
            offset = self.offsets[name]
            if strength is not None:
                gradient = gradient.addcmul(strength, offset)
            self.offsets[name] = offset.addcmul(gradient, self._rate(name, gradient), value=-pace)

    def _rate(self, name: str, gradient: Tensor) -> Tensor:
        lr = self.settings.lr
        if self.settings.optimizer == "sgd" or not gradient.numel():
            return gradient.new_full((), lr)
        rate: Tensor | float = lr
        if name in self.tables:
            # A norm makes no copy of the rows, as squaring them would.
            rows = vector_norm(gradient, dim=1, keepdim=True).square() / gradient.size(1)
            square = rows.max()
            rate = lr * _TABLE_GAIN * (rows / (square + _TINY) + _FAINTEST) ** -_EVENING
        elif self.settings.optimizer == "rmsprop":
            square = gradient.square()
        else:
            square = gradient.square().mean()
        return rate * (self._running_mean(name, square) + _TINY).rsqrt()

    def _running_mean(self, name: str, square: Tensor) -> Tensor:
        mean_key = f"{name}/square"
        steps_key = f"{name}/steps"
        known = self.moments if mean_key in self.moments else self._earlier
        steps = 1
        if mean_key in known and known[mean_key].shape == square.shape:
            steps = min(int(known[steps_key]) + 1, _REMEMBERED_STEPS)
            square = known[mean_key].to(square).lerp(square, 1 / steps)
        self.moments |= {mean_key: square, steps_key: torch.tensor(steps, device="cpu")}
        return square


def gradients(
    loss: Tensor, tensors: Mapping[str, Tensor], *, create_graph: bool = False
) -> dict[str, Tensor]:
    """The gradients of those `tensors` that `loss` depends on."""
    if not loss.requires_grad or not tensors:
        return {}
    with full_precision(loss.device):  # Autocast would narrow the backward pass of exact layers.
        found = torch.autograd.grad(
            loss, list(tensors.values()), allow_unused=True, create_graph=create_graph
        )
    return {name: grad for name, grad in zip(tensors, found, strict=True) if grad is not None}


# In a large graph most rows that a step reaches are neighbours of random negatives. They would
# hardly move, but each would cost time in every later step, and disk in a deployment's version.
_ROWS_PER_EVENT, _FEW_ROWS = 2, 4096


def adaptation(
    model: TemporalModel, settings: Settings, events: int, moments: State, trial: Trial
) -> "Adaptation":
    """For the weights that can learn now, on so many `events`, after an optimiser's `moments`."""
    kind = TorchAdaptation if callable(settings.optimizer) and trainable(model) else Adaptation
    steps = kind(model, settings, max(events, 1), moments)
    trial.overwritten.append(steps.start)
    return steps


class Adaptation:
    """Steps by a `Descent` on the live parameters.

    Of an id table it holds only the rows that have had a gradient. The others have not moved and
    would not, so this equals dense descent at a cost that is free of the table's size. Where a few
    events reach very many rows, a step moves only those with the largest gradients.
    """

    def __init__(
        self, model: TemporalModel, settings: Settings, events: int, moments: State
    ) -> None:
        self.settings = settings
        self.events = events
        self.parameters = trainable(model)
        self.tables = tables(model)
        self.descent = Descent(settings, events, self.tables, moments)
        self.start: dict[str, Values] = {}
        """Where the weights that have moved began."""
        self.losses: list[Tensor] = []

    def step(self, loss: Tensor, pace: float = 1.0) -> None:
        """One step on `loss` plus the PAC-Bayes term (Eq. 2), at `pace` times the rate."""
        self.follow(gradients(loss, self.parameters), pace)
        self.losses.append(loss.detach())

    def follow(self, found: Mapping[str, Tensor], pace: float = 1.0) -> None:
        """As `step`, given the gradients `found` of the loss."""
        aligned = {name: self._aligned(name, gradient) for name, gradient in found.items()}
        self.descent.step(aligned, pace)
        for name in found:
            rows, start = self.start[name]
            Values(rows, start + self.descent.offsets[name]).write(self.parameters[name])

    def offsets(self) -> Iterable[Tensor]:
        """θ − θ_global, for the weights that have moved."""
        began = self.start.items()
        return [Values.read(self.parameters[name], at.rows).data - at.data for name, at in began]

    def moments(self) -> State:
        """The optimiser's state, for the next update."""
        return self.descent.moments

    def keep_furthest_rows(self, most: int) -> None:
        """Of each id table, put back all rows but the `most` that have moved furthest."""
        for (name, (rows, start)), offset in zip(self.start.items(), self.offsets(), strict=True):
            if rows is not None and len(rows) > most:
                moved = vector_norm(offset.flatten(1), dim=1)
                kept, others = moved.argsort(descending=True, stable=True).tensor_split([most])
                Values(rows[others], start[others]).write(self.parameters[name])
                kept = kept.sort().values
                self.start[name] = Values(rows[kept], start[kept])

    def go_halfway_back(self) -> None:
        for name, (rows, start) in self.start.items():
            now = Values.read(self.parameters[name], rows).data
            Values(rows, start.lerp(now, 0.5)).write(self.parameters[name])

    def kl(self) -> float:
        sigma = self.settings.sigma or 1.0
        return float(kl_divergence(self.offsets(), sigma)) if self.start else 0.0

    def _aligned(self, name: str, gradient: Tensor) -> Tensor:
        """`gradient` on the rows that are held, once those include all of its own."""
        parameter = self.parameters[name]
        if name not in self.tables:
            if name not in self.start:
                self.start[name] = Values.read(parameter, None)
            return gradient.to_dense()
        if gradient.is_cpu or not gradient.is_sparse:  # Coalescing is one more wait for a GPU.
            gradient = row_gradient(gradient)
        touched, values = _strongest_rows(gradient, max(_ROWS_PER_EVENT * self.events, _FEW_ROWS))
        held, start = self.start.get(name) or Values.read(parameter, touched[:0])
        assert held is not None
        rows, place = torch.cat([held, touched]).unique(return_inverse=True)
        old, new = place[: len(held)], place[len(held) :]
        zeros = start.new_zeros(len(rows), start.size(1))
        if name not in self.start:
            self.start[name] = Values.read(parameter, rows)
        elif len(rows) > len(held):
            widened = Values.read(parameter, rows).data.index_copy_(0, old, start)
            self.start[name] = Values(rows, widened)
            self.descent.offsets[name] = zeros.index_copy(0, old, self.descent.offsets[name])
        return zeros.index_add_(0, new, values)


def _strongest_rows(gradient: Tensor, most: int) -> tuple[Tensor, Tensor]:
    """The ids [R] and values [R, D] of a sparse `gradient`'s largest rows, `most` at most."""
    gradient = gradient.coalesce() if len(gradient._values()) > most else gradient
    rows, values = gradient._indices()[0], gradient._values()
    if len(rows) <= most:
        return rows, values
    kept = vector_norm(values, dim=1).topk(most, sorted=False).indices
    return rows.index_select(0, kept), values.index_select(0, kept)


class TorchAdaptation(Adaptation):
    """Steps by an optimiser from the user's factory, which works on whole tensors."""

    def __init__(
        self, model: TemporalModel, settings: Settings, events: int, moments: State
    ) -> None:
        super().__init__(model, settings, events, moments)
        self.optimizer = settings.optimizer(list(self.parameters.values()), lr=settings.lr)
        closure = inspect.signature(self.optimizer.step).parameters.get("closure")
        if closure is not None and closure.default is closure.empty:
            name = describe(self.optimizer)
            raise SettingError(f"optimizer {name} needs to score a batch again, which it cannot.")
        self._rates = [group.get("lr", settings.lr) for group in self.optimizer.param_groups]
        self._prefix = describe(self.optimizer)
        for name, weight in self.parameters.items():
            if saved := section(f"{self._prefix}/{name}", moments).items():
                self.optimizer.state[weight] = dict(_resumed(*item, weight) for item in saved)

    def follow(self, found: Mapping[str, Tensor], pace: float = 1.0) -> None:
        found = {name: gradient.to_dense() for name, gradient in found.items()}
        if self.start and self.settings.sigma is not None:
            offsets = dict(zip(self.start, self.offsets(), strict=True))
            strength = pull(offsets.values(), self.settings.sigma, self.events)
            found = {n: g + strength * offsets[n] if n in offsets else g for n, g in found.items()}
        for name in [name for name in found if name not in self.start]:
            whole = self.parameters[name]
            rows = torch.arange(len(whole), device=whole.device) if name in self.tables else None
            self.start[name] = Values.read(whole, rows)
        if isinstance(self.optimizer, torch.optim.SparseAdam):
            found = {name: gradient.to_sparse() for name, gradient in found.items()}
        for group, rate in zip(self.optimizer.param_groups, self._rates, strict=True):
            group["lr"] = rate * pace
        step_with([self.optimizer], self.parameters, found)

    def moments(self) -> State:
        found = {}
        for name, weight in self.parameters.items():
            for key, value in self.optimizer.state.get(weight, {}).items():
                path = f"{self._prefix}/{name}/{key}"
                if isinstance(value, int | float):
                    found[path + _NUMBER] = torch.from_numpy(np.array(value))
                elif isinstance(value, Tensor):
                    found[path] = value.to_dense()
        return found


def _resumed(key: str, value: Tensor, weight: Tensor) -> tuple[str, Any]:
    """An entry of an optimiser's state, as a copy that suits `weight`, which may have grown."""
    if key.endswith(_NUMBER):
        return key.removesuffix(_NUMBER), value.item()
    if not value.dim() and (weight.dim() or key == "step"):
        return key, value.clone()
    if value.dim() and value.shape[1:] == weight.shape[1:]:
        value = torch.cat([value, torch.zeros_like(weight[len(value) :]).to(value)])[: len(weight)]
    return key, value.to(weight, copy=True)


def step_with(
    optimizers: Iterable[torch.optim.Optimizer], weights: Weights, gradients: Mapping[str, Tensor]
) -> None:
    """One step on `gradients`. The user's own `.grad` of each weight is put back afterwards."""
    users_own = {weight: weight.grad for weight in weights.values()}
    try:
        for name, weight in weights.items():
            weight.grad = gradients.get(name)
        for optimizer in optimizers:
            optimizer.step()
    finally:
        for weight, grad in users_own.items():
            weight.grad = grad
