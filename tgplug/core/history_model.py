"""The contract, kept for you: input checks, an event log, and one way back in time."""

import warnings
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch_geometric.data import TemporalData

from tgplug._common import full_precision, making_state, safe_for_times, update_device_attributes
from tgplug.core.contract import PARTIAL, State, TemporalModel, TemporalState, TrainingStage
from tgplug.errors import EventError, LateEventError, ModelError
from tgplug.graph.arrays import is_plain
from tgplug.graph.events import (
    Clock,
    Events,
    as_features,
    as_ids,
    as_tensor,
    as_times,
    checked_rows,
    in_time_order,
    refuse_rows,
)
from tgplug.graph.history import History
from tgplug.storage import prefixed, section

Ranking = Callable[..., Tensor]
"""Gives the logits [B, C] of sources [B] against destinations that were fixed beforehand."""

_WIDEST_GAP = 1_000_000
PAIRS_AT_ONCE = 1 << 18
NODES_AT_ONCE = _COSTLY_PAIRS_AT_ONCE = 1 << 12
_TRIAL_QUERIES = 4

_kept: ContextVar[tuple[State, State] | None] = ContextVar("kept", default=None)


class HistoryModel(TemporalModel):
    """A `TemporalModel` that keeps the events for you. A subclass writes only `score_rows`.

    The plug-ins run on this class, and put any other `TemporalModel` inside one. Its state is its
    `history`, and whatever `add_state` adds. Reads treat an id beyond `num_nodes` as a node without
    events or features; only `observe` and `grow` allocate.

    Args:
        num_nodes: One more than the largest id to make room for at first.
        like: A tensor with the model's device and float type. By default, float32 on the CPU.
        clock: The origin and the unit of time.

    Attributes:
        history: The observed events. `history.events` has them all, and
            `history.neighbors(nodes, t, k)` each node's `k` newest before `t`.
        looks_back: Whether it can score a time in its past. A memory model cannot.
        shares_embeddings: Whether a batch embeds each node once, whatever the times of its events.
            Updates can then afford more negatives.
        default_settings: Its own defaults for the wrapper's `lr`, `steps`, `loss`, `advance`,
            `negatives` and `batch_size`.
        query_attributes: The attributes of a link, such as `edge_type`, that `score_rows` takes
            as keywords.
        saved_settings: Attributes that shape the state or the scores, and so are saved.

    Example:
        >>> import tgplug
        >>> class LastPartner(HistoryModel):
        ...     def score_rows(self, src, dst, t):
        ...         last = self.history.neighbors(src, t, 1)
        ...         return ((last.n_id == dst) & last.mask).float()
        >>> model = LastPartner(4)
        >>> model.observe(TemporalData(*torch.tensor([[0, 0], [2, 3], [10, 20]])))
        >>> model.score([0], [[1, 2, 3]])
        tensor([[0., 0., 1.]])
    """

    looks_back = True
    shares_embeddings = False
    is_built_in = False
    """All its code is tgplug's, whose reading changes nothing and draws no random number."""
    default_settings: Mapping[str, Any] = {}
    query_attributes: tuple[str, ...] = ()
    saved_settings: tuple[str, ...] = ()
    _like: Tensor

    def __init__(
        self, num_nodes: int, *, like: Tensor | None = None, clock: Clock | None = None
    ) -> None:
        super().__init__()
        like = float_like() if like is None else like
        require_float64(like.device)
        self.register_buffer("_like", like.detach().new_empty(0), persistent=False)
        self.history = History(like.device)
        self.clock = clock or Clock()
        self._num_nodes = num_nodes
        self._states: dict[str, TemporalState] = {}

    @property
    def num_nodes(self) -> int:
        return self._num_nodes

    @property
    def last_time(self) -> int | float | None:
        newest = self.newest()
        return None if newest is None else newest.item()

    def newest(self) -> Tensor | None:
        """`last_time` as a tensor."""
        return self.history["t"][-1] if len(self.history) else None

    @property
    def scores_pairs(self) -> bool:
        """Whether the network runs once a pair, not once a node. Training then scores fewer."""
        return False

    @property
    def can_reset(self) -> bool:
        """Whether the state can still go back to before the first event."""
        return True

    @property
    def device(self) -> torch.device:
        return self._like.device

    @property
    def dtype(self) -> torch.dtype:
        return self._like.dtype

    @property
    def node_attributes(self) -> Any:
        """The model's `NodeAttributes`, or `None`."""
        return self._states.get("node_attributes")

    @property
    def id_limit(self) -> int:
        return min(max(self.max_nodes, self.num_nodes), 2**31)

    def score(self, src: Any, dst: Any, t: Any = None, **attributes: Any) -> Tensor:
        """As `TemporalModel.score`. `t=None` is just after everything observed."""
        src = query_nodes(src, "src", self.id_limit, self.device)
        shared = isinstance(dst, Tensor) and dst.dim() == 2 and len(dst) == len(src)
        ids = query_ids(shared_row(dst) if shared else dst, "dst", self.id_limit, self.device)
        shape = dst.shape if shared else ids.shape
        if len(shape) > 2 or shape[0] != len(src):
            wanted = f"[{len(src)}] or [{len(src)}, K]"
            raise EventError(f"`dst` must have shape {wanted}, as `src` does, not {list(shape)}.")
        times = self.read_times(t, len(src))
        if not shape.numel():
            return self._like.new_zeros(shape)
        query = self.read_attributes(attributes, len(src))
        with safe_for_times(self.device):
            scores = self.score_rows(src, ids.reshape(len(ids), -1), times, **query)
        return scores.reshape(shape)

    @abstractmethod
    def score_rows(self, src: Tensor, dst: Tensor, t: Tensor) -> Tensor:
        """Logits [B, K] for checked `src` [B], `dst` [B or 1, K] and `t` [B or 1]."""

    def prepare_ranking(self, dst: Tensor, t: Tensor) -> Ranking:
        """A function from `src` [B] to new logits [B, C] against the distinct `dst` [C] at `t` [1].

        It is kept until the state or the weights change. Override this to do the work that depends
        only on the destinations once.
        """
        return partial(_in_blocks, self, dst, t)

    def suits_arrays(self, part: nn.Module, t: Tensor) -> bool:
        """Whether NumPy can stand in for `part` at `t` [1]: on a CPU, and after all events."""
        if torch.is_grad_enabled() or torch.is_autocast_enabled("cpu") or not is_plain(part):
            return False
        is_on_host = t.is_cpu and self.dtype in (torch.float32, torch.float64)
        return is_on_host and 0 < len(self.history) == int(self.history.bound(t))

    def trial_output(self, sample: Events) -> Tensor:
        """Something that the weights compute on `sample`, which comes next. It changes nothing."""
        with self.transaction(sample.nodes, commit=False):
            self.append(sample)
            last = sample[-_TRIAL_QUERIES:]
            query = last.picked(self.query_attributes)
            return self.score_rows(last.src, last.dst[:, None], self.read_times(None, 1), **query)

    def training_stages(self) -> list[TrainingStage]:
        return self._stages()

    def _stages(self) -> list[TrainingStage]:
        """The stages of tgplug's own models, which call `score_rows` and so pass by `score`."""
        return [TrainingStage(self, partial(score_unchecked, self))]

    def read_attributes(self, given: Mapping[str, Any], rows: int) -> dict[str, Tensor]:
        """Checked `query_attributes` [rows, ...]. Others are left out, with a warning."""
        for name in given.keys() - self.query_attributes:
            cure = f"Give link_pred an argument named `{name}`, or fit anew with the prior."
            warnings.warn(f"This model's scores do not depend on `{name}`. {cure}", stacklevel=3)
        wanted = (name for name in self.query_attributes if name in given)
        return {name: _query_attribute(given[name], name, rows, self.device) for name in wanted}

    def read_times(self, t: Any, rows: int) -> Tensor:
        """Checked query times, [rows] or [1]."""
        times = query_times(t, rows, self.history)
        if not self.looks_back and t is not None and len(self.history):
            rule = f"this model has observed up to {self.last_time} and cannot look back"
            refuse_rows(times < self.history["t"][-1], times, "t", rule, LateEventError)
        return times

    @making_state()
    def observe(self, events: TemporalData | Events) -> None:
        events = self.validate(events)
        if len(events):
            with self.transaction(events.nodes):
                self.append(events)

    def add_state(self, name: str, state: TemporalState) -> None:
        """Keep `state` in step with the history from now on. Snapshots hold it under `name/`."""
        self._states[name] = state

    def received(self, data: TemporalData | Events) -> TemporalData | Events:
        """Sees `data` before any check, for a model that needs what `Events` does not keep."""
        return data

    def validate(self, data: TemporalData | Events) -> Events:
        """`data` checked against this model and its history, in time order. Changes nothing."""
        rows = checked_rows(data)
        refuse_large_ids(rows.src, "src", self.id_limit, self.num_nodes)
        refuse_large_ids(rows.dst, "dst", self.id_limit, self.num_nodes)
        rows = self.history.conform(rows)
        if (newest := self.newest()) is not None and not self.is_unlogged_past(rows):
            rule = f"the history has reached {self.last_time}, and events may not be older"
            refuse_rows(rows.t < newest, rows.t, "t", rule, LateEventError)
        events = in_time_order(rows)
        for state in self._states.values():
            state.validate(events)
        return events

    def is_unlogged_past(self, events: Events) -> bool:
        """Whether `events` are what a user's model observed before it was given a history."""
        newest = None if len(self.history) or not len(events) else self.newest()
        return newest is not None and bool((events.t.min() < newest) & (events.t.max() == newest))

    def append(self, events: Events) -> None:
        """`observe` for valid, non-empty events, without its checks and its transaction."""
        self.grow(events.num_nodes)
        with torch.no_grad(), full_precision(self.device):
            self.history.append(events, **self._notes(events))
            for state in self._states.values():
                state.append(events)

    def _notes(self, events: Events) -> dict[str, Tensor]:
        """Columns [E] of the model's own to store beside `events`, before these are appended."""
        return {}

    def grow(self, num_nodes: int, x: Tensor | None = None) -> None:
        added = max(num_nodes - self.num_nodes, 0)
        if added:
            refuse_large_ids(torch.tensor(num_nodes - 1, device="cpu"), "id", self.id_limit)
        if x is not None:
            x = as_features(x, "x")
            if len(x) != added:
                raise EventError(f"`x` has {len(x)} rows, but {added} nodes are being added.")
        if added:
            with making_state():
                self.resize(num_nodes, x)

    def resize(self, num_nodes: int, x: Tensor | None = None) -> None:
        """Grow, or undo growth."""
        self._num_nodes = num_nodes
        for state in self._states.values():
            state.resize(num_nodes)

    def snapshot(self, nodes: Tensor | None = None, depth: int = 0) -> State:
        """The temporal state. With `nodes` it is partial, and costs only as much as those.

        A partial snapshot holds while only events among `nodes` are observed or undone, and at
        most the `depth` newest of today's events are undone.
        """
        saved = prefixed("history", self.history.snapshot(None if nodes is None else depth))
        for name, state in self._states.items():
            saved |= prefixed(name, state.snapshot(nodes)) if name else state.snapshot(nodes)
        return saved if nodes is None else saved | {PARTIAL: torch.tensor(True, device="cpu")}

    @making_state()
    def restore(self, state: State) -> None:
        is_partial = PARTIAL in state
        self.history.restore(section("history", state), partial=is_partial)
        if not is_partial and len(self.history):
            self.grow(int(self.history.index().nodes()[-1]) + 1)
        for name, part in self._states.items():
            # A state without a name finds its own keys, and moves them itself.
            own = {key: value.to(self.device) for key, value in section(name, state).items()}
            part.restore(own if name else state, partial=is_partial)

    def keep_way_back(self, snapshots: Iterable[State]) -> None:
        """Is told, after a load, which stored partial `snapshots` may still be restored."""

    @making_state()
    def reset(self) -> None:
        self.history.reset()
        for state in self._states.values():
            state.reset()

    def truncate(self, count: int) -> None:
        """Drop the `count` oldest events from the history."""
        with torch.no_grad(), full_precision(self.device):
            for state in self._states.values():
                state.truncate(count)
        self.history.truncate(count)

    @contextmanager
    def transaction(
        self, nodes: Tensor | None = None, depth: int = 0, *, commit: bool = True
    ) -> Iterator[None]:
        """Undo what the block does to the model if it fails, or in any case without `commit`.

        By default that covers state, size, settings and weights. With `nodes` it covers only the
        size and a partial `snapshot`, and is cheap.
        """
        size = self.num_nodes
        state = self.snapshot(nodes, depth)
        settings = self.settings()
        own = self.state_dict() if nodes is None else {}
        weights = {name: w.clone() for name, w in own.items() if not nn.parameter.is_lazy(w)}
        has_failed = True
        try:
            yield
            has_failed = False
        finally:
            if has_failed or not commit:
                if nodes is None:
                    self.configure(settings)
                    self.resize(size)
                    own = self.state_dict()
                elif has_failed:  # Perhaps halfway through growing.
                    self.resize(self.num_nodes)
                for name, value in weights.items():  # A user's own model cannot shrink.
                    own[name][tuple(map(slice, value.shape))] = value
                self.restore(state)
                if self.num_nodes != size:
                    self.resize(size)

    def settings(self) -> dict[str, Any]:
        named = {name: getattr(self, name) for name in self.saved_settings}
        return named | {"clock": [self.clock.origin, self.clock.unit], "max_nodes": self.max_nodes}

    def configure(self, settings: Mapping[str, Any]) -> None:
        """Adopt the `settings` of a checkpoint."""
        self.clock = Clock(*settings["clock"])
        for name in (*self.saved_settings, "max_nodes"):
            setattr(self, name, settings[name])

    def prepare_for(self, weights: Mapping[str, Tensor]) -> None:
        """Take the form that a checkpoint's `weights` need, if the model has more than one."""

    def _form(self) -> dict[str, Any]:
        return super()._form() | {"settings": self.settings()}

    def _take_form(self, form: dict[str, Any]) -> None:
        self.configure(form["settings"])
        self.resize(form["num_nodes"])
        super()._take_form(form)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "HistoryModel":
        # The state is not made of buffers, so `.to()` would leave it behind.
        require_float64(fn(self._like).device)
        before = self.device, self.dtype
        super()._apply(fn, recurse)
        if before != (self.device, self.dtype):
            update_device_attributes(self, self.device)
            self.history.device = self.device
            self.restore(self.snapshot())
        return self


