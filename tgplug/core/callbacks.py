"""Tells a user's objects how training goes."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from tgplug.errors import CheckpointError, SettingError

_HOOKS = ("on_step", "on_epoch_end", "on_update_end")


@dataclass(frozen=True, kw_only=True)
class StepReport:
    """One optimiser step.

    Attributes:
        phase: `"fit"`, `"update"`, or `"task"` for a task of new classes.
        step: Its number within that call, from 0.
        loss: The batch's loss, on the model's device. Reading it waits for a GPU.
    """

    phase: str
    step: int
    loss: Tensor


@dataclass(frozen=True, kw_only=True)
class EpochReport:
    """One finished pass over the training data.

    Attributes:
        epoch: Its number, from 0.
        loss: The mean loss of its steps.
    """

    epoch: int
    loss: float


class Callback:
    """Watches training. Any object with one or more of these methods will do.

    Example:
        >>> import tgplug
        >>> class StopAfterOne(Callback):
        ...     def on_epoch_end(self, report):
        ...         print("finished epoch", report.epoch)
        ...         return True
        >>> events = tgplug.datasets.load("collegemsg").events[:300]
        >>> model = tgplug.models.build_model("attentive", events, dim=8)
        >>> online = tgplug.OnlineMetaWrapper(model, callbacks=[StopAfterOne()])
        >>> online = online.fit(events, periods=3, epochs=10)
        finished epoch 0
    """

    def on_step(self, report: StepReport) -> None:
        """Called after each optimiser step."""

    def on_epoch_end(self, report: EpochReport) -> bool | None:
        """Called after each epoch, when the model can be scored. Return `True` to stop early."""
        return None

    def on_update_end(self, report: Any) -> None:
        """Called with the `UpdateReport` of each `update`, once the update is complete."""


class Callbacks(tuple[Any, ...]):
    """A user's callbacks, checked."""

    def __new__(cls, given: Iterable[Any] = ()) -> "Callbacks":
        callbacks = tuple(given) if isinstance(given, Iterable) else (given,)
        for callback in callbacks:
            if isinstance(callback, type) or not any(hasattr(callback, hook) for hook in _HOOKS):
                hooks = ", ".join(_HOOKS)
                raise SettingError(f"callbacks must be objects with any of {hooks}: {callback!r}.")
        return super().__new__(cls, callbacks)

    def tell(self, hook: str, report: Any) -> bool:
        """Call `hook` on all that have it, and say whether any asked to stop."""
        answers = [getattr(each, hook)(report) for each in self if hasattr(each, hook)]
        return any(answers)


def refuse_missing_callbacks(saved: Sequence[str]) -> None:
    """For a load without `callbacks`. One that stops training early shapes the results."""
    if saved:
        raise CheckpointError(
            f"The checkpoint was saved with the callbacks {', '.join(saved)}, and code is not "
            "stored. Pass callbacks= again, or callbacks=[] to go on without them."
        )
