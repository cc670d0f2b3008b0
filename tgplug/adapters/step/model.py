"""The adapter for the body of a user's own training loop, with its batches and its losses."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary
from torch_geometric.data import TemporalData

from tgplug._common import making_state, other_generators_seeded, seeded
from tgplug.adapters.step.journal import ABSENT, Journal, Path, Reader, Version, Writer, kind_of
from tgplug.adapters.step.recording import Recording
from tgplug.core import HistoryModel, State, TemporalModel
from tgplug.core.history_model import float_like
from tgplug.errors import CheckpointError, ModelError
from tgplug.graph.events import Events, checked_rows
from tgplug.graph.ragged import where_set
from tgplug.storage import prefixed, section

_VERSION = "step/version"
_OURS = "its past"
_TRIAL_EVENTS = 16
LABEL = "y"
TARGET = "/target"
FIRST = "/first"
"""Two attributes [E] that the step does not get: what to learn from, and where periods start."""
_OWN = "own/"


def from_step(
    step: Callable[[TemporalData], Any],
    *,
    modules: Iterable[nn.Module],
    state: Iterable[Any] = (),
    metric: Callable[[TemporalData, Any], Any] | None = None,
    score: Callable[[Tensor, Tensor, Tensor], Tensor] | None = None,
    history: TemporalData | None = None,
) -> TemporalModel:
    """Make a model of the body of your training loop, whatever its network and its task.

    Your own objects go on holding the weights and the state, so your prediction code sees every
    update. However often a period is rehearsed, the state has seen each event once.

    Args:
        step: Takes a batch with all the events' attributes, moves the state, and returns the loss:
            one number, or one for each event. It has no `backward`, optimiser or `detach`.
        modules: All that have weights.
        state: The objects that `step` changes, such as a memory and a neighbour loader.
        metric: `metric(batch, output)`, for a step that returns `loss, output`. It gives one number
            or one for each event, higher for better, and chooses the served weights.
        score: Gives the logits [P] of the links `(src, dst, t)`, each [P]. `recommend` and the
            evaluators need it. What it changes in `state` is undone.
        history: The events that `state` has already seen. They are only logged, so that `recommend`
            knows their destinations, and late and repeated events are recognised.

    Returns:
        The model, ready for `OnlineMetaWrapper`.

    Raises:
        ModelError: If a part of `state` cannot be captured. The message names it.

    Example:
        >>> import tgplug
        >>> head, visits = nn.Linear(1, 1), torch.zeros(4)
        >>> def step(batch):
        ...     guess = head(visits[batch.src, None]).flatten()
        ...     visits.index_add_(0, batch.src, torch.ones(len(batch)))
        ...     return (guess - batch.y) ** 2
        >>> online = tgplug.OnlineMetaWrapper(from_step(step, modules=[head], state=[visits]))
        >>> events = TemporalData(*torch.tensor([[0, 0], [2, 3], [10, 20]]), y=torch.ones(2))
        >>> online.update(events).accepted, visits
        (True, tensor([2., 0., 0., 0.]))
    """
    model = StepModel(Calls(step, metric, score), _listed(modules), _listed(state))
    if history is not None and len(events := model.validate(history)):
        model.grow(events.num_nodes)
        model.history.append(events)
        model.origin = None
    return model


def _listed(given: Any) -> list[Any]:
    """One object stands for a list of it."""
    is_several = isinstance(given, list | tuple | Iterator | type({}.values()))
    return list(given) if is_several else [given]


class Calls(NamedTuple):
    """The user's functions. In here, one that is a module does not become a part a second time."""

    step: Callable[[TemporalData], Any]
    metric: Callable[[TemporalData, Any], Any] | None
    score: Callable[[Tensor, Tensor, Tensor], Tensor] | None


