"""Ordinary training and its optimiser. It can stop after any epoch and resume.

Under `torchrun`, each process takes steps of its own on a part of every period. Now and then they
add up how far their weights have moved, and all go on from the result.
"""

import hashlib
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import InitVar, dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.linalg import vector_norm
from torch.optim import SparseAdam
from torch.utils._pytree import tree_map_only

from tgplug._common import Progress, describe, rank_and_size, seeded, summed
from tgplug.core import EpochReport, HistoryModel, State, StepReport, TemporalModel
from tgplug.core.freezing import frozen
from tgplug.errors import CheckpointError, EventError, SettingError
from tgplug.graph.events import Events, split_chunks, split_periods
from tgplug.graph.ragged import where_set
from tgplug.online.train.loop import MaskedEvents, history_alone
from tgplug.online.train.objective import Objective
from tgplug.online.weights.descent import gradients, step_with
from tgplug.online.weights.parameters import grouped, learning, row_gradient, tables, trainable
from tgplug.storage import MANIFEST, StrPath, prefixed, read_checkpoint, section, write_checkpoint
from tgplug.storage.migrations import format_1_fit_settings, model_settings_of_a_fit

Value = TypeVar("Value")

_OBSERVED_PERIODS = 30
_KIND = "an unfinished fit"
_AFFECT_TRAINING = ("loss", "negatives", "advance", "batch_size", "fit_lr", "seed", "freeze")
_LOCAL_STEPS = 64
# Processes that all make the same move get this many times that move. From 2 on, it could diverge.
_GAIN = 1.5


class Adam:
    """Adam for dense weights and its sparse form for id tables, leaving every `.grad` as it was."""

    def __init__(self, model: TemporalModel, lr: float) -> None:
        self.parameters, self._tables = trainable(model), tables(model)
        self._parts: list[torch.optim.Optimizer] = []
        for (by_row, scale), weights in sorted(grouped(model).items()) if lr else ():
            # The fused step pairs values by their place in memory, which scrambles transposed ones.
            fused = all(weight.is_contiguous() for weight in weights.values())
            kind = SparseAdam if by_row else partial(torch.optim.Adam, fused=fused)
            self._parts.append(kind(weights.values(), lr=lr * scale))

    def anneal(self, share: float) -> None:
        """Scale the dense rates. Tables keep theirs, since the newest ids are learned last."""
        for part in (part for part in self._parts if not isinstance(part, SparseAdam)):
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


