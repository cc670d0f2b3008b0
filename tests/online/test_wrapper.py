import sys
from unittest.mock import Mock

import pandas as pd
import pytest
import torch
from torch import nn
from torch_geometric.data import TemporalData

import tgplug
from tests.user_models import stock_tgat, stock_tgn, stream
from tests.zoo import (
    NODES,
    Counting,
    all_scores,
    assert_same,
    both_adapters,
    built_in,
    everything,
    user_tgat,
    user_tgn,
    with_prior,
    wrap,
)
from tgplug.errors import DataError, EventError, SettingError
from tgplug.io import read_events

EVENTS = stream(600)
FAVOURITES = (torch.arange(12) + 1) % 8 + 12


def weights(model):
    return {name: value.clone() for name, value in model.state_dict().items()}


def hits(online):
    return int(
        (online.recommend(range(12), 1, candidates=range(12, 20))[0][:, 0] == FAVOURITES).sum()
    )


def fitted(model, **settings):
    online = wrap(model, **{"meta_steps": 1, **settings})
    return online.fit(EVENTS[:400], periods=5, epochs=1)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"advance": "event", "batch_size": 10, "loss": "bce"},
        {"second_order": True, "meta_tasks": 2},
        {"reducer": tgplug.EdgeReducer()},
    ],
)
def test_fit_learns_each_sources_favourite(settings):
    model = user_tgat(dim=16)
    online = wrap(model, fit_lr=0.01, **settings)
    assert hits(online) <= 3
    assert hits(online.fit(EVENTS, periods=30, epochs=4)) >= 8  # Chance is 1.5 of 12.
    assert len(model.history) == len(EVENTS)


def test_updates_alone_learn_the_favourites():
    online = wrap(Counting(NODES), steps=20, lr=0.003, support=2)
    before = hits(online)
    reports = [online.update(EVENTS[first : first + 30]) for first in range(0, 600, 30)]
    assert before < 4 and hits(online) >= 8
    assert [report.support for report in reports] == [30] + [60] * 19
    assert len(reports[1].losses) == 20 and reports[1].kl > 0 and reports[1].seconds > 0


def test_the_users_own_variables_see_the_trained_weights_and_keep_their_modes():
    parts = stock_tgn(NODES, 2)
    before = weights(parts[0].gru)
    parts[2].eval()
    fitted(tgplug.from_tgn(*parts)).update(EVENTS[400:])
    assert not torch.equal(parts[0].gru.weight_ih, before["weight_ih"])
    assert parts[1].training and not parts[2].training
    assert all(p.grad is None for p in parts[1].parameters())


@pytest.mark.parametrize(("restart", "share"), [("global", 0), ("average", 0.5), ("previous", 1)])
def test_each_restart_starts_where_it_says(restart, share):
    online = fitted(user_tgat(), restart=restart, guard=False)
    start = weights(online.model)
    online.update(EVENTS[400:500])
    end = weights(online.model)
    assert not torch.equal(start["features.table.weight"], end["features.table.weight"])
    online.lr = 0
    online.update(EVENTS[500:])
    torch.testing.assert_close(
        weights(online.model), {n: start[n].lerp(end[n], share) for n in end}
    )


def test_a_newcomers_embedding_survives_a_restart():
    online, arrival = fitted(user_tgat(), restart="global", guard=False), EVENTS[400:500].clone()
    arrival.dst[::3] = NODES + 2
    online.update(arrival)
    learned = online.model.features.weight[NODES + 2].clone()
    online.lr = 0
    online.update(EVENTS[500:])
    assert learned.any()
    assert_same(online.model.features.weight[NODES + 2], learned)


def test_a_smaller_sigma_holds_the_update_closer():
    distances = []
    for sigma in (0.01, None):
        online = fitted(user_tgat(), sigma=sigma, steps=10, meta_steps=0, guard=False)
        distances.append(2 * (sigma or 1) ** 2 * online.update(EVENTS[400:]).kl)
    assert distances[0] < distances[1] / 2


def test_sparse_and_dense_tables_learn_the_same_and_keep_their_flag():
    results = []
    for sparse in (True, False):
        online = fitted(user_tgat(sparse=sparse))
        online.update(EVENTS[400:])
        assert online.model.features.table.sparse is sparse
        results.append(weights(online.model))
    assert_same(*results)