class StepModel(HistoryModel):
    """A partial snapshot is the number of a version in the journal, which it keeps alive."""

    looks_back = False
    scores_pairs = True
    default_settings: Mapping[str, Any] = {
        "loss": "bce",
        "advance": "event",
        "batch_size": 200,
        "lr": 1e-3,
    }
    saved_settings = ("dtypes",)
    batch_size = 200
    """How many events move the state at a time. A wrapper sets it to its own."""

    def __init__(self, calls: Calls, modules: list[nn.Module], state: list[Any]) -> None:
        _require_parts(calls.step, modules, state)
        super().__init__(0, like=float_like(*modules))
        self.parts = nn.ModuleList(modules)
        self.calls = calls
        self.dtypes: dict[str, str] = {}
        """In which the ids and the times were last given."""
        self.journal = Journal(named(state))
        self._only_read: dict[Path, bool] = {}
        """For each large table that a step has had, whether all have left it as it was."""
        self._versions = WeakTensorKeyDictionary()
        self._loaded: list[Version] = []
        self.origin: weakref.ref[Version] | None = weakref.ref(self.journal.present)
        """The state before the history's first event, for as long as a snapshot leads there."""
        self._turn = threading.RLock()
        reached = [part for part in self.captured() if isinstance(part, nn.Module)]
        listed = {part for part in reached if kind_of(part) == "object"}
        norms = [m for m in self.parts.modules() if getattr(m, "track_running_stats", False)]
        self.journal.roots["statistics"] = norms
        self.keep_modes = set(filter(_holds_a_table, listed)) - set(norms)
        """A memory's mode decides what its state means, so only the user changes it."""
        self._holders = {*listed, *norms}
        self._unlisted = set(self.parts.modules()) - set(nn.ModuleList(reached + norms).modules())
        self._register_state_dict_hook(_without_state)
        self._register_load_state_dict_pre_hook(_with_present_state, with_module=True)

    @property
    def can_reset(self) -> bool:
        return bool(self.origin and self.origin())

    def received(self, data: TemporalData | Events) -> Events:
        if isinstance(data, TemporalData):
            fields = data.to_dict().items()
            self.dtypes = {name: str(v.dtype) for name, v in fields if torch.is_tensor(v)}
        return whole_rows(data)

    def validate(self, data: TemporalData | Events) -> Events:
        events = super().validate(self.received(data))
        known = self.history.attributes.get(LABEL)
        if known is None or LABEL in events.attributes or not known.is_floating_point():
            return events
        unknown = known.new_full((len(events), *known.shape[1:]), torch.nan)
        return replace(events, attributes={**events.attributes, LABEL: unknown})

    def append(self, events: Events) -> None:
        with torch.no_grad(), seeded(self.device, "observe", self.history.total):
            self.run(batched(events, self.batch_size))
        super().append(events)

    def run(
        self, batches: Sequence[Events], use: Callable[[Batch, Any], None] | None = None
    ) -> None:
        """Move the state through `batches`, and `use` each with what the step returned."""
        if not batches:
            return
        start = self.journal.present
        with self._recording() as recording:
            for events in batches:
                batch = Batch.of(events, self.dtypes)
                with recording.stepping():
                    result = self.calls.step(batch)
                if torch.is_grad_enabled() and events is not batches[-1]:
                    recording.detach()
                if use is not None:
                    use(batch, result)
        changed = {change.path for change in start.changes}
        for path, table in recording.large.items():
            is_same = path not in changed and self.journal.part(path) is table
            self._only_read[path] = self._only_read.get(path, True) and is_same

    @contextmanager
    def rehearsal(self) -> Iterator[None]:
        """Undo what the block does to the user's state."""
        with self._turn:
            start = self.journal.present
            try:
                yield
            finally:
                self.journal.go_to(start)

    def trial_output(self, sample: Events) -> Tensor:
        losses = []
        with self.rehearsal():
            batches = batched(sample[: 2 * _TRIAL_EVENTS], _TRIAL_EVENTS)
            self.run(batches, lambda batch, result: losses.append(loss_of(result, batch).sum()))
        return torch.stack(losses).sum()

    def score_rows(self, src: Tensor, dst: Tensor, t: Tensor) -> Tensor:
        if (score := self.calls.score) is None:
            raise ModelError("This call ranks links. Pass score= to from_step, which scores them.")
        grid = torch.broadcast_tensors(src.unsqueeze(1), dst, t.unsqueeze(1))
        links = as_given(grid, self.dtypes).values()
        with self.rehearsal(), self._recording() as recording:
            with recording.stepping():
                logits = score(*(field.flatten() for field in links))
            if not isinstance(logits, Tensor) or logits.numel() != grid[0].numel():
                raise ModelError(f"score must return a tensor of {grid[0].numel()} logits here.")
            return logits.reshape(grid[0].shape).clone()

    def snapshot(self, nodes: Tensor | None = None, depth: int = 0) -> State:
        number = torch.tensor(self.journal.present.number, device="cpu")
        self._versions[number] = self.journal.present
        saved = super().snapshot(nodes, depth) | {_VERSION: number}
        if nodes is not None:
            return saved
        modes = [part.training for part in self.parts.modules()]
        parts = self.journal.roots | {_OURS: (self.journal.stored(), self._only_read, modes)}
        return saved | prefixed("step/stored", Writer(self._only_read).tensors(parts))

    @making_state()
    def restore(self, state: State) -> None:
        version = self._versions.get(state[_VERSION])
        stored = section("step/stored", state)
        if version is None and not stored:
            raise ModelError("This partial snapshot is not one of this model's.")
        self.journal.go_to(version or self.journal.present)
        super().restore(state)
        if not stored:
            return
        found = Reader(stored, self.device).parts(self.journal.roots | {_OURS: ABSENT})
        for name, root in self.journal.roots.items():
            if found[name] is not root and not isinstance(root, tuple):
                raise CheckpointError(f"The checkpoint is of another model: its `{name}` differs.")
        versions, self._only_read, modes = found[_OURS]
        for part, is_training in zip(self.parts.modules(), modes, strict=False):
            part.training = is_training
        if version is None:
            self._loaded = self.journal.resume(versions, int(state[_VERSION]))
            self.origin = None if self.history.total else weakref.ref(self.journal.present)

    def keep_way_back(self, snapshots: Iterable[State]) -> None:
        for number in (snapshot[_VERSION] for snapshot in snapshots if snapshot):
            self._versions[number] = self.journal.alive[int(number)]
        self._loaded = []

    def reset(self) -> None:
        if self.origin is None or (origin := self.origin()) is None:
            raise ModelError(
                "This call starts again from the first event, and only your own code can take "
                "your state that far back. Reset it, and pass it to from_step anew."
            )
        self.journal.go_to(origin)
        super().reset()

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise ModelError(
            "A model from from_step cannot be copied or pickled, since the copy's step would go on "
            "using your objects. Build them again, and use the wrapper's `save` and `load`."
        )

    def captured(self) -> list[Any]:
        """The objects that `state` holds, apart from the entries of large dicts."""
        recording = Recording(self.journal.roots, self._only_read)
        found = list(recording.seen.values())
        recording.close()
        return found

    @contextmanager
    def _recording(self) -> Iterator[Recording]:
        """For the user's code, which may draw from any generator, and may call `train()`."""
        modes = {part: part.training for part in self.parts.modules()}
        unlisted = self._unlisted_buffers()
        recording = Recording(self.journal.roots, self._only_read)
        try:
            with other_generators_seeded():
                yield recording
            recording.detach()
        except BaseException as error:
            recording.strict = False
            recording.detach()
            if recording.locked and "read-only" in str(error):
                self._only_read |= dict.fromkeys(recording.locked, False)
                raise ModelError(
                    "The step wrote to an array that it had only read so far. Nothing has changed, "
                    "and such arrays are now copied, so call again."
                ) from error
            raise
        finally:
            self.journal.record(recording.close())
            for part, is_training in modes.items():
                part.training = is_training
        recording.require_complete()
        for name, _ in unlisted.items() - self._unlisted_buffers().items():
            raise ModelError(f"The step has changed `{name}`. Restore it, and add it to state=.")

    def _unlisted_buffers(self) -> dict[str, int]:
        """How often each was written to. A memory outside of `state` would see each rehearsal."""
        held: Any = (
            (m, *item) for m in self._unlisted for item in (m._buffers | m._parameters).items()
        )
        return {f"{type(m).__name__}.{n}": t._version for m, n, t in held if kind_of(t) == "tensor"}

    def state_in_weights(self, prefix: str) -> State:
        """What a `state_dict` would hold that is state here."""
        found: State = {}
        for path, part in self.parts.named_modules(prefix=f"{prefix}parts", remove_duplicate=False):
            if part in self._holders:
                own = (*part.named_buffers(recurse=False), *part.named_parameters(recurse=False))
                kept = (item for item in own if item[0] not in part._non_persistent_buffers_set)
                found |= {f"{path}.{n}": v for n, v in kept if kind_of(v) != "fixed"}
        return found


