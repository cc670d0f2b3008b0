"""The offline stage: ordinary training, with meta-training in or after its last epoch."""

import hashlib
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import torch

from tgplug._common import Progress, seeded
from tgplug.adapters import HistoryModel
from tgplug.errors import CheckpointError, SettingError
from tgplug.graph import Events
from tgplug.online.batches import Span
from tgplug.online.descent import gradients
from tgplug.online.lessons import losses
from tgplug.online.meta import meta_train
from tgplug.online.objective import Objective
from tgplug.online.optimizer import Adam
from tgplug.online.settings import Settings
from tgplug.online.update import Reducer
from tgplug.online.weights import learning, tables, trainable
from tgplug.storage import MANIFEST, StrPath, prefixed, read_checkpoint, section, write_checkpoint

_KIND = "an unfinished fit"
# Tasks come from this newest share of the periods.
_TASK_SHARE = 0.25


class Fit:
    """Trains `model` on non-empty `periods`. Its temporal state is left anywhere."""

    def __init__(
        self,
        model: HistoryModel,
        periods: Sequence[Events],
        settings: Settings,
        reducer: Reducer | None,
        epochs: int,
        fresh_ids: bool,
        progress: Progress,
    ) -> None:
        self.model, self.periods, self.settings, self.reducer = model, periods, settings, reducer
        self.epochs, self.progress = epochs, progress
        self.objective = Objective(settings, torch.cat([p.dst for p in periods]).unique())
        self.adam = Adam(model, settings.fit_lr)
        wanted = max(round(_TASK_SHARE * len(periods)), settings.support + 2)
        self.first_task = len(periods) - wanted
        self.meta = settings.meta if settings.meta_steps and self.first_task >= 2 else None
        weights = set(trainable(model).values())
        ids = tables(model) & weights
        self.first_ids = {p: p.detach().clone() for p in ids if fresh_ids and ids != weights}

    def run(self, checkpoint: StrPath | None) -> dict[str, float]:
        """Train, and return the meta-learned gains on the learning rate."""
        everything = range(len(self.periods))
        # Rates are learned on periods that the last epoch has yet to reach, as after deployment.
        head = everything[: self.first_task] if self.meta == "rates" and self.epochs else everything
        for epoch in range(self._resume(checkpoint), self.epochs):
            self.model.reset()
            for table, values in self.first_ids.items():
                table.detach().copy_(values)
            self._train(epoch, head if epoch + 1 == self.epochs else everything)
            if checkpoint is not None and epoch + 1 < self.epochs:
                self._save(checkpoint, epoch + 1)
        if self.meta is None:
            return {}
        if head == everything:
            self.model.reset()
            for period in self.periods[: self.first_task]:
                self.model.advance(period)
        gains = meta_train(
            self.model, self.periods, self.first_task, self.objective, self.reducer, self.progress
        )
        self._train(self.epochs - 1, everything[len(head) :])
        return gains

    def _train(self, epoch: int, indexes: range) -> None:
        model, count = self.model, len(self.periods)
        for index in indexes:
            done = epoch * count + index
            self.adam.anneal(min(1.0, 2 - 2 * done / (self.epochs * count)))
            with (
                learning(model, statistics=True),
                seeded(model.device, self.settings.seed, "fit", epoch, index),
            ):
                for loss in losses(model, [Span.whole(self.periods[index])], self.objective):
                    self.adam.step(gradients(loss, self.adam.parameters))
            self.progress("training", done + 1, self.epochs * count)
        if not all(bool(p.isfinite().all()) for p in self.adam.parameters.values()):
            raise SettingError(
                f"Training diverged in epoch {epoch + 1}: the weights are not finite. Lower fit_lr, "
                "or give the model a time_origin and a time_unit that keep its times small."
            )

    def _identity(self) -> str:
        """Tells this fit from one with other events or settings."""
        shapes = {name: value.shape for name, value in self.model.state_dict().items()}
        events = [period.fingerprint() for period in self.periods]
        parts = asdict(self.settings), self.epochs, len(self.first_ids), shapes, events
        return hashlib.sha256(repr(parts).encode()).hexdigest()

    def _save(self, checkpoint: StrPath, epochs_done: int) -> None:
        tensors = prefixed("weights", self.model.state_dict()) | prefixed("adam", self.adam.state())
        ids = {n: self.first_ids[p] for n, p in self.adam.parameters.items() if p in self.first_ids}
        meta = {"identity": self._identity(), "epochs_done": epochs_done}
        write_checkpoint(checkpoint, _KIND, meta, tensors | prefixed("first_ids", ids))

    def _resume(self, checkpoint: StrPath | None) -> int:
        """Load the last finished epoch, if there is one, and say how many are done."""
        if checkpoint is None or not (Path(checkpoint) / MANIFEST).exists():
            return 0
        meta, tensors = read_checkpoint(checkpoint, _KIND)
        if meta["identity"] != self._identity():
            raise CheckpointError(
                f"{checkpoint} holds a fit with other events, settings or model. "
                "Repeat that fit exactly, or name an empty folder."
            )
        self.model.load_state_dict(section("weights", tensors))
        self.adam.load(section("adam", tensors))
        for name, values in section("first_ids", tensors).items():
            self.first_ids[self.adam.parameters[name]] = values
        return int(meta["epochs_done"])