@pytest.mark.parametrize("second_order", [False, True])
def test_tied_and_frozen_parameters(second_order):
    gnn, _, ids = stock_tgat(NODES, 2)
    gnn.conv2.lin_key = gnn.conv1.lin_key
    gnn.conv1.lin_query.requires_grad_(False)
    before = weights(gnn)

    def link_pred(a, b):  # Uses the table as a matrix too.
        return (a * (b + ids.weight.mean(0))).sum(-1)

    online = fitted(tgplug.from_gnn(gnn, link_pred, x=ids), second_order=second_order)
    assert online.update(EVENTS[400:]).losses
    assert gnn.conv2.lin_key.weight is gnn.conv1.lin_key.weight
    assert not torch.equal(gnn.conv1.lin_key.weight, before["conv1.lin_key.weight"])
    assert_same(gnn.conv1.lin_query.weight, before["conv1.lin_query.weight"])


def test_an_update_keeps_normalisation_statistics():
    gnn, _, ids = stock_tgat(NODES, 2)
    gnn.norm = nn.BatchNorm1d(8)
    model = tgplug.from_gnn(
        gnn, x=ids, call=lambda g, *inputs: g.norm(g(*inputs)), history=EVENTS[:99]
    )
    assert wrap(model).update(EVENTS[99:]).losses
    assert not gnn.norm.running_mean.any()


def test_the_reducer_masks_the_loss_and_drops_no_event():
    online = fitted(user_tgn(), reducer=lambda events, history: events.t < 0)
    before = weights(online.model)
    report = online.update(EVENTS[400:])
    assert (report.kept, report.losses, len(online.model.history)) == (0, (), 600)
    assert_same(weights(online.model), before)


def test_the_prior_learns_from_the_events_that_the_reducer_drops():
    online = fitted(with_prior(user_tgn()), reducer=lambda events, history: events.t < 0)
    before = weights(online.model)
    online.update(EVENTS[400:])
    changed = {n.split(".")[0] for n, v in weights(online.model).items() if not v.equal(before[n])}
    assert changed == {"scorer"}


def test_the_reducer_sees_the_two_periods_before_the_support_set():
    seen, events = [], stream(100, ties=False)
    online = wrap(user_tgn(), support=2)
    online.reducer = lambda new, old: seen.append((new.t, old.t)) or new.t > 0
    for first in range(0, 80, 20):
        online.observe(events[first : first + 20])
    online.update(events[:0])  # Not a period.
    online.update(events[80:])
    assert_same(seen, [(events.t[60:], events.t[20:60])])


@both_adapters
def test_an_update_ends_as_one_observe_under_the_accepted_weights(make):
    online, twin = fitted(make(), guard=False), make()
    twin.restore(online.model.snapshot())
    online.update(EVENTS[400:])
    twin.load_state_dict(online.model.state_dict())
    twin.observe(EVENTS[400:])
    assert_same(everything(online.model), everything(twin))


@pytest.mark.parametrize("lr", [3.0, 1e3, 1e30])
@pytest.mark.parametrize("make", [lambda: built_in("attentive"), lambda: built_in("tgn")])
def test_a_shuffled_period_at_a_ruinous_rate_does_not_wreck_the_model(make, lr):
    online = wrap(make(), lr=lr, steps=20, sigma=None, meta_steps=0, fit_lr=0.02)
    online.fit(EVENTS[:500], periods=10, epochs=3)
    before, shuffled = weights(online.model), EVENTS[500:].clone()
    shuffled.dst = shuffled.dst[torch.randperm(100, generator=torch.Generator().manual_seed(0))]
    report = online.update(shuffled)
    assert not report.accepted and report.reason
    assert_same(weights(online.model), before)
    assert len(online.model.history) == 600


@pytest.mark.parametrize(("late", "size"), [("drop", 407), ("clamp", 410)])
def test_late_events_are_counted(late, size):
    online, events = fitted(user_tgn(), late=late), EVENTS[400:410].clone()
    events.t[[1, 4, 5]] = 0
    report = online.update(events)
    assert (report.late, report.events, len(online.model.history)) == (3, size - 400, size)


def interrupted(call, at):
    """Run `call`, with Ctrl-C at the `at`-th call of a function of ours. Returns how many ran."""
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        count += (
            "tgplug" in frame.f_globals.get("__name__", "") and not frame.f_code.co_flags & 0x20
        )
        if count == at:
            sys.settrace(None)
            raise KeyboardInterrupt

    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt:
        assert at
    finally:
        sys.settrace(None)
    return count