def kept(name: str, compute: Callable[[], Tensor]) -> Tensor:
    """For `prepare_ranking`: a costly tensor about the destinations, which may be stored."""
    given, made = _kept.get() or ({}, {})
    name = f"{name} {len(made)}"  # A model may hold several of one kind.
    made[name] = given[name] if name in given else compute()
    return made[name]


def kept_each(name: str, count: int, compute: Callable[[], Sequence[Tensor]]) -> list[Tensor]:
    """As `kept`, for `count` tensors that are computed together."""
    once = cache(compute)
    return [kept(name, partial(lambda place: once()[place], place)) for place in range(count)]


@contextmanager
def keeping(given: State) -> Iterator[State]:
    """Collects all that is `kept` in the block. What was `given` is not computed."""
    made: State = {}
    token = _kept.set((given, made))
    try:
        yield made
    finally:
        _kept.reset(token)


def with_cold_destinations(model: HistoryModel, destinations: Tensor) -> Tensor:
    """The distinct `destinations`, and those that only the attributes know."""
    if model.node_attributes is None:
        return destinations
    return torch.cat([destinations, model.node_attributes.destinations()]).unique()


def pairs_at_once(model: HistoryModel) -> int:
    return _COSTLY_PAIRS_AT_ONCE if model.scores_pairs else PAIRS_AT_ONCE


