"""What training minimises: a batch's true links scored beside their negatives, and the loss."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import softplus

from tgplug._common import mode, safe_for_times, seeded
from tgplug.core import HistoryModel, TrainingStage
from tgplug.core.history_model import score_unchecked
from tgplug.errors import ModelError, SettingError
from tgplug.graph import Events
from tgplug.graph.ragged import reduce_by, where_set
from tgplug.online.settings import Settings
from tgplug.online.train import loop
from tgplug.online.train.loop import Batch, MaskedEvents, Queries, visit_batches
from tgplug.online.weights.parameters import trainable

_NEVER = -1e9
_HEAVY = 4.0
# A step on sources learns from about this many times the links of a step on events.
_LINKS_PER_SOURCE = 4
_TESTED_ONE_IN = 2
_MOST_TESTED_BATCHES = 20
_TESTED_SOURCES = 256


class Scores(NamedTuple):
    """`logits` [B, K] of `src` [B], in which P true links stand at `row` and `column` [P]."""

    src: Tensor
    logits: Tensor
    row: Tensor
    column: Tensor
    weight: Tensor
    """[P]: how much each link counts. At 0 it is neither a target nor a negative."""
    chance: float = 1.0
    """How likely a negative was to be drawn. The true links' columns are there for certain."""

    def without_skipped(self, logits: Tensor, filler: Tensor | float) -> Tensor:
        """`logits` with `filler` at the links that do not count."""
        cells = self.row, self.column
        return logits.index_put(cells, logits[cells].where(self.weight > 0, filler))

    def mean_per_row(self, values: Tensor) -> Tensor:
        """The mean [B] of the weighted `values` [P] over each row's links that count."""
        counts, rows = self.weight > 0, len(self.logits)
        total = reduce_by(self.row, (values * self.weight).where(counts, 0), rows, "sum")
        return total / reduce_by(self.row, counts.long(), rows, "sum")


def log_probabilities(scores: Scores) -> Tensor:
    """[B, K] under a softmax over all destinations, in which a drawn negative stands for many."""
    logits = scores.logits
    if scores.chance < 1:
        boost = logits.new_full(logits.shape[1:], -math.log(scores.chance))
        logits = logits + boost.index_fill(0, scores.column, 0)
    return scores.without_skipped(logits, _NEVER).log_softmax(dim=1)


def softmax_losses(scores: Scores) -> Tensor:
    """[B]"""
    return scores.mean_per_row(-log_probabilities(scores)[scores.row, scores.column])


def binary_losses(scores: Scores) -> Tensor:
    """Eq. 7 [B], for a row a link with the link first. Several negatives count as their mean."""
    each = softplus(-scores.logits[:, 0]) + softplus(scores.logits[:, 1:]).mean(1)
    return each * scores.weight


def tempered(weight: Tensor) -> Tensor:
    """`weight` [P] in multiples of its geometric mean, growing only slowly beyond a few of those.

    No unit then matters, and a quantity of 35,999 counts as 13 ordinary events.
    """
    counts = weight > 0
    logarithm = weight.log().where(counts, 0)
    above_usual = logarithm - logarithm.sum() / counts.sum()
    excess = (above_usual - math.log(_HEAVY)).clamp(min=0)
    return ((above_usual - excess).exp() + excess).where(counts, 0)


class Marks(NamedTuple):
    """A test's results by source [S], on the host. One source's events are no separate evidence.

    Their means are the mean reciprocal rank and the mean loss of the queries.
    """

    score: Tensor
    loss: Tensor

    @staticmethod
    def by_source(batches: Sequence[tuple[Tensor, Tensor]]) -> "Marks":
        """From the sources [B] and the marks [2, B] of each batch."""
        if not batches:
            return Marks(*torch.zeros(2, 0, dtype=torch.float64, device="cpu"))
        rows = [torch.cat([src[None].double(), marks.double()]) for src, marks in batches]
        found = torch.cat(rows, dim=1).cpu()
        sources, source = found[0].unique(return_inverse=True)
        sums = found.new_zeros(2, len(sources)).index_add_(1, source, found[1:])
        return Marks(*sums * (len(sources) / len(source)))


