"""The contract's guarantees, over every adapter and built-in model."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch_geometric.data import TemporalData

import tgplug
from tests.user_models import stock_tgat, stock_tgn, stream
from tests.zoo import (
    BUILT_IN,
    NODES,
    all_scores,
    assert_same,
    both_adapters,
    briefly_fitted,
    built_in,
    every_model,
    every_model_and_own,
    everything,
    with_prior,
    wrap,
)
from tgplug.errors import EventError, LateEventError

few = settings(max_examples=3)
seeds = st.integers(0, 999)


@every_model
def test_reads_and_modes_change_nothing(make):
    model = make().eval()
    model.observe(stream())
    before, scores = everything(model), all_scores(model)
    for _ in range(2):
        all_scores(model.train())
        model.score([NODES + 5], [NODES + 9])
        assert_same(all_scores(model.eval()), scores)
    assert_same(everything(model), before)
    assert model.num_nodes == NODES


@every_model_and_own
@pytest.mark.parametrize("advance", ["period", "event"])
def test_with_no_learning_rate_update_equals_observe(make, advance):
    events = stream(90, bipartite=False)
    learner, watcher = (
        wrap(make(), lr=0, steps=2, advance=advance, batch_size=16) for _ in range(2)
    )
    for first in range(0, 90, 30):
        learner.update(events[first : first + 30])
        watcher.observe(events[first : first + 30])
    assert_same(everything(learner.model), everything(watcher.model))
    assert_same(all_scores(learner), all_scores(watcher))


@every_model
@few
@given(seed=seeds, cuts=st.lists(st.integers(1, 59), max_size=4))
def test_no_score_depends_on_its_own_time_or_later(make, seed, cuts):
    events = stream(60, bipartite=False, seed=seed)
    events.t[-8:] = events.t[-8]
    now, earlier = int(events.t[-1]), int((events.t < events.t[-1]).sum())
    informed, blind = make().eval(), make().eval()
    edges = [0, *sorted([*cuts, 57]), 60]  # The last tie spans calls.
    for first, end in zip(edges, edges[1:], strict=False):  # noqa: RUF007
        informed.observe(events[first:end])
        blind.observe(events[min(first, earlier) : min(end, earlier)])
    torch.testing.assert_close(all_scores(informed, now), all_scores(blind, now))
    assert not torch.equal(all_scores(informed, now + 1), all_scores(blind, now + 1)) or (
        type(blind).__name__ == "EdgeBank"
    )
    informed.observe(TemporalData(events.dst, events.src, events.t + now + 1, events.msg))
    if informed.looks_back:
        torch.testing.assert_close(all_scores(informed, now), all_scores(blind, now))
    else:
        with pytest.raises(LateEventError, match="cannot look back"):
            all_scores(informed, now)


@every_model
@few
@given(seed=seeds, cut=st.integers(1, 79))
def test_replay_is_exact_even_across_growth_and_in_another_model(make, seed, cut):
    events, model, other = stream(80, seed=seed), make().eval(), make().eval()
    events.dst[-1] = NODES + 3
    model.observe(events[:cut])
    start = model.snapshot()
    model.observe(events[cut:])
    end, scores = everything(model), all_scores(model)
    for replayer in (model, model, other):
        replayer.restore(start)
        replayer.observe(events[cut:])
        assert_same(everything(replayer), end)
        assert_same(all_scores(replayer), scores)


@every_model
@few
@given(seed=seeds)
def test_a_row_does_not_depend_on_its_batch(make, seed):
    events, model = stream(50, bipartite=False, seed=seed), make().eval()
    model.observe(events)
    src, dst = torch.arange(6), torch.arange(18).view(6, 3) % 13
    t = events.t[-1] + torch.tensor([0, 1, 0, 7, 2, 0])
    together = model.score(src, dst, t)
    shared = model.score(src, torch.arange(13).expand(6, -1), t).gather(1, dst)
    alone = [model.score(src[i : i + 1], dst[i : i + 1, 1], t[i : i + 1]) for i in range(6)]
    torch.testing.assert_close(together, shared, rtol=1e-5, atol=1e-5)
    torch.testing.assert_close(together[:, 1], torch.cat(alone), rtol=1e-5, atol=1e-5)


def _user_model(kind, origin, unit):
    clock = {"time_origin": origin, "time_unit": unit}
    if kind == "user tgn":
        return tgplug.from_tgn(*stock_tgn(NODES, 2), **clock)
    gnn, link_pred, ids = stock_tgat(NODES, 2)
    return tgplug.from_gnn(gnn, link_pred, x=ids, **clock)


@pytest.mark.parametrize("kind", ["user tgn", "user tgat", "prior", *BUILT_IN[:3]])
@pytest.mark.parametrize(
    ("origin", "unit"), [(1_700_000_000 * 10**9, 1), (1_700_000_000 * 10**9, 10**9), (1.7e9, 0.25)]
)
def test_scores_do_not_depend_on_the_origin_or_unit_of_time(kind, origin, unit):
    results = []
    for start, step in ((0, 1), (origin, unit)):
        events = stream()
        ticks = torch.cat([events.t, events.t[-1:] + 2])
        ticks = start + (ticks.double() if isinstance(step, float) else ticks) * step
        events.t = ticks[:-1]
        if kind == "prior":
            model = with_prior(built_in("attentive", events))
        else:
            model = built_in(kind, events) if kind in BUILT_IN else _user_model(kind, start, step)
        model.eval().observe(events)
        assert model.last_time == events.t[-1].item()
        results.append(model.score(events.src[:9], events.dst[:9], ticks[-1]))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def _spoiled(field, row, value):
    events = stream()[100:110]
    events[field] = events[field].clone().to(torch.tensor(value).dtype)
    events[field][row] = value
    return events


def _replaced(**fields):
    return TemporalData(**{**stream()[100:110].to_dict(), **fields})


BAD = {
    "`msg` is nan in row 3": _spoiled("msg", 3, float("nan")),
    "`t` is inf in row 9": _spoiled("t", 9, float("inf")),
    "`dst` is -1 in row 2": _spoiled("dst", 2, -1),
    "`src` is 1000000000000 in row 4.*id map": _spoiled("src", 4, 10**12),
    "`t` is 0 in row 5.*older": _spoiled("t", 5, 0),
    "`src` must hold integer": _spoiled("src", 0, 0.5),
    "`dst` has 3 rows, but `src` has 10": _replaced(dst=torch.arange(3)),
    "`msg` has 5 features": _replaced(msg=torch.zeros(10, 5)),
    "`msg` has 0 features": _replaced(msg=None),
    "no `t`": _replaced(t=None),
}


@every_model
def test_bad_events_are_named_and_change_nothing(make):
    online = wrap(make())
    online.observe(stream()[:100])
    before = everything(online.model)
    for message, events in BAD.items():
        for call in (online.update, online.model.observe):
            with pytest.raises(EventError, match=message):
                call(events)
    assert_same(everything(online.model), before)


@every_model
def test_odd_but_valid_events_mean_what_their_plain_form_means(make):
    events = stream(60, bipartite=False, ties=False)
    events.dst[5] = events.src[5]
    events = events[torch.tensor([*range(60), 59])]
    plain, odd = make().eval(), make().eval()
    plain.observe(events)
    shuffled = events[torch.randperm(61, generator=torch.Generator().manual_seed(0))]
    odd.observe(events[:0])
    odd.observe(
        TemporalData(
            shuffled.src.int(), shuffled.dst.int(), shuffled.t.double(), shuffled.msg.double()
        )
    )
    torch.testing.assert_close(all_scores(odd), all_scores(plain))
    assert odd.score(events.src[:0], events.dst[:0], events.t[:0]).shape == (0,)


@both_adapters
def test_fractions_may_join_a_stream_of_whole_times(make):
    events, mixed, floats = stream(60), make().eval(), make().eval()
    later = events[40:]
    later.t = later.t.double() + 0.5
    mixed.observe(events[:40])
    floats.observe(TemporalData(events.src, events.dst, events.t.double(), events.msg)[:40])
    for model in (mixed, floats):
        model.observe(later)
    torch.testing.assert_close(all_scores(mixed), all_scores(floats))


@both_adapters
def test_a_stream_without_features_reads_as_zeros(make):
    events, bare, zeros = stream(msg_dim=0), make().eval(), make().eval()
    torch.testing.assert_close(all_scores(bare, 0), all_scores(zeros, 0))
    bare.observe(events)
    zeros.observe(TemporalData(events.src, events.dst, events.t, torch.zeros(len(events), 2)))
    assert_same(all_scores(bare), all_scores(zeros))


@every_model_and_own
def test_no_call_disturbs_the_global_random_state_or_depends_on_it(make, tmp_path):
    events, results = stream(120), []
    for global_seed in (1, 2):
        torch.manual_seed(global_seed)
        before = torch.get_rng_state()
        online = briefly_fitted(make(), events[:80])
        online.update(events[80:])
        online.save(tmp_path)
        results.append(tgplug.OnlineMetaWrapper.load(tmp_path, make()).recommend([0, 1], 3))
        assert_same(torch.get_rng_state(), before)
    assert_same(*results)


@every_model
def test_a_copy_is_independent_and_keeps_tied_weights(make):
    events, model = stream(), make().train()
    model.observe(events[:100])
    model.score(events.src[100:], events.dst[100:], events.t[100:])
    teacher = copy.deepcopy(model).eval()
    scores = all_scores(teacher)
    model.observe(events[100:])
    for parameter in model.parameters():
        parameter.data.add_(1)
    assert_same(all_scores(teacher), scores)
    assert len(list(teacher.parameters())) == len(list(model.parameters()))


@every_model_and_own
def test_check_model_passes_and_leaves_the_model_as_it_was(make):
    model = make()
    model.observe(stream()[:50])
    before = everything(model)
    tgplug.check_model(model, stream(24, bipartite=False))
    assert_same(everything(model), before)
    assert model.training
