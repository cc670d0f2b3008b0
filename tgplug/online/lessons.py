"""The one training step, shared by ordinary training, updates and meta-training."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from tgplug._common import mode
from tgplug.adapters import HistoryModel
from tgplug.adapters.queries import shared_row
from tgplug.graph import Events
from tgplug.models import RecencyPrior
from tgplug.online.batches import Span, even_shares, walk
from tgplug.online.objective import Objective
from tgplug.online.weights import trainable

_STEPS_PER_PRIOR_STEP = 4


def losses(
    model: HistoryModel,
    periods: Sequence[Span],
    objective: Objective,
    steps: int | None = None,
    *,
    finish: bool = True,
) -> Iterator[Tensor]:
    """The loss of each batch of `walk`; take a step on one before asking for the next.

    Under a `RecencyPrior` the model learns on its own scores, so that it cannot lean on the prior,
    and the prior meets each period first, so that it sees how well the model does on unseen events.
    """
    settings = objective.settings
    if not isinstance(model, RecencyPrior):
        for batch in walk(model, periods, settings, steps, finish=finish):
            yield objective(partial(score, model), batch)
        return
    base, shares = model.model, even_shares(steps or 0, len(periods))
    for index, span in enumerate(periods):
        share = None if steps is None else next(shares)
        if trainable(model.scorer):
            fewer = share and -(-share // _STEPS_PER_PRIOR_STEP)
            start, unreduced = model.bookmark(span.events.nodes), _for_prior(model, span.events)
            for batch in walk(model, [unreduced], settings, fewer, finish=False):
                yield objective(partial(_score_stacked, model), batch)
            model.rewind(start)
        goes_on = finish or index < len(periods) - 1
        yield from losses(base, [span], objective, share if trainable(base) else 0, finish=goes_on)


def score(model: HistoryModel, src: Tensor, dst: Tensor, t: Tensor) -> Tensor:
    """`model.score` without its checks, each of which would wait for a GPU."""
    return model.score_rows(src, shared_row(dst), t)


def _score_stacked(prior: RecencyPrior, src: Tensor, dst: Tensor, t: Tensor) -> Tensor:
    with torch.no_grad(), mode(prior.model, training=False):
        own = score(prior.model, src, dst, t)
    return prior.on_top_of(own, src, shared_row(dst), t)


def _for_prior(model: HistoryModel, period: Events) -> Span:
    """The whole period, repeats included, except links to nodes that the history has not met.

    Every such node among the negatives is known to appear before training ends, and a prior that
    learned this would overrate unseen nodes once deployed.
    """
    now = period.dst.new_full((1,), len(model.history))
    return Span(period, model.history.index().before(period.dst, now)[1] > 0)
