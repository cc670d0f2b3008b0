"""Late events leave the history and the state of the same events in order."""

from unittest.mock import Mock

import pytest
import torch

import tgplug
from tests.user_models import stream
from tests.zoo import (
    NODES,
    Counting,
    all_scores,
    assert_same,
    built_in,
    every_model_and_own,
    everything,
    user_tgn,
    wrap,
)
from tgplug.errors import LateEventError
from tgplug.graph import Events, as_events

EVENTS = stream(280, ties=False)
DAYS = [EVENTS[first : first + 40] for first in range(0, 280, 40)]
IS_LATE = torch.arange(40) % 3 == 0


def without_a_store(model, day, **settings):
    online = wrap(model, late="merge", **settings)
    for number, events in enumerate(DAYS):
        online.observe(events[~IS_LATE] if number == day else events)
    return online


@every_model_and_own
@pytest.mark.parametrize("day", [6, 5, 1])
def test_the_state_is_that_of_the_events_in_order(make, day):
    in_order = without_a_store(make(), None)
    online = without_a_store(make(), day)
    assert online.observe(DAYS[day][IS_LATE]).events == 14
    assert_same(everything(online.history_model), everything(in_order.history_model))
    assert_same(all_scores(online), all_scores(in_order))
    assert online.observe(DAYS[day]).events == 0


@pytest.mark.parametrize(
    ("make", "day", "observed"),
    [(user_tgn, 5, 80), (user_tgn, 1, 280), (lambda: built_in("recency"), 1, 240)],
)
def test_only_what_they_reach_is_observed_again_even_after_loading(make, day, observed, tmp_path):
    without_a_store(make(), day).save(tmp_path)
    online = tgplug.OnlineMetaWrapper.load(tmp_path, make())
    online.model.append = append = Mock(wraps=online.model.append)
    online.observe(DAYS[day][IS_LATE])
    assert sum(len(call.args[0]) for call in append.call_args_list) == observed


def test_stragglers_come_with_a_new_period_and_waiting_events_keep_waiting():
    online = without_a_store(built_in("attentive"), 3)
    more = stream(340, ties=False)
    more.t += EVENTS.t[-1]
    assert online.update(more[:2]).waiting == 2
    report = online.update(Events.cat(list(map(as_events, (DAYS[3], more[2:60])))))
    assert (report.events, report.late, report.known, report.waiting) == (72, 14, 26, 0)
    assert report.losses
    assert_same(online.model.history["t"], torch.cat([EVENTS.t, more.t[:60]]))


def test_an_adopted_history_takes_late_events_too():
    models = user_tgn(), user_tgn()
    models[0].observe(EVENTS[:200])
    models[1].observe(EVENTS[:200][torch.arange(200) != 50])
    for online in (wrap(model, late="merge") for model in models):
        online.observe(DAYS[5])
        online.observe(EVENTS[50:51])
    assert_same(*map(everything, models))


@pytest.mark.parametrize("day", [5, 1])
def test_a_merge_that_fails_changes_nothing(day, monkeypatch):
    online = without_a_store(user_tgn(), day)
    before = everything(online.model)
    monkeypatch.setattr(online.model.state, "append", Mock(side_effect=[None, KeyboardInterrupt]))
    with pytest.raises(KeyboardInterrupt):
        online.observe(DAYS[day][IS_LATE])
    assert_same(everything(online.model), before)


def test_a_model_that_cannot_go_back_far_enough_says_so(tmp_path):
    model = Counting(NODES)
    model.observe(EVENTS[:1])
    without_a_store(model, 1).save(tmp_path)
    with pytest.raises(LateEventError, match="can go back 120 events"):
        tgplug.OnlineMetaWrapper.load(tmp_path, Counting(NODES)).observe(DAYS[1][IS_LATE])
    with pytest.raises(LateEventError, match="max_history"):
        without_a_store(built_in("recency"), 1, max_history=10).observe(DAYS[1][IS_LATE])
