"""An update serves only weights that have earned it."""

import copy
from functools import cache

import pytest
import torch

from benchmarks.rivals.owner import Owner
from tests.user_models import stream
from tests.zoo import assert_same, built_in, everything, wrap
from tgplug import OnlineMetaWrapper, from_tgn
from tgplug.models import build_model
from tgplug.online.train.objective import Marks, tempered
from tgplug.online.update.contest import Contest, Standings
from tgplug.online.weights.parameters import Values

SOURCES = 60
ITEMS = 30
SIZE = 200
EVENTS = stream(14 * SIZE, sources=SOURCES, items=ITEMS, msg_dim=0)
PAST = EVENTS[: 8 * SIZE]


def blank():
    return build_model("attentive", PAST, num_nodes=SOURCES + ITEMS, dim=16, num_neighbors=4)


@cache
def _fitted():
    return OnlineMetaWrapper(blank(), fit_lr=0.02).fit(PAST, periods=8, epochs=3)


def deployed(**settings):
    online = copy.deepcopy(_fitted())
    for name, value in settings.items():
        setattr(online, name, value)
    return online


def period(number, *, shift=0, shuffled=False):
    """With `shift`, everyone's favourite is another item."""
    events = EVENTS[(8 + number) * SIZE : (9 + number) * SIZE].clone()
    events.dst = SOURCES + (events.dst - SOURCES + shift) % ITEMS
    if shuffled:
        events.dst = events.dst[torch.randperm(SIZE, generator=torch.Generator().manual_seed(0))]
    return events


def accuracy(online, shift=0):
    favourites = SOURCES + (torch.arange(SOURCES) + 1 + shift) % ITEMS
    return float((online.recommend(range(SOURCES), 1)[0][:, 0] == favourites).float().mean())


def weights(online):
    return copy.deepcopy(online.model.state_dict())


def test_a_corrupt_period_is_caught_before_its_weights_are_served():
    online = deployed(support=1)
    assert online.update(period(0)).accepted
    unguarded = copy.deepcopy(online)
    unguarded.guard = False
    before = weights(online)
    report = online.update(period(1, shuffled=True))
    assert (report.accepted, report.serving) == (False, "earlier")
    assert "on earlier events" in report.reason
    assert_same(weights(online), before)
    unguarded.update(period(1, shuffled=True))
    assert accuracy(online) > accuracy(unguarded) + 0.1


def test_a_lasting_change_is_learned_within_three_periods():
    online = deployed()
    frozen = deployed(steps=0)
    online.update(period(0))
    frozen.update(period(0))
    for number in (1, 2, 3):
        report = online.update(period(number, shift=7))
        frozen.update(period(number, shift=7))
    assert report.serving != "reference" and report.lead > 0
    assert accuracy(online, shift=7) > accuracy(frozen, shift=7) + 0.1


@pytest.mark.parametrize("lr", [0.008, 0.3, 100.0])
def test_a_ruinous_rate_is_never_served_and_comes_down(lr):
    online = deployed(lr=lr)
    frozen = deployed(steps=0)
    for number in range(4):
        report = online.update(period(number))
        frozen.update(period(number))
        assert accuracy(online) >= accuracy(frozen) - 0.05
    assert report.lr < 0.003 and online.lr == lr


def test_a_wreck_shows_in_a_period_of_a_few_events():
    events = stream(406)
    online = wrap(built_in("attentive"), lr=100.0, sigma=None, meta_steps=0, support=1)
    assert not online.fit(events[240:400], periods=4).update(events[400:]).accepted


@pytest.mark.parametrize("optimizer", [None, torch.optim.Adam])
def test_resuming_is_exact_while_the_learner_is_benched(optimizer, tmp_path):
    online = deployed(support=1, lr=0.01 if optimizer else None, optimizer=optimizer)
    online.update(period(0))
    assert not online.update(period(1, shift=7)).accepted
    online.save(tmp_path)
    loaded = OnlineMetaWrapper.load(tmp_path, blank(), optimizer=optimizer)
    for number in (2, 3):
        ours, theirs = (one.update(period(number, shift=7)) for one in (online, loaded))
        assert (ours.losses, ours.lead, ours.lr) == (theirs.losses, theirs.lead, theirs.lr)
    assert_same(everything(loaded.model), everything(online.model))


def served_after(differences):
    """What is served after each period, if the reference's marks are lower by `differences`."""
    reference = {"weight": Values(None, torch.zeros(1))}
    contest = Contest(
        fitted=torch.ones(1),
        reference=reference,
        standings=Standings(serving="learner"),
    )
    for lower in differences:
        marks = [Marks(score, -score) for score in (torch.ones_like(lower), 1 - lower)]
        contest = contest.judged(lambda overlay, marks=marks: marks[overlay is reference])
        yield contest.standings.serving


def test_noise_does_not_unseat_a_better_learner_and_harm_does():
    noise = 0.1 * torch.randn(30, 100, generator=torch.Generator().manual_seed(0))
    assert ((noise + 0.01).mean(1) < 0).sum() >= 3  # The reference wins some periods by luck.
    assert set(served_after(noise + 0.01)) == {"learner"}
    assert next(served_after(noise - 0.03)) == "reference"


def test_a_single_mark_unseats_the_learner_only_by_a_wide_margin():
    """A step that returns one loss for its batch may give no more in a period."""
    assert next(served_after([torch.tensor([-0.1])])) == "learner"
    assert next(served_after([torch.tensor([-0.5])])) == "reference"


def test_a_model_that_came_trained_goes_on_as_its_loop_and_keeps_its_threshold():
    events = stream(2400, sources=SOURCES, items=ITEMS)
    owner = Owner(events, dim=8, seed=0)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        owner.fit(events[:1600], epochs=2)
    parts = owner.memory, owner.gnn, owner.link_pred, owner.neighbors
    online = OnlineMetaWrapper(from_tgn(*parts, history=events[:1600], take_over=True))
    assert (online.loss, online.advance, online.restart) == ("bce", "event", "previous")
    assert online.update(events[1600:2000]).support == 400
    coming = events[2000:]
    pairs = torch.stack([coming.dst, SOURCES + torch.arange(400) % ITEMS], dim=1)
    # As many true links as false ones, so a calibrated model says a half on average.
    assert online.score(coming.src, pairs).sigmoid().mean() == pytest.approx(0.5, abs=0.05)


def test_a_huge_weight_does_not_drown_the_others():
    counted = tempered(torch.tensor([1.0] * 99 + [35_999.0, 0.0]))
    assert 4 < counted[99] / counted[0] < 20 and counted[100] == 0
    plain = torch.tensor([1.0, 2.0, 4.0])
    torch.testing.assert_close(tempered(1e6 * plain), plain / 2)