@dataclass
class Plan:
    """A fit on valid `events`. `OnlineMetaWrapper.fit` explains the options."""

    events: Events
    epochs: int
    fresh_ids: bool
    checkpoint: StrPath | None
    progress: Progress
    cut: InitVar[int | str]
    share: InitVar[float]

    def __post_init__(self, cut: int | str, share: float) -> None:
        if not (isinstance(share, int | float) and 0 < share <= 1):
            raise SettingError(f"share must be above 0 and at most 1, not {share!r}.")
        first = self.events.t[int((1 - share) * len(self.events)) :][:1]
        end = int(torch.searchsorted(self.events.t.contiguous(), first).sum())
        self.observed = split_chunks(self.events[:end], end // _OBSERVED_PERIODS + 1)
        self.periods = [part for part in split_periods(self.events[end:], cut) if len(part)]
        self._way_back: State | None = None

    def go_to_start(self, model: HistoryModel) -> None:
        """Take `model` past the events that are only `observed`, to the first of the `periods`."""
        if self._way_back:
            model.restore(self._way_back)
            return
        model.reset()
        for period in self.observed:
            model.append(period)
        # Any other state depends on the weights, which move between the calls.
        self._way_back = history_alone(model) if self.observed else None


class Fit:
    """Trains the model of `objective` by `plan`, and leaves its temporal state anywhere."""

    def __init__(self, objective: Objective, plan: Plan) -> None:
        self.model, self.settings = objective.model, objective.settings
        if plan.epochs and len(plan.periods) < 2 and self.settings.advance == "period":
            raise EventError(
                "The events fill only one period, so there is no next one to learn to predict. "
                'Give more periods and distinct times, or use advance="event" (--advance event).'
            )
        self.objective = objective
        self.plan = plan
        self.adam, self.steps = Adam(self.model, self.settings.fit_lr), 0
        ids = tables(self.model)
        restarts = plan.fresh_ids and len(ids) < len(self.adam.parameters)
        self.first_ids = {name: p.detach().clone() for name, p in ids.items() if restarts}
        self.processes = Processes(self.model, self._identity)

    def run(self, fixed: Sequence[Tensor]) -> None:
        """Train all but the `fixed` weights."""
        for epoch in range(self._resume(self.plan.checkpoint), self.plan.epochs):
            with frozen(fixed):
                report = EpochReport(epoch=epoch, loss=self._train(epoch))
            if not all(bool(p.isfinite().all()) for p in self.adam.parameters.values()):
                raise SettingError(
                    f"Training diverged in epoch {epoch + 1}: the weights are not finite. Lower "
                    "fit_lr, or give the model a time_origin and a time_unit that keep times small."
                )
            (stop,) = self.processes.totals(self.settings.callbacks.tell("on_epoch_end", report))
            if self.plan.checkpoint is not None:
                self._save(self.plan.checkpoint, self.plan.epochs if stop else epoch + 1)
            if stop:
                return

    def _train(self, epoch: int) -> float:
        """One epoch, and its mean loss."""
        model = self.model
        processes = self.processes
        total = self.plan.epochs * len(self.plan.periods)
        losses = []
        self.plan.go_to_start(model)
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

        for done, period in enumerate(self.plan.periods, start=epoch * len(self.plan.periods)):
            self.adam.anneal(min(1.0, 2 - 2 * done / total))
            own = processes.own_part(self.objective.targets(period), self.settings.advance)
            stream = seeded(model.device, self.settings.seed, "fit", done + total * processes.rank)
            with stream, learning(model, statistics=True):
                share = 1 / (len(self.plan.periods) * processes.size)
                self.objective.train([own], step, share_of_epoch=share)
            exchange.after_period()
            self.plan.progress("training", done + 1, total)
        processes.align_buffers()
        loss, count = processes.totals(float(sum(loss.float() for loss in losses)), len(losses))
        return loss / count if count else math.nan

    def _identity(self, settings: object = None) -> str:
        """Tells this fit from one with other events, or with settings that train differently."""
        shapes = {name: value.shape for name, value in self.model.state_dict().items()}
        events = [period.fingerprint(attributes=settings is None) for period in self.plan.periods]
        if settings is None:
            values = (getattr(self.settings, name) for name in _AFFECT_TRAINING)
            settings = [describe(value) if callable(value) else value for value in values]
        parts = settings, self.plan.epochs, list(self.first_ids), shapes, events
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


class Processes:
    """Those that train `model` together: all, if they agree on its weights and on `job()`.

    Otherwise this one is alone. Together, they must make the same calls in the same order.
    """

    def __init__(self, model: HistoryModel, job: Callable[[], object]) -> None:
        self.model = model
        self.rank, self.size = rank_and_size()
        if self.size > 1:
            sums = [float(weight.detach().double().sum()) for weight in model.parameters()]
            digest = list(hashlib.sha256(repr((job(), sums)).encode()).digest())
            if self.totals(*digest) != [byte * self.size for byte in digest]:
                self.rank = 0
                self.size = 1

    def summed(self, tensor: Tensor) -> Tensor:
        return summed(tensor) if self.size > 1 else tensor

    def totals(self, *numbers: float) -> list[float]:
        return self.summed(torch.tensor(numbers, device=self.model.device).float()).tolist()

    def of_first(self, value: Value) -> Value:
        """The `value` that the first process has."""
        box = [value]
        if self.size > 1:
            box = tree_map_only(Tensor, Tensor.cpu, box)
            dist.broadcast_object_list(box, device=self.model.device)
        return box[0]

    def align_buffers(self) -> None:
        """Take the first process's running statistics, and whatever else moves without a step."""
        if self.size > 1:
            state = self.model.state_dict(keep_vars=True)
            buffers = {name: value for name, value in state.items() if not value.requires_grad}
            self.model.load_state_dict(state | self.of_first(buffers))

    def own_part(self, period: MaskedEvents, advance: str) -> MaskedEvents:
        """Some of the sources or else a stretch of time, so that fewer batches hold any target."""
        src = period.events.src
        if advance == "period":
            return period.only(src.unique(return_inverse=True)[1] % self.size == self.rank)
        place = torch.arange(len(src), device=src.device)
        return period.only(place * self.size // len(src) == self.rank)


class Exchange:
    """Keeps the `weights` of several `processes` together while each takes its own steps."""

    def __init__(self, processes: Processes, weights: Mapping[str, Tensor]) -> None:
        self._processes = processes
        self._weights = [w.detach() for w in weights.values() if processes.size > 1 and w.numel()]
        self._agreed = [_as_rows(weight).clone() for weight in self._weights]
        self._steps = 0

    def after_step(self) -> None:
        self._steps += 1
        if self._weights and self._steps % _LOCAL_STEPS == 0:
            self._merge(is_busy=True)

    def after_period(self) -> None:
        """Merge until every process has ended the period, since some take more steps."""
        self._steps = 0
        while self._weights and self._merge(is_busy=False):
            pass

    def _merge(self, *, is_busy: bool) -> bool:
        """Give all the same weights, and say whether any is busy. Only rows that moved travel.

        Moves in unrelated directions add up, as they would in one process. Where the processes
        have learned the same thing, the sum would overshoot, and shrinks towards their mean.
        """
        pairs = list(zip(self._weights, self._agreed, strict=True))
        moves = [(_as_rows(weight) - agreed).float() for weight, agreed in pairs]
        own = [vector_norm(move, dim=1).square() for move in moves]
        *squares, busy = _summed_at_once([*own, own[0].new_tensor([is_busy])])
        moved = [where_set(square != 0) for square in squares]
        sums = _summed_at_once([move[rows] for move, rows in zip(moves, moved, strict=True)])
        for (weight, agreed), square, rows, total in zip(pairs, squares, moved, sums, strict=True):
            share = (_GAIN * square[rows] / total.square().sum(1)).clamp(max=1)
            agreed[rows] += (total * share.unsqueeze(1)).to(agreed.dtype)
            weight.copy_(agreed.view(weight.shape))
        return bool(busy)


def _as_rows(weight: Tensor) -> Tensor:
    return weight.reshape(len(weight) if weight.dim() else 1, -1)


def _summed_at_once(tensors: list[Tensor]) -> list[Tensor]:
    """In one message, since a message costs more than its bytes."""
    total = summed(torch.cat([tensor.flatten() for tensor in tensors]))
    parts = total.split([tensor.numel() for tensor in tensors])
    return [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]
