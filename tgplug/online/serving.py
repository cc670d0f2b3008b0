"""Scores sources against a catalogue, for `recommend`, the protocols and monitoring."""

import threading
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from tgplug._common import mode, safe_for_times, seeded
from tgplug.core import HistoryModel, State
from tgplug.core.history_model import Ranking, keeping, with_cold_destinations
from tgplug.errors import EventError
from tgplug.graph.arrays import is_plain
from tgplug.graph.history import SOURCE, History
from tgplug.graph.ragged import find, gather, pair_key, reduce_by, split_key, where_set
from tgplug.models import RecencyPrior

Value = TypeVar("Value")
_SCORES_AT_ONCE = 8_000_000  # In float32, just under what `reuse_freed_memory` keeps.
_SOURCES_AT_ONCE = 256
_SAMPLED = 1024
_GROUP = 32
CATALOGUE = "catalogue"


class _Prepared(NamedTuple):
    dst: Tensor
    moment: tuple[Any, ...]
    ranking: Ranking
    tensors: State


class Ranker:
    """Reads `model`, from any number of threads at once.

    What depends only on the destinations is computed once, and kept until the history, the
    attributes or the weights change.
    """

    def __init__(self, model: HistoryModel) -> None:
        self.model = model
        self._remembered: dict[Hashable, Any] = {}
        self._state: tuple[Any, ...] = ()
        self._sampled: list[Tensor] = []
        self._sample = torch.zeros(0, device="cpu")
        self._is_checked = False
        self._is_fixed = False
        self._computing = threading.RLock()
        self._preparing = threading.Lock()
        self._counting = threading.Lock()
        self._readers = 0
        self._evaluation_mode = ExitStack()

    def __reduce__(self) -> tuple[Any, ...]:
        return Ranker, (self.model,)

    def fix(self) -> "Ranker":
        """Promise that the model will never change again, so that no call has to look."""
        with nullcontext() if self._is_fixed else self.steady():
            if self._remembered:
                self._check()
            self._is_checked = self._is_fixed = True
        return self

    @contextmanager
    def steady(self) -> Iterator[None]:
        """The model is in eval mode, and is taken not to change, until the last reader leaves."""
        with self._counting:
            if not self._readers and not self._is_fixed:
                self._evaluation_mode.enter_context(mode(self.model, training=False))
            self._readers += 1
        try:
            yield
        finally:
            with self._counting:
                self._readers -= 1
                if not self._readers and not self._is_fixed:
                    self._evaluation_mode.close()
                    self._is_checked = False

    @contextmanager
    def reading(self) -> Iterator[None]:
        """No gradients, no dropout, and a random stream of its own for a model that may draw."""
        device = self.model.device
        stream = nullcontext() if self.model.is_built_in else seeded(device, "read", wait=False)
        with self.steady(), torch.no_grad(), stream, safe_for_times(device):
            yield

    def remembered(self, name: Hashable, compute: Callable[[], Value]) -> Value:
        """What `compute` gave when the model was last as it is now."""
        with nullcontext() if self._is_fixed else self.steady():
            self._check()
            if name not in self._remembered:
                with self._computing:
                    if name not in self._remembered:
                        self._remembered[name] = compute()
            found: Value = self._remembered[name]
        return found

    def catalogue(self) -> Tensor:
        """The sorted destinations [C] of events or attributes, but for those that nobody wanted."""
        return self.remembered(CATALOGUE, lambda: _catalogue_of(self.model))

    def export(self) -> State:
        """The catalogue, and what is costly to prepare for ranking it now, by name."""
        with self.reading():
            dst = self.catalogue()
            tensors = self._prepared(dst, self.model.history.now()).tensors if len(dst) else {}
        return {CATALOGUE: dst, **tensors}

    def adopt(self, exported: Mapping[str, Tensor]) -> None:
        """Take the `export` of a model in the same state, without copying or computing it."""
        tensors = {name: value.to(self.model.device) for name, value in exported.items()}
        with self.reading():
            if len(dst := self.remembered(CATALOGUE, lambda: tensors[CATALOGUE])):
                self._prepared(dst, self.model.history.now(), tensors)

    def each_block(
        self,
        use: Callable[[slice, Tensor], Any],
        src: Tensor,
        dst: Tensor,
        t: Tensor,
        query: Mapping[str, Tensor],
        wanted: Callable[[int], bool] = lambda block: True,
    ) -> list[Any]:
        """What `use(rows, scores)` returns for each `wanted` block of rows. It may change `scores`.

        `dst` [C] is sorted and distinct, `t` is [B or 1], and `scores` [rows, C] are on the device.
        """
        height = max(min(_SCORES_AT_ONCE // len(dst), _SOURCES_AT_ONCE), 1)
        height = 1 << (height.bit_length() - 1)  # Products are slower on odd numbers of rows.
        t = t[:1] if len(t) > 1 and bool((t == t[0]).all()) else t
        results = []
        with self.reading():
            shared = self._prepared(dst, t).ranking if len(t) == 1 else None
            # A user's model may keep a tensor that it made, and train with it later.
            with torch.inference_mode() if self.model.is_built_in else nullcontext():
                for block, first in enumerate(range(0, len(src), height)):
                    if wanted(block):
                        rows = slice(first, first + height)
                        ranking = shared or HistoryModel.prepare_ranking(self.model, dst, t[rows])
                        asked = {name: values[rows] for name, values in query.items()}
                        results.append(use(rows, ranking(src[rows], **asked)))
        return results

    def _prepared(self, dst: Tensor, t: Tensor, given: State | None = None) -> _Prepared:
        kind = self.model.device.type
        precision = torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
        moment = t.item(), t.dtype, precision
        held: list[_Prepared] = self.remembered("prepared", list)
        with self._preparing:
            for one in held:
                if one.moment == moment and (one.dst is dst or torch.equal(one.dst, dst)):
                    return one
            # The longest list is the dearest to prepare again, so short ones never evict it.
            held[:] = sorted(held, key=lambda one: len(one.dst))[-1:]
            with keeping(given or {}) as tensors:
                ranking = self.model.prepare_ranking(dst, t.clone())
            held.append(_Prepared(dst, moment, ranking, tensors))
            return held[-1]

    def _check(self) -> None:
        """Forget all if the model has changed. A write through `.data` shows only in a sample."""
        if self._is_checked:
            return
        model = self.model
        attributes = model.node_attributes
        tensors = (w for m in model.modules() for w in (*m.parameters(False), *m.buffers(False)))
        weights = [w for w in tensors if not is_lazy(w) and w.layout == torch.strided]
        versions = [(w.data_ptr(), w.shape, w.is_inference() or w._version) for w in weights]
        log = model.history.events  # `share_memory_` moves it away from under its arrays.
        places = [one.data_ptr() for one in (log.src, log.dst, log.t, *log.attributes.values())]
        revisions = model.history.revision, places, attributes and attributes.revision
        state = revisions, versions, model.settings(), model.num_nodes, is_plain(model)
        with self._computing:
            if state != self._state:
                flat = (w.detach().reshape(-1) for w in weights if w.device == model.device)
                self._sampled = [w[:: len(w) // _SAMPLED | 1] for w in flat]
            sample = torch.cat(self._sampled)
            if state != self._state or not torch.equal(sample, self._sample):
                self._remembered = {}
            self._state = state
            self._sample = sample
            self._is_checked = True


def _catalogue_of(model: HistoryModel) -> Tensor:
    history = model.history
    known = with_cold_destinations(model, history.index("incoming").nodes())
    if history.weight is None:
        return known
    is_disliked = torch.isin(known, history["dst"][history.weight <= 0])
    return known[~is_disliked | torch.isin(known, history["dst"][history.weight > 0])]


@dataclass(frozen=True)
class Recommender:
    ranker: Ranker
    k: int
    exclude_seen: bool = False
    allow_self: bool = False
    only_seen: bool = False
    barred: Tensor | None = None
    """[N] whether each node is left out for everyone."""

    def __call__(
        self, src: Tensor, t: Tensor, query: Mapping[str, Tensor], candidates: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Ids and scores [B, k] among the sorted `candidates`; -1 and -inf where few are left."""
        model = self.ranker.model
        if candidates is not None:
            return self._among(candidates, src, t, query)
        known = self.ranker.catalogue()
        if not len(known) and not len(model.history):
            raise EventError(
                "There is no destination to recommend, since the history is empty. Call fit, "
                "or give a trained model its past with observe(events) or history=events."
            )
        # The prior knows which destinations a type goes with, and what leads to it. Others may not.
        base = model.model if isinstance(model, RecencyPrior) else model
        types = model.history.attributes.get("edge_type")
        asked = query.get("edge_type") if "edge_type" in base.query_attributes else None
        if types is None or asked is None or asked.dim() > 1:
            return self._among(known, src, t, query)

        def of_type(kind: int) -> Tensor:
            return known[torch.isin(known, model.history["dst"][types == kind])]

        ids, scores = self._blank(src, min(self.k, len(known)))
        for kind in asked.unique().tolist():
            rows = where_set(asked == kind)
            pool = self.ranker.remembered(("of type", kind), partial(of_type, kind))
            own = {name: values[rows] for name, values in query.items()}
            found, best = self._among(pool, src[rows], t[rows] if len(t) > 1 else t, own)
            ids[rows, : found.size(1)] = found
            scores[rows, : found.size(1)] = best.to(scores)
        return ids, scores

    def _among(
        self, candidates: Tensor, src: Tensor, t: Tensor, query: Mapping[str, Tensor]
    ) -> tuple[Tensor, Tensor]:
        k = min(self.k, len(candidates))
        if not len(src) or not k:
            return self._blank(src, k)
        is_one = len(src) == 1 and src.is_cpu and self.ranker.model.dtype != torch.bfloat16
        use = partial(self._best_of_one if is_one else self._best_of_each, candidates, src, t, k)
        ids, scores = zip(*self.ranker.each_block(use, src, candidates, t, query), strict=True)
        return (ids[0], scores[0]) if is_one else (torch.cat(ids), torch.cat(scores))

    def _best_of_each(
        self, candidates: Tensor, src: Tensor, t: Tensor, k: int, rows: slice, scores: Tensor
    ) -> tuple[Tensor, Tensor]:
        model = self.ranker.model
        bound = model.history.bound(t.expand(len(src))[rows])
        scores = scores.nan_to_num_(-torch.inf, torch.inf, -torch.inf)
        self._leave_out(scores, candidates, src[rows], bound)
        best, picked = _top(model, scores, candidates, bound, k)
        best = best.to(torch.promote_types(best.dtype, model.dtype))
        return candidates[picked].masked_fill(best == -torch.inf, -1), best

    def _best_of_one(
        self, candidates: Tensor, src: Tensor, t: Tensor, k: int, _: slice, scores: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The same for one source on a CPU, in few operations. It leaves ties to the other."""
        model = self.ranker.model
        if self.exclude_seen or self.only_seen or self.barred is not None:
            self._leave_out(scores, candidates, src, model.history.bound(t))
        ids = candidates.numpy()
        row = scores.to(torch.promote_types(scores.dtype, model.dtype)).numpy()[0]
        if not self.allow_self:
            row[slice(*ids.searchsorted([src.item(), src.item() + 1]))] = -np.inf
        # The k best are no worse than the k-th best of the maxima of some groups.
        depth = min(len(row) // (_GROUP * k) or 1, _GROUP)
        maxima = np.fmax.reduce(row[len(row) % depth :].reshape(depth, -1), initial=-np.inf)
        maxima.partition(-k)
        (picked,) = (row >= max(maxima[-k], np.finfo(row.dtype).min)).nonzero()
        picked = picked[(-row[picked]).argsort()]
        best = row[picked[: k + 1]]
        if len(picked) < k or (best[1:] == best[:-1]).any():
            return self._best_of_each(candidates, src, t, k, slice(1), torch.from_numpy(row[None]))
        return torch.from_numpy(ids[picked[None, :k]]), torch.from_numpy(best[None, :k])

    def _leave_out(self, scores: Tensor, candidates: Tensor, src: Tensor, bound: Tensor) -> None:
        history = self.ranker.model.history

        def cells(row: Tensor, node: Tensor) -> tuple[Tensor, Tensor]:
            column, found = find(candidates, node)
            listed = where_set(found)
            return row[listed], column[listed]

        if self.exclude_seen or self.only_seen:
            row, node, last = last_sent(history, src, bound)
        if self.exclude_seen:
            scores[cells(row, node)] = -torch.inf
        if self.only_seen:
            liked = slice(None) if history.weight is None else history.weight[last] > 0
            seen = cells(row[liked], node[liked])
            kept = scores[seen]
            scores.fill_(-torch.inf)[seen] = kept
        if not self.allow_self:
            scores[cells(torch.arange(len(src), device=src.device), src)] = -torch.inf
        if self.barred is not None:
            scores.masked_fill_(gather(self.barred, candidates), -torch.inf)

    def _blank(self, src: Tensor, k: int) -> tuple[Tensor, Tensor]:
        ids = src.new_full((len(src), k), -1)
        return ids, torch.full_like(ids, -torch.inf, dtype=self.ranker.model.dtype)


def last_sent(history: History, src: Tensor, bound: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For each destination that `src` [B] has had: the row, itself, and their newest `e_id`."""
    row, entries = history.index().newest(src, bound, None)
    sent = where_set(entries & 1 == SOURCE)
    e_id = entries[sent] >> 1
    pairs, pair = pair_key(row[sent], history["dst"][e_id]).unique(return_inverse=True)
    return *split_key(pairs), reduce_by(pair, e_id, len(pairs), "amax")


def _top(
    model: HistoryModel, scores: Tensor, ids: Tensor, bound: Tensor, k: int
) -> tuple[Tensor, Tensor]:
    """`topk`, with ties going to the more visited: all that is known for a stranger's ranking."""
    best, picked = largest(scores, min(k + 1, len(ids)))
    tied = where_set(((best[:, 1:] == best[:, :-1]) & (best[:, 1:] > -torch.inf)).any(1))
    picked = picked[:, :k]
    if len(tied):
        scores = scores[tied]
        cut = best[tied, k - 1 : k]
        _, visits = model.history.index("incoming").before(ids, bound[tied].unsqueeze(1))
        merit = (visits + 1) * len(ids) - torch.arange(len(ids), device=ids.device)
        merit = merit * (scores >= cut) + (scores > cut) * 2**62
        chosen = merit.topk(k, dim=1).indices
        order = scores.gather(1, chosen).argsort(dim=1, descending=True, stable=True)
        picked[tied] = chosen.gather(1, order)
    return best[:, :k], picked


def largest(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """`topk` of each row. A CPU finds the maxima of groups far faster, and k groups hold all."""
    groups = scores.size(1) // _GROUP
    if groups < _GROUP * k or not scores.is_cpu:
        return scores.topk(k, dim=1)
    columns = torch.arange(groups * _GROUP, scores.size(1), device="cpu").expand(len(scores), -1)
    best = scores[:, : groups * _GROUP].unflatten(1, (_GROUP, groups)).amax(1).topk(k).indices
    members = best.unsqueeze(2) + groups * torch.arange(_GROUP, device="cpu")
    columns = torch.cat([members.flatten(1), columns], dim=1)
    values, places = scores.gather(1, columns).topk(k, dim=1)
    return values, columns.gather(1, places)