def _in_blocks(
    model: HistoryModel, dst: Tensor, t: Tensor, src: Tensor, /, **query: Tensor
) -> Tensor:
    """`score_rows` [B, C] for `dst` [C] and `t` [B or 1], a bounded number of pairs at a time."""
    blocks = dst.split(min(NODES_AT_ONCE, pairs_at_once(model)))
    height = pairs_at_once(model) // len(blocks[0])
    parts = []
    for first in range(0, len(src), height):
        rows = slice(first, first + height)
        asked = {name: values[rows] for name, values in query.items()}
        when = t if len(t) == 1 else t[rows]
        scores = [model.score_rows(src[rows], block[None], when, **asked) for block in blocks]
        parts.append(torch.cat(scores, 1))
    return torch.cat(parts)


def score_unchecked(
    model: HistoryModel, src: Tensor, dst: Tensor, t: Tensor, **query: Tensor
) -> Tensor:
    """`model.score` for `dst` [B, K] without its checks, each of which would wait for a GPU."""
    return model.score_rows(src, shared_row(dst), shared_row(t), **query)


def require_float64(device: torch.device) -> None:
    if device.type == "mps":
        raise ModelError(
            "tgplug needs float64 for times, which Apple's MPS device lacks. "
            'Keep the model on the CPU: model.to("cpu").'
        )


