"""Ordinary training and its optimiser. It can stop after any epoch and resume."""

import hashlib
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tgplug._common import Progress, describe, seeded
from tgplug.core import EpochReport, HistoryModel, StepReport, TemporalModel
from tgplug.core.freezing import frozen
from tgplug.errors import CheckpointError, EventError, SettingError
from tgplug.graph import Events
from tgplug.online.train.objective import Objective
from tgplug.online.train.processes import Exchange, Processes
from tgplug.online.weights.descent import gradients, step_with
from tgplug.online.weights.parameters import (
    Weights,
    grouped,
    learning,
    row_gradient,
    tables,
    trainable,
)
from tgplug.storage import MANIFEST, StrPath, prefixed, read_checkpoint, section, write_checkpoint
from tgplug.storage.migrations import format_1_fit_settings, model_settings_of_a_fit


class Adam:
    """Adam for dense weights and its sparse form for id tables, leaving every `.grad` as it was."""

    def __init__(self, model: TemporalModel, lr: float) -> None:
        self.parameters, self._tables = trainable(model), tables(model)
        groups = sorted(grouped(model).items()) if lr else []
        self._decaying = [
            torch.optim.Adam(weights.values(), lr=lr * scale, fused=_can_fuse(weights))
            for (by_row, scale), weights in groups
            if not by_row
        ]
        self._parts: list[torch.optim.Optimizer] = list(self._decaying)
        self._parts += [
            _RowAdam(weights.values(), lr=lr * scale)
            for (by_row, scale), weights in groups
            if by_row
        ]

    def anneal(self, share: float) -> None:
        """Scale the dense rates. Tables keep theirs, since the newest ids are learned last."""
        for part in self._decaying:
            part.param_groups[0]["lr"] = part.defaults["lr"] * share

    def forget(self, name: str) -> None:
        """Drop a parameter's moments."""
        for part in self._parts:
            part.state.pop(self.parameters[name], None)

    def step(self, gradients: Mapping[str, Tensor]) -> None:
        laid_out = {
            name: row_gradient(grad) if name in self._tables else grad.to_dense().contiguous()
            for name, grad in gradients.items()
        }
        step_with(self._parts, self.parameters, laid_out)

    def state(self) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        for number, part in enumerate(self._parts):
            for index, state in part.state_dict()["state"].items():
                values = {key: torch.as_tensor(value) for key, value in state.items()}
                tensors |= prefixed(f"{number}/{index}", values)
        return tensors

    def load(self, tensors: Mapping[str, Tensor]) -> None:
        for number, part in enumerate(self._parts):
            indexes = range(len(part.param_groups[0]["params"]))
            found = {index: section(f"{number}/{index}", tensors) for index in indexes}
            state = {
                index: {**values, "step": int(values["step"])}
                for index, values in found.items()
                if values
            }
            part.load_state_dict(part.state_dict() | {"state": state})


class _RowAdam(torch.optim.SparseAdam):
    """The same step on coalesced gradients, several times faster without sparse arithmetic."""

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        first, second = group["betas"]
        for table in (table for table in group["params"] if table.grad is not None):
            rows, gradient, state = (
                table.grad._indices()[0],
                table.grad._values(),
                self.state[table],
            )
            if not state:
                zeros = torch.zeros_like(table)
                state.update(step=0, exp_avg=zeros, exp_avg_sq=zeros.clone())
            state["step"] = step = state["step"] + 1
            mean = state["exp_avg"].index_select(0, rows).lerp_(gradient, 1 - first)
            square = state["exp_avg_sq"].index_select(0, rows).lerp_(gradient.square(), 1 - second)
            state["exp_avg"].index_put_((rows,), mean)
            state["exp_avg_sq"].index_put_((rows,), square)
            rate = group["lr"] * (1 - second**step) ** 0.5 / (1 - first**step)
            table.index_add_(0, rows, mean.div_(square.sqrt_().add_(group["eps"])).mul_(-rate))


def _can_fuse(weights: Weights) -> bool:
    """The fused step pairs values by their place in memory, which scrambles a transposed weight."""
    return all(weight.is_contiguous() for weight in weights.values())


_KIND = "an unfinished fit"
_AFFECT_TRAINING = ("loss", "negatives", "advance", "batch_size", "fit_lr", "seed", "freeze")


