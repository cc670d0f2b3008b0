"""Finds what a user's step needs, and they forgot to list."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor

from tgplug._common import seeded
from tgplug.adapters.step.batches import LABEL, Batch, batches_of, loss_of
from tgplug.adapters.step.journal import Change, Journal
from tgplug.adapters.step.model import StepModel, named
from tgplug.adapters.step.parts import kind_of, shown
from tgplug.adapters.step.recording import Recording
from tgplug.core.freezing import weights_before
from tgplug.errors import EventError, ModelError
from tgplug.graph import Events

_NAMES_SHOWN = 4

Variable = tuple[str, Any, Callable[[Any], None]]
"""Its name, its value, and a function that sets it."""


def check_step(model: StepModel, events: Events) -> None:
    """Run the step on `events` twice, with `state` put back in between. Both runs must agree."""
    if not len(events):
        raise EventError("check_model needs some events.")
    variables = list(_variables(model.calls.step, set()))
    outside = Journal({name: value for name, value, _ in variables} | named(list(model.parts)))
    start = outside.present
    try:
        first, weights = _rehearse(model, events, outside)
        between = outside.present
        second, _ = _rehearse(model, events, outside)
        changed = _names(start.changes)
        # Scratch space, such as the `assoc` of PyG's example, ends the same way each time.
        changed_again = _names(
            [c for c in between.changes if kind_of(outside.part(c.path)) != "sealed"]
        )
    except ModelError:
        raise
    except Exception as error:
        raise ModelError(
            f"The step raised {type(error).__name__}: {error}\nPass the events that come next for "
            f"its state, and list in state= what it changes. {_suspects(_names(start.changes))}"
        ) from error
    finally:
        now = {name: value for name, value, _ in _variables(model.calls.step, set())}
        outside.go_to(start)
        for _, value, assign in variables:
            assign(value)
    rebound = [f"`{name}`" for name, value, _ in variables if now.get(name, value) is not value]
    if not torch.allclose(first, second, rtol=1e-5, atol=1e-7, equal_nan=True):
        suspects = _suspects([*rebound, *changed_again, *changed])
        raise ModelError(
            "The step gives another loss when it is repeated, so it has state or a random "
            f"generator that state= does not list. {suspects}"
        )
    if changed_again:
        warnings.warn(f"{_suspects(changed_again)} That will see each rehearsal.", stacklevel=3)
    _check_learning(model, events, first, weights)
    model.snapshot()  # It refuses what a checkpoint cannot hold.


def _rehearse(model: StepModel, events: Events, outside: Journal) -> tuple[Tensor, set[Tensor]]:
    """The losses, and the weights that they depend on."""
    losses = []
    weights: set[Tensor] = set()

    def note(batch: Batch, result: Any) -> None:
        loss = loss_of(result, batch)
        losses.append(loss.detach().flatten())
        weights.update(weights_before(loss.grad_fn))

    size = min(model.batch_size, -(-len(events) // 2))
    stream = seeded(model.device, "check")
    recording = Recording(outside.roots, leaving=[model, *model.captured()], strict=False)
    try:
        with model.rehearsal(), recording.stepping(), stream, torch.enable_grad():
            model.run(batches_of(events, size), note)
    finally:
        recording.detach()
        outside.record(recording.close())
    return torch.cat(losses), weights


def _check_learning(model: StepModel, events: Events, losses: Tensor, weights: set[Tensor]) -> None:
    listed = set(model.parameters())
    awaits_labels = LABEL in events.attributes and bool(events.attributes[LABEL].isnan().any())
    if not awaits_labels and not losses.isfinite().all():
        raise ModelError("The step's loss is not finite.")
    if not weights & listed and any(weight.requires_grad for weight in listed):
        raise ModelError("The step's loss has no gradient for `modules`. Do not detach it.")
    if missing := weights - listed:
        shapes = ", ".join(sorted({str(list(weight.shape)) for weight in missing}))
        raise ModelError(
            f"The loss depends on weights of shape {shapes} that would be neither trained nor "
            "saved. Add their module to modules=, and freeze it if it should stay as it is."
        )


def _names(changes: list[Change]) -> list[str]:
    """An object's changed attributes are named themselves."""
    paths = [(*c.path, *list(c.values)[:1]) if c.scope == "slots" else c.path for c in changes]
    return list(map(shown, paths))


def _suspects(names: list[str]) -> str:
    listing = ", ".join(list(dict.fromkeys(names))[:_NAMES_SHOWN])
    return f"Outside of state=, the step changes {listing}." if names else ""


def _variables(function: Any, seen: set[int]) -> Iterator[Variable]:
    """Those that `function` reads from outside, and those of the helpers beside it."""
    if id(function) in seen:
        return
    seen.add(id(function))
    if isinstance(function, partial):
        given = {f"args[{i}]": value for i, value in enumerate(function.args)} | function.keywords
        yield from ((name, value, lambda _: None) for name, value in given.items())
        yield from _variables(function.func, seen)
    elif not isinstance(function, FunctionType):
        is_method = isinstance(function, MethodType)
        yield "self", function.__self__ if is_method else function, lambda _: None
        yield from _variables(function.__func__, seen) if is_method else ()
    else:
        names = function.__globals__
        used = [name for name in _global_names(function.__code__) if name in names]
        found: list[Variable] = [(n, names[n], partial(names.__setitem__, n)) for n in used]
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        for name, cell in cells:
            with suppress(ValueError):  # It has no value yet.
                found.append((name, cell.cell_contents, partial(setattr, cell, "cell_contents")))
        yield from found
        for _, value, _ in found:
            if getattr(value, "__globals__", None) is names:
                yield from _variables(value, seen)


def _global_names(code: CodeType) -> list[str]:
    inner = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return [*code.co_names, *(name for each in inner for name in _global_names(each))]
