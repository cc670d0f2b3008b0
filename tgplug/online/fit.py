"""Ordinary training, which can stop after any epoch and resume."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

from tgplug._common import Progress, seeded
from tgplug.adapters import HistoryModel
from tgplug.errors import CheckpointError, SettingError
from tgplug.graph import Events
from tgplug.online.batches import Span
from tgplug.online.descent import gradients
from tgplug.online.lessons import losses
from tgplug.online.objective import Objective
from tgplug.online.optimizer import Adam
from tgplug.online.weights import learning, tables
from tgplug.storage import MANIFEST, StrPath, prefixed, read_checkpoint, section, write_checkpoint

_KIND = "an unfinished fit"


class Fit:
    """Trains `model` on non-empty `periods`, oldest first. Its temporal state is left anywhere."""

    def __init__(
        self,
        model: HistoryModel,
        periods: Sequence[Events],
        objective: Objective,
        *,
        epochs: int,
        fresh_ids: bool,
    ) -> None:
        self.model, self.periods, self.objective, self.epochs = model, periods, objective, epochs
        self.adam = Adam(model, objective.settings.fit_lr)
        ids = {name: p for name, p in self.adam.parameters.items() if p in tables(model)}
        restarts = fresh_ids and len(ids) < len(self.adam.parameters)
        self.first_ids = {name: p.detach().clone() for name, p in ids.items() if restarts}

    def run(self, checkpoint: StrPath | None, progress: Progress) -> None:
        for epoch in range(self._resume(checkpoint), self.epochs):
            self._train(epoch, progress)
            if not all(bool(p.isfinite().all()) for p in self.adam.parameters.values()):
                raise SettingError(
                    f"Training diverged in epoch {epoch + 1}: the weights are not finite. Lower "
                    "fit_lr, or give the model a time_origin and a time_unit that keep times small."
                )
            if checkpoint is not None:
                self._save(checkpoint, epoch + 1)

    def _train(self, epoch: int, progress: Progress) -> None:
        model, total = self.model, self.epochs * len(self.periods)
        model.reset()
        for name, values in self.first_ids.items():
            self.adam.parameters[name].detach().copy_(values)
            self.adam.forget(name)
        for done, period in enumerate(self.periods, start=epoch * len(self.periods)):
            self.adam.anneal(min(1.0, 2 - 2 * done / total))
            stream = seeded(model.device, self.objective.settings.seed, "fit", done)
            with stream, learning(model, statistics=True):
                for loss in losses(model, [Span.whole(period)], self.objective):
                    self.adam.step(gradients(loss, self.adam.parameters))
            progress("training", done + 1, total)

    def _identity(self) -> str:
        """Tells this fit from one with other events or settings."""
        shapes = {name: value.shape for name, value in self.model.state_dict().items()}
        events = [period.fingerprint() for period in self.periods]
        parts = self.objective.settings, self.epochs, list(self.first_ids), shapes, events
        return hashlib.sha256(repr(parts).encode()).hexdigest()

    def _save(self, checkpoint: StrPath, epochs_done: int) -> None:
        tensors = (
            prefixed("weights", self.model.state_dict())
            | prefixed("adam", self.adam.state())
            | prefixed("first_ids", self.first_ids)
        )
        meta = {"identity": self._identity(), "epochs_done": epochs_done}
        write_checkpoint(checkpoint, _KIND, meta, tensors)

    def _resume(self, checkpoint: StrPath | None) -> int:
        """Load the last finished epoch, if there is one, and say how many are done."""
        if checkpoint is None or not (Path(checkpoint) / MANIFEST).exists():
            return 0
        meta, tensors = read_checkpoint(checkpoint, _KIND)
        if meta["identity"] != self._identity():
            raise CheckpointError(
                f"{checkpoint} holds a fit with other events, settings or model. "
                "Repeat that fit exactly, or delete the folder."
            )
        self.model.load_state_dict(section("weights", tensors))
        self.adam.load(section("adam", tensors))
        self.first_ids = section("first_ids", tensors)
        return int(meta["epochs_done"])