class Fit:
    """Trains `model` on `periods`, before which `start` puts it. Its state is left anywhere."""

    def __init__(
        self,
        objective: Objective,
        start: Callable[[], None],
        periods: Sequence[Events],
        *,
        epochs: int,
        fresh_ids: bool,
    ) -> None:
        self.model, self.settings = objective.model, objective.settings
        if epochs and len(periods) < 2 and self.settings.advance == "period":
            raise EventError(
                "The events fill only one period, so there is no next one to learn to predict. "
                'Give more periods and distinct times, or use advance="event" (--advance event).'
            )
        self.periods, self.objective, self.epochs = periods, objective, epochs
        self.start = start
        self.adam, self.steps = Adam(self.model, self.settings.fit_lr), 0
        ids = tables(self.model)
        restarts = fresh_ids and len(ids) < len(self.adam.parameters)
        self.first_ids = {name: p.detach().clone() for name, p in ids.items() if restarts}
        self.processes = Processes(self.model, self._identity)

    def run(self, checkpoint: StrPath | None, progress: Progress, fixed: Sequence[Tensor]) -> None:
        """Train all but the `fixed` weights."""
        for epoch in range(self._resume(checkpoint), self.epochs):
            with frozen(fixed):
                report = EpochReport(epoch=epoch, loss=self._train(epoch, progress))
            if not all(bool(p.isfinite().all()) for p in self.adam.parameters.values()):
                raise SettingError(
                    f"Training diverged in epoch {epoch + 1}: the weights are not finite. Lower "
                    "fit_lr, or give the model a time_origin and a time_unit that keep times small."
                )
            (stop,) = self.processes.totals(self.settings.callbacks.tell("on_epoch_end", report))
            if checkpoint is not None:
                self._save(checkpoint, self.epochs if stop else epoch + 1)
            if stop:
                return

    def _train(self, epoch: int, progress: Progress) -> float:
        """One epoch, and its mean loss."""
        model = self.model
        processes = self.processes
        total = self.epochs * len(self.periods)
        losses = []
        self.start()
        for name, values in self.first_ids.items():
            if self.adam.parameters[name].requires_grad:
                self.adam.parameters[name].detach().copy_(values)
                self.adam.forget(name)
        if processes.size > 1:  # A checkpoint holds only the first one's moments.
            self.adam.load(processes.of_first(self.adam.state()))
        weights = trainable(model)
        exchange = Exchange(processes, weights)

        def step(loss: Tensor) -> None:
            self.adam.step(gradients(loss, weights))
            exchange.after_step()
            losses.append(loss.detach())
            report = StepReport(phase="fit", step=self.steps, loss=losses[-1])
            self.settings.callbacks.tell("on_step", report)
            self.steps += 1

        for done, period in enumerate(self.periods, start=epoch * len(self.periods)):
            self.adam.anneal(min(1.0, 2 - 2 * done / total))
            own = processes.own_part(self.objective.targets(period), self.settings.advance)
            stream = seeded(model.device, self.settings.seed, "fit", done + total * processes.rank)
            with stream, learning(model, statistics=True):
                share = 1 / (len(self.periods) * processes.size)
                self.objective.train([own], step, share_of_epoch=share)
            exchange.after_period()
            progress("training", done + 1, total)
        processes.align_buffers()
        loss, count = processes.totals(float(sum(loss.float() for loss in losses)), len(losses))
        return loss / count if count else math.nan

    def _identity(self, settings: object = None) -> str:
        """Tells this fit from one with other events, or with settings that train differently."""
        shapes = {name: value.shape for name, value in self.model.state_dict().items()}
        events = [period.fingerprint(attributes=settings is None) for period in self.periods]
        if settings is None:
            values = (getattr(self.settings, name) for name in _AFFECT_TRAINING)
            settings = [describe(value) if callable(value) else value for value in values]
        parts = settings, self.epochs, list(self.first_ids), shapes, events
        return hashlib.sha256(repr(parts).encode()).hexdigest()

    def _save(self, checkpoint: StrPath, epochs_done: int) -> None:
        tensors = (
            prefixed("weights", self.model.state_dict())
            | prefixed("adam", self.adam.state())
            | prefixed("first_ids", self.first_ids)
        )
        meta = {"identity": self._identity(), "epochs_done": epochs_done, "steps": self.steps}
        write_checkpoint(checkpoint, _KIND, meta | {"model": self.model.settings()}, tensors)

    def _resume(self, checkpoint: StrPath | None) -> int:
        """Load the last finished epoch, if there is one, and say how many are done."""
        # The others may not see the folder, or not yet the epoch that the first is writing.
        stored = self.processes.of_first(None if self.processes.rank else _stored(checkpoint))
        if stored is None:
            return 0
        meta, tensors = stored
        earlier = map(self._identity, format_1_fit_settings(vars(self.settings)))
        if meta["identity"] != self._identity() and meta["identity"] not in earlier:
            raise CheckpointError(
                f"{checkpoint} holds a fit with other events, settings or model. "
                "Repeat that fit exactly, or delete the folder."
            )
        self.model.configure(model_settings_of_a_fit(meta, self.model.settings()))
        self.model.load_state_dict(section("weights", tensors))
        self.adam.load(section("adam", tensors))
        self.first_ids = section("first_ids", tensors)
        self.steps = meta.get("steps", 0)
        return int(meta["epochs_done"])


def prepare_to_resume(model: HistoryModel, checkpoint: StrPath | None) -> None:
    """Give `model` the form that it had in the unfinished fit at `checkpoint`, if there is one."""
    if stored := _stored(checkpoint):
        model.prepare_for(section("weights", stored[1]))


def _stored(checkpoint: StrPath | None) -> tuple[dict[str, Any], dict[str, Tensor]] | None:
    if checkpoint is None or not (Path(checkpoint) / MANIFEST).exists():
        return None
    return read_checkpoint(checkpoint, _KIND)
