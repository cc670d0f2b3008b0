import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest

from tests.deployment.support import PAST, contents
from tests.zoo import user_tgn
from tgplug.deployment import Deployment
from tgplug.deployment.links import answers
from tgplug.errors import DataError, SettingError

ANN, BO = "user-01", "user-02"
NEXT = PAST["time"].max() + pd.Timedelta(seconds=1)


def items(table):
    return table["destination"].tolist()


def genres(count=1500):
    """Each user keeps to two of ten genres of six items."""
    random = np.random.default_rng(0)
    user = random.integers(150, size=count)
    genre = np.where(random.random(count) < 0.5, user % 10, user // 15)
    item = genre * 6 + random.integers(6, size=count)
    table = pd.DataFrame({"user": [f"u{n}" for n in user], "item": [f"i{n}" for n in item]})
    return table.assign(time=np.arange(count))


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    return Deployment.fit(genres(), tmp_path_factory.mktemp("shop"), periods=5, epochs=1)


@pytest.fixture(params=["default", "recency", "tgn", "own"])
def any_run(request, tmp_path):
    if request.param == "default":
        return request.getfixturevalue("run")
    model = user_tgn() if request.param == "own" else request.param
    return Deployment.fit(PAST, tmp_path, model=model, periods=3, epochs=1)


def test_what_is_excluded_makes_room_for_the_next_best(run):
    best = items(run.recommend(ANN, k=8))
    assert items(run.recommend(ANN, k=3, exclude=[*best[:2], "typo"])) == best[2:5]
    assert items(run.recommend(ANN, among=best[:3], exclude=best[1])) == [best[0], best[2]]
    others = items(run.recommend(BO, k=2))
    grouped = pd.Series({BO: [], ANN: best[:1]})  # By its labels, not by its order.
    for exclude in ({ANN: best[0]}, [[best[0]], []], grouped):
        assert items(run.recommend([ANN, BO], k=2, exclude=exclude)) == best[1:3] + others
    run.retire(best[0])
    assert items(run.recommend(ANN, k=2, exclude=best[1])) == best[2:4]
    assert items(run.recommend(ANN, k=2)) == best[1:3]


def test_dislikes_are_neither_candidates_nor_offered_again(tmp_path):
    rows = [("ann", "a", 1), ("ann", "b", 1), ("ann", "b", -1), ("ann", "c", -1), ("ann", "c", 2)]
    table = pd.DataFrame([*rows, ("bo", "d", 1), ("bo", "e", 0)], columns=["user", "item", "liked"])
    run = Deployment.fit(table.assign(time=range(7)), tmp_path, model="recency", weight="liked")
    assert sorted(items(run.recommend("ann"))) == ["a", "b", "c", "d"]
    assert items(run.recommend(["ann", "new"], only_seen=True)) == ["c", "a"]
    with pytest.raises(SettingError, match="leave nothing"):
        run.recommend("ann", only_seen=True, exclude_seen=True)


def test_a_visitor_is_ranked_as_a_new_source_and_leaves_nothing_behind(any_run):
    run, stored, before = any_run, contents(any_run.folder), any_run.recommend()
    run.recommend_for(["i0", "i1", "i2"])
    visit = run.recommend_for(["i3", "typo", "i5"], k=6, exclude="i7")
    assert visit.attrs["unknown_ids"] == ["typo"]
    assert items(run.recommend_for([], k=3)) == items(run.recommend("new", k=3))
    assert contents(run.folder) == stored and run.recommend().equals(before)
    run.observe(pd.DataFrame({"user": "new", "item": ["i3", "i5"], "time": NEXT}))
    expected = run.recommend("new", k=6, exclude="i7")
    assert items(visit) == items(expected)
    assert visit["score"].tolist() == pytest.approx(expected["score"].tolist(), abs=1e-5)


@pytest.mark.parametrize("options", [{}, {"exclude_seen": True}, {"only_seen": True}])
def test_a_large_catalogue_is_not_prepared_anew_for_a_visitor(shop, options, monkeypatch):
    exact = shop.recommend_for(["i3", "i4"], k=60, **options).set_index("destination")["score"]
    monkeypatch.setattr(answers, "_PREPARED_ANEW", 0)
    quick = shop.recommend_for(["i3", "i4"], k=60, **options).set_index("destination")["score"]
    assert quick.is_monotonic_decreasing and sorted(quick.index) == sorted(exact.index)
    assert (quick - exact).abs().median() < 0.02
    assert (quick - exact).filter(["i3", "i4"]).abs().sum() < 1e-4


def test_visitors_and_other_readers_do_not_disturb_each_other(run):
    asks = [lambda: run.recommend_for("i1"), lambda: run.recommend_for(["i2", "i3"])]
    asks += [lambda: run.recommend(ANN), lambda: run.explain(ANN, "i1")]
    alone, together = [ask() for ask in asks], threading.Barrier(len(asks))

    def repeat(ask):
        together.wait(60)
        return [ask() for _ in range(4)]

    with ThreadPoolExecutor(len(asks)) as pool:
        for expected, found in zip(alone, pool.map(repeat, asks), strict=True):
            assert all(map(expected.equals, found))


def test_an_audience_is_the_sources_that_score_an_item_highest(run):
    expected = run.recommend(among="i3").nlargest(4, "score")
    found = run.audience(["i3", "i1"], k=4)
    assert list(found.columns) == list(expected.columns) and items(found) == ["i3"] * 4 + ["i1"] * 4
    assert found["source"][:4].tolist() == expected["source"].tolist()
    assert found["score"][:4].tolist() == pytest.approx(expected["score"].tolist(), abs=1e-5)
    fresh = set(PAST["user"]) - set(PAST["user"][PAST["item"] == "i3"])
    assert set(run.audience("i3", k=99, exclude_seen=True)["source"]) == fresh
    run.retire("i3")
    assert run.audience("i3").empty
    with pytest.raises(DataError, match="no destination 'typo'"):
        run.audience("typo")


def test_of_many_sources_the_close_ones_are_scored(shop, monkeypatch):
    asked = [f"i{n}" for n in range(0, 60, 6)]
    exact = shop.audience(asked, k=5)
    monkeypatch.setattr(answers, "_SOURCES_SCORED", 0)
    monkeypatch.setattr(answers, "_SPARE_SOURCES", 25)
    assert len(shop.audience(asked, k=5).merge(exact, on=["source", "destination"])) >= 35


def test_without_its_first_reason_a_score_falls_more_than_without_another(shop):
    first, others = [], []
    for user, item, score in shop.recommend([f"u{n}" for n in range(12)], k=1).to_numpy():
        reasons = shop.explain(user, item, k=99)
        assert reasons["effect"].is_monotonic_decreasing
        assert reasons.attrs["score"] == pytest.approx(score, abs=1e-4)
        online = shop.load_wrapper()
        model, ids = online.history_model, online.ids
        events, src, dst = model.history.events, ids.encode(user), ids.encode(item, "destination")
        drops = []
        for gone in ids.encode(reasons["id"][reasons["reason"] != "popularity"], "destination"):
            model.reset()
            model.observe(events[(events.src != src) | (events.dst != gone)])
            drops.append(score - online.score(src, dst, 1500).item())
        first.append(drops[0])
        others.append(np.mean(drops[1:]))
    assert np.mean(np.greater(first, others)) > 0.9


def test_every_kind_of_model_explains_itself(any_run):
    reasons = any_run.explain(ANN, "i1", k=99).set_index("reason")
    own = PAST[(PAST["user"] == ANN) & (PAST["item"] == "i1")]
    assert reasons.loc["met before", "events"] == len(own)
    assert reasons.loc["met before", "last_time"] == own["time"].max().timestamp()
    assert reasons.loc["popularity", "events"] == (PAST["item"] == "i1").sum()
    assert reasons.attrs["score"] == pytest.approx(
        any_run.recommend(ANN, among="i1")["score"][0], abs=1e-4
    )


def test_the_questions_have_the_same_answers_on_a_device(shop, device, monkeypatch):
    def asked(run):
        visit = run.recommend_for(["i3", "i4"], k=4, exclude="i5")
        again = run.recommend("u1", k=2, only_seen=True)
        return visit, again, run.audience("i1", k=3, exclude_seen=True), run.explain("u1", "i6", 2)

    monkeypatch.setattr(answers, "_PREPARED_ANEW", 0)
    monkeypatch.setattr(answers, "_SOURCES_SCORED", 0)
    moved = Deployment.open(shop.folder, device=device)
    for found, expected in zip(asked(moved), asked(shop), strict=True):
        pd.testing.assert_frame_equal(found, expected, atol=1e-3)


def test_types_are_asked_for_and_monitored_by_name(tmp_path):
    """Whoever views an item of one half of the shop buys its twin in the other."""
    views = genres(900).assign(kind="view")
    bought = views.assign(kind="purchase", item=views["item"] + "+", time=views["time"] + 0.5)
    table = pd.concat([views, bought]).sort_values("time")
    run = Deployment.fit(table[:1600], tmp_path, edge_type="kind", periods=5, epochs=2)
    for kind, share in (("purchase", 1), ("view", 0)):
        found = run.recommend(k=3, edge_type=kind)["destination"].str.endswith("+").mean()
        assert found == pytest.approx(share, abs=0.1)
    assert items(run.recommend_for("i1", k=1, edge_type="purchase"))[0].endswith("+")
    scores = [run.explain("u1", "i6", edge_type=k).attrs["score"] for k in ("view", "purchase")]
    assert scores[0] > scores[1]
    with pytest.raises(DataError, match="purchase"):
        run.audience("i1", edge_type="buy")
    logged = run.update(table[1600:])
    buyers = table[1600:]["user"].nunique()
    assert [one["scored"] for one in logged["by_type"].values()] == [buyers, buyers]
    assert logged["scored"] == 2 * buyers
    assert run.status()["lead_by_type"]["purchase"]["popularity"]["mean"] > 0


def test_a_visitor_gets_the_middle_of_weights_and_features_that_never_repeat(tmp_path):
    past = genres(301).assign(seconds=np.random.default_rng(0).permutation(301) + 0.5)
    run = Deployment.fit(past, tmp_path, weight="seconds", periods=3, epochs=1)
    visitor = run.recommend_for(["i1", "i2"])
    with pytest.raises(SettingError, match="as lists"):
        run.recommend_for(["i1"], exclude={"me": ["i1"]})
    run.observe(pd.DataFrame({"user": "me", "item": ["i1", "i2"], "time": 301, "seconds": 150.5}))
    source = run.recommend(["me"])
    assert items(visitor) == items(source)
    np.testing.assert_allclose(visitor["score"], source["score"], atol=1e-4)


def test_a_column_of_weights_that_comes_after_the_fit_is_read_from_then_on(tmp_path):
    table = genres(300)
    run = Deployment.fit(table[:200], tmp_path, model="recency")
    run.update(table[200:250].assign(liked=1), weight="liked")
    Deployment.open(tmp_path).update(table[250:].assign(item="awful", liked=-1))
    assert "awful" not in items(run.recommend(k=100))


def test_those_who_disliked_an_item_do_not_crowd_out_its_audience(tmp_path, monkeypatch):
    monkeypatch.setattr(answers, "_SOURCES_SCORED", 10)
    users = [f"u{n}" for n in range(300)]
    table = pd.DataFrame({"user": users, "item": "i", "time": range(300), "liked": -1})
    table.loc[:2, "liked"] = 1
    run = Deployment.fit(table, tmp_path, model="recency", weight="liked", src="user", dst="item")
    assert set(run.audience("i", 3)["source"]) == set(users[:3])


def test_the_times_of_reasons_stay_exact_beside_an_item_without_events(tmp_path):
    past = genres(300).assign(time=10**18 + 1 + np.arange(300) * 10**9)
    described = pd.DataFrame({"item": ["i1", "cold"], "genre": "a"})
    run = Deployment.fit(past, tmp_path, destination_features=described, periods=3, epochs=1)
    times = run.explain("u7", "cold", 50)["last_time"].dropna().tolist()
    assert times and set(times) <= set(past["time"].tolist())