def _holds_a_table(module: nn.Module) -> bool:
    own = vars(module) | module._buffers | module._parameters
    return any(kind_of(part) in ("tensor", "array") for part in own.values())


def _without_state(model: StepModel, weights: State, prefix: str, _: Any) -> None:
    for name in model.state_in_weights(prefix):
        weights.pop(name, None)


def _with_present_state(model: StepModel, weights: State, prefix: str, *_: Any) -> None:
    weights |= model.state_in_weights(prefix)


def named(parts: list[Any]) -> dict[str, Any]:
    """By class, and numbered where that is not enough."""
    names = [type(part).__name__ for part in parts]
    numbered = (
        f"{n}#{names[: i + 1].count(n)}" if names.count(n) > 1 else n for i, n in enumerate(names)
    )
    return dict(zip(numbered, parts, strict=True))


def _require_parts(step: Any, modules: list[Any], state: list[Any]) -> None:
    if not callable(step):
        raise ModelError(f"step must be a function of a batch, not {type(step).__name__}.")
    for module in modules:
        if not isinstance(module, nn.Module):
            raise ModelError(
                f"modules must be torch modules, and a {type(module).__name__} is none. "
                "Objects that the step changes go in state=, and loose weights in a ParameterList."
            )
    for part in state:
        if kind_of(part) in ("value", "fixed"):
            raise ModelError(
                f"state has a {type(part).__name__}, which cannot be changed in place. "
                "List the object that holds it, or keep it in a dict or a SimpleNamespace."
            )