def float_like(*modules: nn.Module | None) -> Tensor:
    """A tensor with the device and the float type of the first weights among `modules`."""
    tensors = (t for m in modules if m is not None for t in (*m.parameters(), *m.buffers()))
    first = next((t for t in tensors if t.is_floating_point()), torch.empty(0, device="cpu"))
    return torch.empty(0, dtype=first.dtype, device=first.device)  # `first` may be lazy.


def query_ids(values: Any, field: str, limit: int, device: torch.device) -> Tensor:
    ids = as_ids(values, field)
    refuse_large_ids(ids, field, limit)
    return torch.atleast_1d(ids.to(device))


def query_nodes(values: Any, field: str, limit: int, device: torch.device) -> Tensor:
    nodes = query_ids(values, field, limit, device)
    if nodes.dim() != 1:
        raise EventError(f"`{field}` must have one dimension, not shape {list(nodes.shape)}.")
    return nodes


def query_times(t: Any, rows: int, history: History) -> Tensor:
    """Times [rows], or [1] if one time serves all rows."""
    if t is None:
        return history.now()
    times = torch.atleast_1d(as_times(t).to(history.device))
    if times.dim() != 1 or len(times) not in (1, rows):
        raise EventError(f"`t` must be one time or {rows} times, not shape {list(times.shape)}.")
    times = shared_row(times)
    if history["t"].is_floating_point():
        return times.double()
    # Whole floats become integers, since float64 would round a history in nanoseconds.
    return times.long() if times.is_floating_point() and (times == times.long()).all() else times


