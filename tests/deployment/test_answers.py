import numpy as np
import pandas as pd
import pytest

from tests.deployment.support import PAST
from tgplug.deployment import Deployment
from tgplug.errors import DataError, ModelError, SettingError

ANN, BO = "user-01", "user-02"


def lists(table):
    return table.groupby("source", sort=False)["destination"].agg(list).to_dict()


def test_recommendations_are_the_wrappers_in_the_users_ids(run):
    table, online = run.recommend([BO, "stranger", ANN], k=3), run.load_wrapper()
    best, scores = online.recommend(online.ids.encode([BO, "?", ANN], allow_unknown=True), 3)
    assert list(table.columns) == ["source", "destination", "score"]
    assert list(lists(table).values()) == online.ids.decode(best)
    assert table["score"].tolist() == pytest.approx(scores.flatten().tolist(), abs=1e-5)
    assert table.attrs["unknown_sources"] == ["stranger"]
    assert len(run.recommend(ANN, k=99)) == 8 and len(run.recommend(k=1)) == 12
    assert list(run.recommend([]).columns) == list(table.columns)


@pytest.mark.parametrize("kind", [list, tuple, set, iter, np.array, pd.Series, pd.Index])
def test_an_unknown_candidate_is_never_recommended(rule, kind):
    table = rule.recommend(kind([ANN]), among=kind(["new", "i1", "newer", "i1"]))
    assert lists(table) == {ANN: ["i1"]}
    assert sorted(table.attrs["unknown_ids"]) == ["new", "newer"]


def test_each_source_may_have_its_own_candidates(rule):
    expected = {ANN: ["i1", "i5"], BO: ["i7"]}
    among = [["i5", "i1"], [], ["i7"]]
    assert lists(rule.recommend([ANN, "user-03", BO], among=among)) == expected
    assert lists(rule.recommend(among={ANN: among[0], BO: "i7"})) == expected
    assert rule.recommend(ANN, among=[]).empty and rule.recommend(ANN, among=iter([])).empty
    with pytest.raises(SettingError, match="3 lists for 2 sources"):
        rule.recommend([ANN, BO], among=among)
    with pytest.raises(SettingError, match="no list for the source 'user-02'"):
        rule.recommend([ANN, BO], among={ANN: ["i1"]})
    with pytest.raises(SettingError, match="not a table"):
        rule.recommend(ANN, among=PAST)
    with pytest.warns(UserWarning, match="all are sources"):
        rule.recommend(ANN, among=[ANN, BO])


def test_users_and_items_with_equal_numbers_stay_apart(tmp_path):
    table = pd.DataFrame({"user": [1, 2, 3, 1], "item": [3, 1, 2, 1], "time": [1, 2, 3, 4]})
    run = Deployment.fit(table, tmp_path, model="recency")
    assert lists(run.recommend([1.0], among=[1, 3], exclude_seen=False)) == {"1": ["1", "3"]}
    assert lists(run.recommend(np.int64(1), exclude_seen=True)) == {"1": ["2"]}
    with pytest.raises(DataError, match="holds nan"):
        run.recommend([1, np.nan])


def test_in_one_id_space_nobody_gets_themselves(tmp_path):
    table = pd.DataFrame({"src": [*"abca"], "dst": [*"bcaa"], "time": [1, 2, 3, 4]})
    run = Deployment.fit(table, tmp_path, model="recency", bipartite=False)
    assert lists(run.recommend("a", k=2)) == {"a": ["b", "c"]}
    assert lists(run.recommend("b", among=["b", "c"])) == {"b": ["c"]}


def test_similar_items_are_the_closest_exported_embeddings(run):
    z = run.embeddings()
    assert sorted(z.index) == [f"i{n}" for n in range(8)] and z.index.name == "destination"
    unit = z.div(np.linalg.norm(z, axis=1), axis=0)
    cosine = (unit @ unit.loc["i3"]).drop("i3").nlargest(2)
    table = run.similar("i3", k=2)
    assert table["similar"].tolist() == cosine.index.tolist()
    assert table["score"].tolist() == pytest.approx(cosine.tolist(), abs=1e-5)
    assert run.similar(ANN, role="source", among=[BO, ANN, "?"])["similar"].tolist() == [BO]
    assert run.embeddings([BO, ANN], role="source").index.tolist() == [BO, ANN]
    assert run.similar("i3", among=[]).empty and run.similar([]).empty


def test_what_has_no_embedding_is_named(run, rule):
    with pytest.raises(DataError, match=r"no destination 'user-01'\. There is a source"):
        run.similar(ANN)
    with pytest.raises(ModelError, match="embeddings"):
        rule.embeddings()