def whole_rows(data: TemporalData | Events) -> Events:
    """As `checked_rows`, but what `Events` would drop or reshape is kept under another name."""
    if not isinstance(data, TemporalData):
        return checked_rows(data)
    msg = getattr(data, "msg", None)
    is_usual = not torch.is_tensor(msg) or (
        msg.is_floating_point() and msg.dim() == 2 and msg.size(1)
    )
    own = ("neg_dst", "weight") if is_usual else ("neg_dst", "weight", "msg")
    fields = {_OWN + n if n in own else n: values for n, values in data.to_dict().items()}
    return checked_rows(TemporalData(**fields))


def batched(events: Events, size: int) -> list[Events]:
    """Plain slices, as a loader makes them, from the start of each period."""
    starts = where_set(events.attributes[FIRST]).tolist() if FIRST in events.attributes else []
    periods = [events[first:end] for first, end in pairwise(sorted({0, *starts, len(events)}))]
    return [p[first : first + size] for p in periods for first in range(0, len(p), size)]


def as_given(links: Sequence[Tensor], dtypes: Mapping[str, str]) -> dict[str, Tensor]:
    """Copies of `src`, `dst` and `t`, in the user's `dtypes`."""
    types = {name: getattr(torch, dtype.removeprefix("torch.")) for name, dtype in dtypes.items()}
    fields = zip(("src", "dst", "t"), links, strict=True)
    return {name: values.to(types.get(name, values.dtype), copy=True) for name, values in fields}


class Batch(TemporalData):
    """Has the `n_id` that PyG's `TemporalDataLoader` adds, but computes it only if it is read."""

    @staticmethod
    def of(events: Events, dtypes: Mapping[str, str]) -> Batch:
        """With copies, since the step may keep them or write to them."""
        given = (
            {"msg": events.msg, **events.attributes} if events.msg.size(1) else events.attributes
        )
        others = {
            n.removeprefix(_OWN): v.clone() for n, v in given.items() if n not in (TARGET, FIRST)
        }
        return Batch(**as_given([events.src, events.dst, events.t], dtypes), **others)

    def __getattr__(self, key: str) -> Any:
        if key == "n_id" and key not in self:
            ends = [self[name] for name in ("src", "dst", "neg_dst") if name in self]
            self.n_id = torch.cat([end.flatten() for end in ends]).unique()
        return super().__getattr__(key)


def loss_of(result: Any, batch: Batch) -> Tensor:
    """The loss [] or [B] in what a step returned."""
    loss = result[0] if isinstance(result, tuple) and result else result
    if not isinstance(loss, Tensor):
        raise ModelError(f"The step must return its loss as a tensor, not {type(loss).__name__}.")
    return by_event(loss, batch, "The step")


def by_event(values: Tensor, batch: Batch, giver: str) -> Tensor:
    """`values` as one number [] or as one for each event [B]."""
    if values.shape[:1] == (len(batch),) and values.numel():
        return values.reshape(len(batch), -1).mean(1)
    if values.numel() != 1:
        raise ModelError(
            f"{giver} must return one number, or one for each of the batch's {len(batch)} events, "
            f"not shape {list(values.shape)}."
        )
    return values.reshape(())
