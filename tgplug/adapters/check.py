"""Tests a user's model: the contract's guarantees, or what they forgot to list for a step."""

import random
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import TemporalData

from tgplug._common import global_generator, mode, other_generators_seeded, seeded
from tgplug.adapters.step.journal import Change, Journal, kind_of, shown
from tgplug.adapters.step.model import LABEL, Batch, StepModel, batched, loss_of, named
from tgplug.adapters.step.recording import Recording
from tgplug.core import State, TemporalModel
from tgplug.core.freezing import weights_before
from tgplug.core.history_model import float_like
from tgplug.core.model_wrapper import with_history
from tgplug.errors import EventError, ModelError
from tgplug.graph.events import Events, as_events, in_time_order, split_chunks

_SAMPLE = 600
_QUERIES = 32
_NAMES_SHOWN = 4

Variable = tuple[str, Any, Callable[[Any], None]]
"""Its name, its value, and a function that sets it."""


def check_model(model: TemporalModel, events: TemporalData) -> None:
    """Test `model` against the contract on the first few hundred `events`, and leave it as it was.

    For a model from `from_step`, pass the events that come next. It is tested for state and weights
    that you forgot to list.

    Raises:
        ModelError: Lists each guarantee that fails, and what to do about it.

    Example:
        >>> import tgplug
        >>> events = tgplug.datasets.load("collegemsg").events[:100]
        >>> check_model(tgplug.models.build_model("edgebank", events), events)
    """
    if isinstance(model, StepModel):
        check_step(model, in_time_order(model.received(events)).to(model.device)[:_SAMPLE])
        return
    history_model = with_history(model)
    sample = split_chunks(as_events(events).to(float_like(model).device), _SAMPLE)
    if not sample or len(sample[0].t.unique()) < 4:
        raise EventError("check_model needs events at 4 or more distinct times.")
    failures: dict[str, list[str | None]] = {}
    stream = seeded(history_model.device, "check")
    with history_model.transaction(commit=False), stream, other_generators_seeded():
        model.grow(max(model.num_nodes, sample[0].num_nodes))
        for check in (f for name, f in vars(_Trial).items() if name.startswith("check_")):
            try:
                with mode(model, training=False), torch.no_grad():
                    cure = check(_Trial(model, sample[0]))
            except Exception as error:
                cure = f"It raised {type(error).__name__}: {error}"
            if cure:
                failures.setdefault(cure, []).append(check.__doc__)
    lines = [f"{type(model).__name__} breaks the model contract:"]
    for cure, clauses in failures.items():
        # One exception that stops several checks is one fault, and says nothing of their clauses.
        subject = clauses[0] if len(clauses) == 1 else f"{len(clauses)} checks could not run."
        lines.append(f"- {subject} {cure}")
    if failures:
        raise ModelError("\n".join(lines))


