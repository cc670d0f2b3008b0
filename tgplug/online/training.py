"""The one training step, shared by ordinary training, updates and meta-training."""

import math
from collections.abc import Callable, Iterator, Sequence

from torch import Tensor

from tgplug._precision import safe_for_times
from tgplug.core import TrainingStage
from tgplug.errors import ModelError
from tgplug.graph.ragged import where_set
from tgplug.online.batches import Batch, MaskedEvents, even_shares
from tgplug.online.objective import Objective
from tgplug.online.reservoir import replayed
from tgplug.online.walk import walk
from tgplug.online.weights import trainable

# A step on sources learns from about this many times the links of a step on events.
_LINKS_PER_SOURCE = 4


def losses(
    objective: Objective,
    periods: Sequence[MaskedEvents],
    steps: int | None = None,
    *,
    finish: bool = True,
    share_of_epoch: float = 1.0,
) -> Iterator[Tensor]:
    """The loss of each batch of `walk`; take a step on one before asking for the next.

    A model with several training stages takes each period through all of them in turn.
    """
    model = objective.model
    *earlier, last = model.training_stages()
    if not earlier:
        yield from _stage_losses(objective, last, periods, steps, finish, share_of_epoch)
        return
    shares = even_shares(steps or 0, len(periods))
    for index, period in enumerate(periods):
        share = None if steps is None else next(shares)
        for stage in earlier:
            if trainable(stage.module):
                start = model.snapshot(period.events.nodes)
                yield from _stage_losses(objective, stage, [period], share, False, share_of_epoch)
                model.restore(start)
        goes_on = finish or index < len(periods) - 1
        yield from _stage_losses(objective, last, [period], share, goes_on, share_of_epoch)


def _stage_losses(
    objective: Objective,
    stage: TrainingStage,
    periods: Sequence[MaskedEvents],
    steps: int | None,
    finish: bool,
    share_of_epoch: float,
) -> Iterator[Tensor]:
    model, settings, is_update = objective.model, objective.settings, steps is not None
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
    batches = walk(model, periods, settings.advance, size, steps, finish=finish)
    if settings.replay_rule and is_update and steps and stage.select is None:
        batches = replayed(settings.replay_rule, model, periods, size, steps, finish=finish)
    for batch in batches:
        loss = objective(stage.score, batch)
        yield loss if stage.penalty is None else loss + _penalty(stage.penalty, batch)


def _penalty(penalty: Callable[[Tensor, Tensor, Tensor], Tensor], batch: Batch) -> Tensor:
    links = batch.only(where_set(batch.weight > 0))  # The guard's events must stay unlearned.
    with safe_for_times(batch.src.device):
        value = penalty(batch.src[links.row], links.dst, batch.t.expand(len(batch.src))[links.row])
    if not isinstance(value, Tensor) or value.numel() != 1:
        given = list(value.shape) if isinstance(value, Tensor) else type(value).__name__
        raise ModelError(f"penalty must return a tensor with one number, not {given}.")
    return value.reshape(())