def _query_attribute(values: Any, field: str, rows: int, device: torch.device) -> Tensor:
    """One value for each of `rows` queries, from as many or from one for all."""
    given = torch.atleast_1d(as_tensor(values, field, "Number the values first.")).to(device)
    if len(given) not in (1, rows):
        raise EventError(f"`{field}` must be one value or {rows}, not shape {list(given.shape)}.")
    return given.expand(rows, *given.shape[1:])


def shared_row(values: Tensor) -> Tensor:
    """The one row of a tensor that `expand` made; any other tensor as it is."""
    return values[:1] if values.dim() and values.stride(0) == 0 else values


def refuse_large_ids(ids: Tensor, field: str, limit: int, known: int | None = None) -> None:
    """Refuse ids past `limit`, and one that lies far beyond the others and the `known` nodes."""
    rule = (
        f"ids must be below {limit:,}. Number the nodes from 0 with the id map of "
        "tgplug.io.read_events, or raise model.max_nodes if there are that many"
    )
    refuse_rows(ids >= limit, ids, field, rule)
    if known is not None and len(ids) and (below := int(ids.max()) - _WIDEST_GAP) > known:
        rule = f"that is {_WIDEST_GAP:,} above all others. If it is meant, raise num_nodes"
        refuse_rows((ids > below) & (len(ids[ids > below].unique()) == 1), ids, field, rule)