class _Trial:
    """A model that has observed `past`, and queries from the `future` that follows.

    Each `check_` method states a guarantee in its docstring, and gives the cure if it fails.
    """

    def __init__(self, model: TemporalModel, events: Events) -> None:
        times = events.t.unique()
        split = int((events.t < times[len(times) // 2]).sum())
        self.model = model
        self.past = events[:split]
        self.future = events[split:]
        self.queries = self.future[:_QUERIES]
        model.reset()
        self.observe(self.past)

    def observe(self, events: Events) -> None:
        self.model.observe(events.to_pyg())

    def scores(self, queries: Events | None = None) -> Tensor:
        queries = queries or self.queries
        return self.model.score(queries.src, queries.dst, queries.t)

    def everything(self) -> State:
        state = self.model.snapshot() | dict(self.model.state_dict())
        return {name: value.clone() for name, value in state.items()}

    def check_logits(self) -> str | None:
        """Scores are finite logits, shaped like `dst`, with gradients."""
        q = self.queries
        with torch.enable_grad():
            flat = self.scores()
            wide = self.model.score(q.src, q.dst.expand(len(q), -1), q.t)
        if flat.shape != q.dst.shape or wide.shape != (len(q), len(q)):
            return "Return [B] for `dst` [B], and [B, K] for `dst` [B, K]."
        if not wide.isfinite().all():
            return "Look for a division by zero on nodes without history, or for raw Unix times."
        if any(p.requires_grad for p in self.model.parameters()) and not flat.requires_grad:
            return "Do not detach the scores or compute them under no_grad."
        return None

    def check_reads(self) -> str | None:
        """Reads change nothing."""
        before = self.everything()
        first = self.scores()
        self.model.train().eval().train().eval()
        if _equal(self.scores(), first) and _same(self.everything(), before):
            return None
        return "Change state only in `observe`, not `score`, `train` or `eval`; no dropout in eval."

    def check_no_leak(self) -> str | None:
        """No score depends on an event at its own time or later."""
        tie = self.future[self.future.t == self.future.t[0]]
        asked = self.queries
        asked = Events(asked.src, asked.dst, tie.t[:1].expand(len(asked)).contiguous(), asked.msg)
        before = self.scores(asked)
        self.observe(tie)
        if not _close(self.scores(asked), before):
            return "Hide the newest timestamp's events from queries at that same time."
        self.observe(self.future[len(tie) :])
        try:
            looked_back = self.scores(asked)
        except ValueError:
            return None
        if _close(looked_back, before):
            return None
        return "Use only events strictly before `t`, or raise a ValueError for a query in the past."

    def check_replay(self) -> str | None:
        """Replay is exact."""
        start = self.model.snapshot()
        first = self.scores()
        ends = []
        for _ in range(3):
            self.observe(self.future)
            ends.append(self.everything())
            self.model.restore(start)
            if not _equal(self.scores(), first) or not _same(ends[0], ends[-1]):
                return "Put all temporal state in `snapshot`, and copy it there and in `restore`."
        self.model.reset()
        self.observe(self.past)
        return None if _equal(self.scores(), first) else "Clear all temporal state in `reset`."

    def check_rows(self) -> str | None:
        """A row's score does not depend on the rest of its batch."""
        q = self.queries
        alone = torch.cat([self.scores(q[row : row + 1]) for row in range(len(q))])
        wide = self.model.score(q.src, q.dst.expand(len(q), -1), q.t)
        if _close(self.scores(), alone) and _close(wide.diagonal(), alone):
            return None
        return "Do not normalise, pool or aggregate across the rows of a batch in eval mode."

    def check_exact_time(self) -> str | None:
        """Time is exact."""
        if self.model.last_time == self.past.t[-1].item():
            return None
        return "Keep times as int64 or float64, and set `last_time` in `observe`."

    def check_refusal(self) -> str | None:
        """Late events are refused, and a refused call changes nothing."""
        before = self.everything()
        try:
            self.observe(self.past)
        except ValueError:
            return None if _same(self.everything(), before) else "Check before changing anything."
        return "Raise a ValueError in `observe` for events older than `last_time`."

    def check_random_state(self) -> str | None:
        """The global random state is left alone."""
        device = float_like(self.model).device
        before = _generators(device)
        self.scores()
        self.observe(self.future)
        used = [name for name, state in _generators(device).items() if state != before[name]]
        return f"Draw nothing in eval mode. It drew from {' and '.join(used)}." if used else None


def _same(a: State, b: State) -> bool:
    return a.keys() == b.keys() and all(_equal(a[name], b[name]) for name in a)


def _equal(a: Tensor, b: Tensor) -> bool:
    """Bit for bit, except on a GPU, where a scatter's sums do not repeat exactly."""
    return _close(a, b) if a.is_floating_point() and not a.is_cpu else torch.equal(a, b)


def _close(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and torch.allclose(a, b, rtol=1e-5, atol=1e-5)


def _generators(device: torch.device) -> dict[str, object]:
    _, words, *place = np.random.get_state()
    places = {torch.device("cpu"), device}
    states = {f"torch on {p.type}": global_generator(p).get_state().tolist() for p in places}
    return states | {"NumPy": (list(words), place), "Python's random": random.getstate()}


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
    recording = Recording(outside.roots, {}, leaving=[model, *model.captured()], strict=False)
    try:
        with model.rehearsal(), recording.stepping(), stream, torch.enable_grad():
            model.run(batched(events, size), note)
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
