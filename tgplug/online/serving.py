"""Scores sources against a catalogue, for `recommend`, the protocols and monitoring."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from tgplug._common import mode, safe_for_times
from tgplug._random import own_stream
from tgplug.core import HistoryModel
from tgplug.core.history_model import Ranking, with_cold_destinations
from tgplug.errors import EventError
from tgplug.graph.history import SOURCE
from tgplug.graph.ragged import find, where_set

_SCORES_AT_ONCE, _SOURCES_AT_ONCE = 1 << 22, 256
_KEPT, _SAMPLED = 2, 1024


class _Prepared(NamedTuple):
    state: tuple[Any, ...]
    tensors: tuple[Tensor, ...]
    ranking: Ranking


class Ranker:
    """Reads `model`, from any number of threads at once.

    What depends only on the destinations is computed once, and kept until the history, the
    attributes or the weights change.
    """

    def __init__(self, model: HistoryModel) -> None:
        self.model = model
        self._prepared: tuple[_Prepared, ...] = ()
        self._preparing, self._counting = threading.Lock(), threading.Lock()
        self._readers, self._evaluation_mode = 0, ExitStack()

    def __reduce__(self) -> tuple[Any, ...]:
        return Ranker, (self.model,)

    @contextmanager
    def reading(self) -> Iterator[None]:
        """No gradients, no dropout, and a random stream that is this thread's own."""
        with self._counting:  # The last reader to leave gives the modules their modes back.
            if not self._readers:
                self._evaluation_mode.enter_context(mode(self.model, training=False))
            self._readers += 1
        try:
            with torch.no_grad(), own_stream("read"), safe_for_times(self.model.device):
                yield
        finally:
            with self._counting:
                self._readers -= 1
                if not self._readers:
                    self._evaluation_mode.close()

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
        t = t[:1] if len(t) > 1 and bool((t == t[0]).all()) else t
        results = []
        with self.reading():
            shared = self._ranking(dst, t) if len(t) == 1 else None
            for block, first in enumerate(range(0, len(src), height)):
                if wanted(block):
                    rows = slice(first, first + height)
                    ranking = shared or HistoryModel.prepare_ranking(self.model, dst, t[rows])
                    asked = {name: values[rows] for name, values in query.items()}
                    results.append(use(rows, ranking(src[rows], **asked)))
        return results

    def _ranking(self, dst: Tensor, t: Tensor) -> Ranking:
        state, sample = self._fingerprint()
        state, tensors = (*state, t.dtype), (sample, t.clone(), dst.clone())
        with self._preparing:
            current = tuple(one for one in self._prepared if one.state == state)
            for one in current:
                if all(map(torch.equal, one.tensors, tensors)):
                    return one.ranking
            # The longest list is the dearest to prepare again, so short ones never evict it.
            by_size = sorted(current, key=lambda one: len(one.tensors[2]))
            self._prepared = tuple(by_size[1 - _KEPT :])
            ranking = self.model.prepare_ranking(tensors[2], tensors[1])
            self._prepared += (_Prepared(state, tensors, ranking),)
        return ranking

    def _fingerprint(self) -> tuple[tuple[Any, ...], Tensor]:
        """What changes when the scores may. A write through `.data` shows only in the sample."""
        model, attributes = self.model, self.model.node_attributes
        tensors = (*model.parameters(), *model.buffers())
        weights = [w for w in tensors if not is_lazy(w) and w.layout == torch.strided]
        versions = [(id(w), w.shape, w.is_inference() or w._version) for w in weights]
        sums = [w.reshape(-1)[:: w.numel() // _SAMPLED | 1].sum().double() for w in weights]
        kind = model.device.type
        precision = torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
        revisions = model.history.revision, attributes and attributes.revision
        state = revisions, versions, model.settings(), model.num_nodes, precision
        return state, torch.stack([total.to(model.device) for total in sums])


@dataclass(frozen=True)
class Recommender:
    ranker: Ranker
    k: int
    exclude_seen: bool
    allow_self: bool

    def among_known(
        self, src: Tensor, t: Tensor, query: Mapping[str, Tensor]
    ) -> tuple[Tensor, Tensor]:
        """`among` every known destination, or those seen with the type of link that is asked."""
        model = self.ranker.model
        known = with_cold_destinations(model, model.history.index("incoming").nodes())
        if not len(known):
            raise EventError(
                "There is no destination to recommend, since the history is empty. Call fit, "
                "or give a trained model its past with observe(events) or history=events."
            )
        types, asked = model.history.attributes.get("edge_type"), query.get("edge_type")
        if types is None or asked is None or asked.dim() > 1:
            return self.among(known, src, t, query)
        ids, scores = self._blank(src, min(self.k, len(known)))
        for kind in asked.unique():
            rows, pool = where_set(asked == kind), model.history["dst"][types == kind].unique()
            own = {name: values[rows] for name, values in query.items()}
            found, best = self.among(pool, src[rows], t[rows] if len(t) > 1 else t, own)
            ids[rows, : found.size(1)], scores[rows, : found.size(1)] = found, best.to(scores)
        return ids, scores

    def among(
        self, candidates: Tensor, src: Tensor, t: Tensor, query: Mapping[str, Tensor]
    ) -> tuple[Tensor, Tensor]:
        """Ids and scores [B, k] among the sorted `candidates`; -1 and -inf where few are left."""
        model, k = self.ranker.model, min(self.k, len(candidates))
        if not len(src) or not k:
            return self._blank(src, k)
        bound = model.history.bound(t).expand(len(src))

        def top(rows: slice, scores: Tensor) -> tuple[Tensor, Tensor]:
            scores = scores.nan_to_num_(-torch.inf, torch.inf, -torch.inf)
            row, node = self._excluded(src[rows], bound[rows])
            column, found = find(candidates, node)
            listed = where_set(found)
            scores[row[listed], column[listed]] = -torch.inf
            picked = _top_columns(model, scores, candidates, bound[rows], k)
            best = scores.gather(1, picked)
            best = best.to(torch.promote_types(best.dtype, model.dtype))
            return candidates[picked].masked_fill(best == -torch.inf, -1), best

        ids, scores = zip(*self.ranker.each_block(top, src, candidates, t, query), strict=True)
        return torch.cat(ids), torch.cat(scores)

    def _excluded(self, src: Tensor, bound: Tensor) -> tuple[Tensor, Tensor]:
        """The row and the node of each pair that may not be recommended."""
        row, history = torch.arange(len(src), device=src.device), self.ranker.model.history
        row, node = (row[:0], src[:0]) if self.allow_self else (row, src)
        if not self.exclude_seen:
            return row, node
        owner, entries = history.index().newest(src, bound, None)
        sent = where_set(entries & 1 == SOURCE)
        return torch.cat([row, owner[sent]]), torch.cat([node, history["dst"][entries[sent] >> 1]])

    def _blank(self, src: Tensor, k: int) -> tuple[Tensor, Tensor]:
        ids = src.new_full((len(src), k), -1)
        return ids, torch.full_like(ids, -torch.inf, dtype=self.ranker.model.dtype)


def _top_columns(model: HistoryModel, scores: Tensor, ids: Tensor, bound: Tensor, k: int) -> Tensor:
    """`topk`, with ties going to the more visited: all that is known for a stranger's ranking."""
    best, picked = scores.topk(min(k + 1, len(ids)), dim=1)
    tied = where_set(((best[:, 1:] == best[:, :-1]) & (best[:, 1:] > -torch.inf)).any(1))
    picked = picked[:, :k]
    if len(tied):
        scores, cut = scores[tied], best[tied, k - 1 : k]
        _, visits = model.history.index("incoming").before(ids, bound[tied].unsqueeze(1))
        merit = (visits + 1) * len(ids) - torch.arange(len(ids), device=ids.device)
        merit = merit * (scores >= cut) + (scores > cut) * 2**62
        chosen = merit.topk(k, dim=1).indices
        order = scores.gather(1, chosen).argsort(dim=1, descending=True, stable=True)
        picked[tied] = chosen.gather(1, order)
    return picked
