"""A training stage's own term in the loss."""

import pytest
import torch
from torch import nn

import tgplug
from tests.user_models import stream
from tests.zoo import NODES, Counting, wrap
from tgplug.core import TrainingStage
from tgplug.errors import ModelError
from tgplug.graph import as_events

EVENTS = stream(ties=False)


class Penalised(Counting):
    def __init__(self, penalty):
        super().__init__(NODES)
        self.spare, self.penalty = nn.Parameter(torch.ones(())), penalty

    def training_stages(self):
        return [TrainingStage(self, self.score, penalty=lambda *links: self.penalty(self, *links))]


@pytest.mark.parametrize("outer", [lambda model: model, tgplug.RecencyPrior])
def test_it_trains_a_weight_that_no_score_uses(outer):
    model = Penalised(lambda model, *links: model.spare.square())
    online = wrap(outer(model), guard=False, restart="previous").fit(EVENTS[:200], periods=4)
    after_fit = model.spare.item()
    online.update(EVENTS[200:])
    assert model.spare.item() < after_fit < 1


def test_it_gets_only_the_links_that_count():
    found = set()

    def note(model, src, dst, t):
        found.update(zip(src.tolist(), dst.tolist(), strict=True))
        assert t.shape == src.shape and (t > EVENTS.t[199]).all()
        return torch.zeros(())

    def even(events, history):
        return events.dst % 2 == 0

    online = wrap(Penalised(note), guard=False, reducer=even, support=1, meta_steps=0)
    online.fit(EVENTS[:200], periods=4, epochs=0).update(new := as_events(EVENTS[200:]))
    kept = new[even(new, None)]
    assert found == set(zip(kept.src.tolist(), kept.dst.tolist(), strict=True))


def test_it_must_be_one_number():
    with pytest.raises(ModelError, match="penalty must return a tensor with one number"):
        wrap(Penalised(lambda model, *links: torch.zeros(2))).fit(EVENTS, periods=4)