def _marks_per_row(scores: Scores, is_pairwise: bool) -> Tensor:
    """The reciprocal rank and the loss [2, B]. Scores that are not finite get the worst marks."""
    scores = scores._replace(weight=scores.weight.sign())
    logits = scores.without_skipped(scores.logits, _NEVER)
    own = logits[scores.row, scores.column].unsqueeze(1)
    rank = logits.size(1) - (logits[scores.row] < own).sum(1)
    loss = binary_losses(scores) if is_pairwise else softmax_losses(scores)
    return torch.stack([scores.mean_per_row(1 / rank), loss.nan_to_num(-_NEVER, -_NEVER)])


def _users_loss(loss: Callable[[Tensor, Tensor], Tensor], scores: Scores) -> Tensor:
    """Calls `loss(logits [B, K], target [B, K])`; the target is 0, or a true link's weight."""
    # A constant as low as any in its row: finite, and harmless under any loss.
    lowest = scores.logits.detach().amin(1)[scores.row]
    logits = scores.without_skipped(scores.logits, lowest)
    target = logits.new_zeros(logits.shape)
    target[scores.row, scores.column] = scores.weight.to(logits.dtype)
    return _one_number(loss(logits, target), "loss", SettingError)


Scorer = Callable[..., Tensor]


@dataclass(frozen=True)
class Objective:
    model: HistoryModel
    settings: Settings
    destinations: Tensor
    """Each known destination once, those of every batch among them. Negatives come from here."""

    passes = 2
    """Over a period, in an update whose number of steps is not set."""

    @property
    def guessing(self) -> float:
        """About the loss of weights that know nothing."""
        return math.log(len(self.destinations))

    def targets(self, events: Events) -> MaskedEvents:
        return MaskedEvents.whole(events)

    def __call__(self, score: Scorer, batch: Batch) -> Tensor:
        with safe_for_times(self.model.device):
            scores = self.scores(score, batch, pairwise=self.settings.loss == "bce")
            if callable(self.settings.loss):
                return _users_loss(self.settings.loss, scores)
            losses = binary_losses if self.settings.loss == "bce" else softmax_losses
            return losses(scores._replace(weight=tempered(scores.weight))).mean()

    def train(
        self,
        periods: Sequence[MaskedEvents],
        step: Callable[[Tensor], None],
        steps: int | None = None,
        *,
        finish: bool = True,
        share_of_epoch: float = 1.0,
    ) -> None:
        """Move the model through `periods` as `visit_batches` does, with a `step` on each loss.

        A model with several training stages takes each period through all of them in turn.
        """
        model = self.model
        *earlier, last = model.training_stages()
        groups = [[period] for period in periods] if earlier else [periods]
        for group, even in zip(groups, loop.even_shares(steps or 0, len(groups)), strict=True):
            share = None if steps is None else even
            for stage in (stage for stage in earlier if trainable(stage.module)):
                start = model.snapshot(group[0].events.nodes)
                self._train_stage(stage, group, step, share, False, share_of_epoch)
                model.restore(start)
            goes_on = finish or group is not groups[-1]
            self._train_stage(last, group, step, share, goes_on, share_of_epoch)

    def query(
        self, periods: Sequence[MaskedEvents], use: Callable[[Tensor], None], count: int
    ) -> None:
        """`use` the losses of `count` batches, scored by the whole model and not by its stages."""
        model = self.model
        size = self.settings.rows_per_step(model, few_steps=True)

        def score(batch: Batch) -> None:
            use(self(partial(score_unchecked, model), batch))

        visit_batches(model, periods, self.settings.advance, size, score, count, finish=False)

    @torch.no_grad()
    def held_out(self, period: Events, count: int) -> Tensor | None:
        """The loss and the reciprocal rank [2, S] of the last `count` events of the next period."""
        model = self.model
        newest = MaskedEvents.whole(period[len(period) - count :])
        queries = Queries(newest, model.read_times(None, 1), model.query_attributes)
        if not len(queries):
            return None
        batch = queries.batch(torch.arange(len(queries), device=model.device), queries.links)
        # The same negatives for both sets of weights.
        stream = seeded(model.device, "guard", model.history.total)
        with stream, mode(model, training=False), safe_for_times(model.device):
            scores = self.scores(partial(score_unchecked, model), batch)
        log_p = log_probabilities(scores)
        own = log_p[scores.row, scores.column]
        rank = (log_p[scores.row] >= own.unsqueeze(1)).sum(1).clamp(min=1)
        evenly = scores._replace(weight=scores.weight.sign())
        return torch.stack([evenly.mean_per_row(-own), evenly.mean_per_row(1 / rank)])

    @torch.no_grad()
    def test(self, events: Events, *, is_past: bool = False) -> Marks:
        """Score a sample of `events` as they would be served. This changes nothing.

        They come next or, with `is_past`, end the history. A model that cannot look back then has
        them in its state already, which flatters all weights alike.
        """
        model = self.model
        by_event = self.settings.advance == "event"
        size = self.settings.rows_per_step(model, few_steps=False)
        found: list[tuple[Tensor, Tensor]] = []

        def mark(batch: Batch) -> None:
            is_pairwise = self.settings.loss == "bce"
            scores = self.scores(partial(score_unchecked, model), batch, pairwise=is_pairwise)
            found.append((scores.src, _marks_per_row(scores, is_pairwise)))

        stream = seeded(model.device, self.settings.seed, "test", model.history.total)
        with stream, mode(model, training=False), safe_for_times(model.device):
            count = size * min(max(len(events) // (_TESTED_ONE_IN * size), 1), _MOST_TESTED_BATCHES)
            if by_event and not is_past:
                sample = MaskedEvents.whole(events[:count])
                with model.transaction(sample.events.nodes, commit=False):
                    visit_batches(model, [sample], "event", size, mark, finish=False)
            elif len(events):
                now = events.t[:1] if is_past and model.looks_back else model.read_times(None, 1)
                when = None if by_event and model.looks_back else now
                queries = Queries(MaskedEvents.whole(events), when, model.query_attributes)
                picked = torch.randperm(len(queries), device=model.device)
                for some in picked[: count if by_event else _TESTED_SOURCES].split(size):
                    if len(some):
                        mark(queries.batch(some))
        return Marks.by_source(found)

    def _train_stage(
        self,
        stage: TrainingStage,
        periods: Sequence[MaskedEvents],
        step: Callable[[Tensor], None],
        steps: int | None,
        finish: bool,
        share_of_epoch: float,
    ) -> None:
        model = self.model
        settings = self.settings
        is_update = steps is not None
        size = settings.batch_size or stage.batch_size
        size = size or settings.rows_per_step(model, few_steps=bool(steps))
        if not trainable(stage.module):
            steps = 0
        elif steps is not None:
            steps = math.ceil(steps * stage.step_share)
        elif stage.fit_steps is not None:
            most = stage.fit_steps * (1 if settings.advance == "period" else _LINKS_PER_SOURCE)
            events = sum(len(period.events) for period in periods)
            steps = math.ceil(min(most * share_of_epoch, events / size))
        if stage.select is not None:
            periods = [MaskedEvents.whole(e).only(stage.select(e)) for e, _ in periods]

        def learn(batch: Batch) -> None:
            loss = self(stage.score, batch)
            step(loss if stage.penalty is None else loss + _penalty(stage.penalty, batch))

        if settings.replay and is_update and steps and stage.select is None:
            loop.visit_replayed(settings.replay, model, periods, size, learn, steps, finish=finish)
        else:
            visit_batches(model, periods, settings.advance, size, learn, steps, finish=finish)

    def scores(self, score: Scorer, batch: Batch, *, pairwise: bool = False) -> Scores:
        """A row for each query if its negatives are shared, else for each link that counts."""
        negatives = loop.sampler_for(self.settings, self.model, pairwise, len(self.destinations))
        if not getattr(negatives, "shared", True):
            batch = batch.only(where_set(batch.weight > 0))
        t = batch.t.expand(len(batch.src))
        drawn = negatives(batch.src[batch.row], t[batch.row], self.destinations, self.model.history)
        for ids in drawn if isinstance(drawn, tuple) else [drawn]:
            _require_ids(ids, len(batch.row))
        if isinstance(drawn, tuple):
            return _link_by_link(score, batch, *drawn)
        if drawn.dim() == 1 and not pairwise:
            candidates, column = self._columns(batch.dst, drawn)
            logits = score(batch.src, candidates.expand(len(batch.src), -1), t, **batch.attributes)
            chance = getattr(negatives, "chance", lambda _: 1.0)(len(self.destinations))
            return Scores(batch.src, _widened(logits), batch.row, column, batch.weight, chance)
        if getattr(negatives, "shared", True):
            links = where_set(batch.weight > 0)
            drawn = drawn.expand(len(batch.dst), -1)[links]
            batch = batch.only(links)
        return _link_by_link(score, batch, None, drawn)

    def _columns(self, dst: Tensor, drawn: Tensor) -> tuple[Tensor, Tensor]:
        """The distinct ids [K] among `dst` [P] and `drawn`, sorted, and where each `dst` is."""
        if drawn is self.destinations:
            every = drawn.sort().values  # Unlike `unique`, this does not wait for a GPU.
            return every, torch.searchsorted(every, dst)
        candidates, column = torch.cat([dst, drawn]).unique(return_inverse=True)
        return candidates, column[: len(dst)]


def _link_by_link(score: Scorer, batch: Batch, src: Tensor | None, dst: Tensor) -> Scores:
    """Each true link before its negatives `dst` [P, C], which may have sources of their own."""
    row = batch.row
    own = torch.arange(len(row), device=row.device)
    asking = sources = batch.src[row]
    asked = dst = torch.cat([batch.dst.unsqueeze(1), dst.expand(len(row), -1)], dim=1)
    if src is not None:
        asking = torch.cat([sources.unsqueeze(1), src.expand(len(row), -1)], dim=1).flatten()
        asked = dst.view(-1, 1)
        row = row.unsqueeze(1).expand_as(dst).flatten()
    t = batch.t[row] if len(batch.t) > 1 else batch.t.expand(len(row))
    logits = score(asking, asked, t, **{name: v[row] for name, v in batch.attributes.items()})
    return Scores(sources, _widened(logits.reshape(dst.shape)), own, 0 * own, batch.weight)


def _widened(logits: Tensor) -> Tensor:
    return logits.to(torch.promote_types(logits.dtype, torch.float32))


def _require_ids(drawn: Any, links: int) -> None:
    is_ids = isinstance(drawn, Tensor) and drawn.dtype == torch.long
    if not is_ids or not drawn.dim() or drawn.shape[:-1] not in ((), (links,)):
        raise SettingError(f"negatives must return int64 ids of shape [C] or [{links}, C].")


def _penalty(penalty: Callable[[Tensor, Tensor, Tensor], Tensor], batch: Batch) -> Tensor:
    links = batch.only(where_set(batch.weight > 0))  # The guard's events must stay unlearned.
    with safe_for_times(batch.src.device):
        value = penalty(batch.src[links.row], links.dst, batch.t.expand(len(batch.src))[links.row])
    return _one_number(value, "penalty", ModelError)


def _one_number(value: object, giver: str, error: type[Exception]) -> Tensor:
    if not isinstance(value, Tensor) or value.numel() != 1:
        given = list(value.shape) if isinstance(value, Tensor) else type(value).__name__
        raise error(f"{giver} must return a tensor with one number, not {given}.")
    return value.reshape(())