@pytest.mark.parametrize("make", [user_tgn, lambda: with_prior(user_tgat())])
def test_ctrl_c_anywhere_leaves_everything_as_it_was(make):
    online, unbroken, events = fitted(make()), fitted(make()), EVENTS[450:500].clone()
    events.dst[7] = NODES + 4
    for wrapper in (online, unbroken):
        wrapper.update(EVENTS[400:450])
    before = everything(online.model)
    total = interrupted(lambda: unbroken.update(events), at=-1)
    # A second try makes a few calls fewer, since the first has made room in the indexes.
    for at in range(1, total - 40, total // 15):
        interrupted(lambda: online.update(events), at)
        assert_same(everything(online.model), before)
        assert online.model.num_nodes == NODES
    interrupted(lambda: online.fit(events, periods=4), at=600)
    online.update(events)
    assert_same(everything(online.model), everything(unbroken.model))


@both_adapters
def test_new_nodes_just_work(make):
    online = fitted(make())
    assert online.score([NODES + 50], [NODES + 60]).isfinite().all()
    events = EVENTS[400:].clone()
    events.src[::2] += 100
    events.dst[::5] = 200
    assert online.update(events).losses
    assert online.model.num_nodes == 201
    assert 200 in online.recommend([100, 5000], 9)[0][1]


def test_new_nodes_bring_their_features():
    model = tgplug.from_gnn(stock_tgat(NODES, 2)[0], x=torch.zeros(NODES, 8))
    event = TemporalData(*map(torch.tensor, ([0], [NODES + 1], [5], [[1.0, 2.0]])))
    wrap(model).update(event, x=torch.ones(2, 8))
    assert model.layers([NODES - 1, NODES, NODES + 1])[0].sum(1).tolist() == [0, 8, 8]


@pytest.mark.parametrize(
    "make", [user_tgn, lambda: user_tgn(mean=True), lambda: with_prior(user_tgat())]
)
def test_the_history_can_be_bounded(make, tmp_path):
    online = wrap(make(), max_history=80, steps=2)
    for first in range(0, 240, 20):
        online.update(EVENTS[first : first + 20])
        assert len(online.model.history) <= 100
    assert_same(online.model.history["t"][-80:], EVENTS.t[160:240])
    online.save(tmp_path)
    assert_same(all_scores(tgplug.OnlineMetaWrapper.load(tmp_path, make())), all_scores(online))


def test_observing_behind_the_wrappers_back_starts_a_new_window():
    online = fitted(user_tgn())
    online.model.observe(EVENTS[400:450])
    assert online.update(EVENTS[450:]).support == 150
    assert_same(online.model.history["t"], EVENTS.t)


@pytest.mark.parametrize(
    "settings",
    [{"lr": -1}, {"sigma": 0}, {"restart": "x"}, {"steps": 1.5}, {"reducer": tgplug.EdgeReducer}],
)
def test_bad_settings_are_named(settings):
    with pytest.raises(SettingError, match=next(iter(settings))):
        wrap(user_tgn(), **settings)


def test_ctrl_c_while_forgetting_undoes_the_update(monkeypatch):
    online = fitted(user_tgn(), max_history=10)
    online.observe(EVENTS[400:430])
    before = everything(online.model)
    monkeypatch.setattr(online.model.history, "truncate", Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        online.observe(EVENTS[430:450])
    assert_same(everything(online.model), before)


def test_one_period_is_too_few_to_fit():
    with pytest.raises(EventError, match="only one period"):
        wrap(user_tgn()).fit(EVENTS, periods=1)


@both_adapters
def test_the_first_update_of_an_empty_history_learns(make):
    online = wrap(make(), guard=False)
    before = weights(online.model)
    assert len(online.update(EVENTS[:200]).losses) == 4
    assert any(not value.equal(before[name]) for name, value in weights(online.model).items())


@pytest.mark.parametrize(("late", "counts"), [("drop", (10, 2)), ("clamp", (0, 12))])
def test_an_overlapping_export_is_learned_once(late, counts):
    events = stream(60, ties=False)
    events.t[38:42] = events.t[38]
    online = wrap(user_tgn(), late=late)
    online.observe(events[:40])
    report = online.update(events[28:])
    assert (report.events, report.late, report.known) == (20, *counts)
    assert_same(online.model.history["dst"], events.dst)


def test_events_must_come_from_the_wrappers_id_map():
    def log(users, items, t):
        return pd.DataFrame({"user": users, "item": items, "time": t})

    online, later = wrap(user_tgn()), log(["eve"], ["tea"], [3])
    first, online.ids = read_events(log(["ann", "bob"], ["tea", "jam"], [1, 2]))
    online.observe(first)
    with pytest.raises(DataError, match="without `ids=`"):
        online.update(read_events(later)[0])
    events, extended = read_events(later, ids=online.ids)
    with pytest.raises(DataError, match="holds only 4 ids"):
        online.update(events)
    with pytest.raises(SettingError, match="IdMap, not Tensor"):
        online.ids = events.src
    online.ids = extended
    assert online.update(events).events == 1
