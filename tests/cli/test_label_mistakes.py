"""Ordinary mistakes with a classifier's tables give the right result, or change nothing."""

from pathlib import Path

import pandas as pd
import pytest
import torch

from tests.cli.support import run
from tests.continual.graphs import catalogue
from tests.continual.support import few_inner_steps
from tgplug import ClassifierDeployment
from tgplug.continual import Strategy
from tgplug.errors import DataError, ModelError

pytestmark = pytest.mark.filterwarnings("ignore::tgplug.continual.WeakClassifierWarning")
FILES = Path(__file__).parents[1] / "deployment" / "mistakes"
SHOP = FILES / "shop.csv"
ORDERS, ITEMS = catalogue()
LABELLED = ITEMS.index < 500


@pytest.fixture
def classify(capsys, tmp_path):
    def classify(command, *flags, labels=None, code=0):
        where = (SHOP, "--out", tmp_path) if command == "fit" else (tmp_path,)
        table = () if labels is None else ("--labels", FILES / labels)
        return run(capsys, "classify", command, *where, *table, *flags, code=code)

    with few_inner_steps():
        yield classify


def test_a_later_table_never_teaches_another_column(classify):
    classes = classify("fit", "--label", "shelf", labels="shelves.csv")["classes"]
    assert "'p0' has both the labels" in classify("update", labels="shelves_conflict.csv", code=2)
    assert "no column 'shelf'" in classify("update", labels="shelves_renamed.csv", code=2)
    added = classify("update", "--label", "shelf_name", labels="shelves_renamed.csv")
    assert (added["version"], added["new_labels"], added["classes"]) == (2, 10, classes)


@pytest.mark.parametrize("name", ["created_at", "date"])
def test_the_day_on_which_an_item_was_made_is_not_its_labels_time(classify, tmp_path, name):
    plain = classify("fit", labels="shelves_plain.csv")["report"]
    dated = pd.read_csv(FILES / "shelves_created_at.csv").rename(columns={"created_at": name})
    fitted = ClassifierDeployment.fit(SHOP, dated, tmp_path / "dated")
    assert fitted.summary()["report"] == plain and plain["accuracy"] == 1
    assert fitted.predict().to_dict("records") == classify("predict")["predictions"]
    assert fitted.update(labels=dated.assign(**{name: "2024-04-01"}))["new_labels"] == 0


def test_not_available_is_no_class(classify):
    assert classify("fit", labels="shelves_na.csv")["classes"] == ["books", "tea", "tools", "toys"]
    assert len(classify("predict")["predictions"]) == 40


def test_an_unknown_id_does_not_fail_the_others(classify, tmp_path):
    classify("fit", "--label", "shelf", labels="shelves.csv")
    found = classify("predict", "--node", "brand-new", "--node", "p0", "--out", tmp_path / "p.csv")
    assert [row["label"] for row in found["predictions"]] == [None, "tea"]
    assert found["unknown"] == ["brand-new"]
    assert pd.read_csv(tmp_path / "p.csv")["probability"].isna().tolist() == [True, False]
    opened = ClassifierDeployment.open(tmp_path)
    timed = opened.predict(["brand-new", "p0"], t=["2024-01-01", "2025-01-01"])
    assert timed["probability"][1] == pytest.approx(found["predictions"][1]["probability"], abs=0.1)


def test_late_repeated_and_corrected_events_leave_the_history_of_one_clean_table(
    classify, tmp_path
):
    classify("fit", labels="shelves_plain.csv")
    today = pd.read_csv(FILES / "next.csv")
    corrected = today.drop(index=[20, 30]).replace({"item": {today["item"][10]: "p1"}})
    corrected.to_csv(tmp_path / "corrected.csv", index=False)
    for name in ("later.csv", "next.csv"):
        assert classify("update", FILES / name)["new_events"] == 80
    assert classify("update", FILES / "next_and_later.csv")["version"] == 3
    assert "--replace" in classify("update", tmp_path / "corrected.csv", code=2)
    assert classify("update", tmp_path / "corrected.csv", "--replace")["events"] == 758
    assert classify("update", FILES / "next.csv")["events"] == 758
    assert "--as-written" in classify("update", FILES / "next_swapped.csv", code=2)
    deployed = ClassifierDeployment.open(tmp_path)
    assert deployed.update(corrected.drop(index=40), replace=True)["events"] == 757
    assert deployed.update(corrected)["events"] == 757
    assert deployed.update(corrected[:0])["new_events"] == 0
    deployed.refit()
    whole = pd.concat(
        [pd.read_csv(SHOP), corrected.drop(index=40), pd.read_csv(FILES / "later.csv")]
    )
    clean = ClassifierDeployment.fit(whole, FILES / "shelves_plain.csv", tmp_path / "clean")
    pd.testing.assert_frame_equal(deployed.predict(), clean.predict())


def test_a_new_fit_can_be_undone_and_brings_no_forgotten_node_back(classify, capsys, tmp_path):
    tables = "--label", "shelf", "--attributes", FILES / "shelves.csv", "--attribute-columns=maker"
    chosen = "--strategy=analytic", "--set=hops=1", "--keep=9", "--seed=3"
    classify("fit", *tables, *chosen, labels="shelves.csv")
    classify("update", FILES / "next.csv")
    removed = run(capsys, "forget", tmp_path, "--destination", "p1")["removed"]
    assert removed > run(capsys, "forget", tmp_path, "--destination", "p1")["removed"] == 0
    again = classify("update", SHOP, *tables[:4], labels="shelves.csv")
    assert (again["version"], again["labels"]) == (2, 39) and again["forgotten"] > 2
    assert run(capsys, "refit", tmp_path)["version"] == 3
    before = classify("predict", "--node", "p0", "--node", "p1")
    assert (
        classify("fit", *tables, "--overwrite", "--set", "ridge=2", labels="shelves.csv")["labels"]
        == 39
    )
    assert classify("predict", "--node", "p0", "--node", "p1")["unknown"] == ["p1"]
    status = run(capsys, "status", tmp_path)
    assert (status["version"], status["keep"], len(status["updates"])) == (4, 9, 1)
    assert (status["settings"]["hops"], status["settings"]["ridge"]) == (1, 2)
    assert ClassifierDeployment(tmp_path)._load()[1].seed == 3
    assert ClassifierDeployment.open(tmp_path, version=2).summary()["events"] == 680 - removed
    run(capsys, "rollback", tmp_path)
    assert classify("predict", "--node", "p0", "--node", "p1") == before


def test_a_forgotten_id_does_not_return_without_its_zeros(tmp_path):
    events = pd.DataFrame(
        {"user": list("aabb"), "item": ["01", "02", "03", "04"], "time": range(4)}
    )
    labels = pd.DataFrame({"item": [1, 2, 3], "shelf": list("xxy")})
    deployed = ClassifierDeployment.fit(events, labels, tmp_path, strategy="vote")
    deployed.forget(destinations="01")
    again = deployed.update(labels=labels)
    assert (again["forgotten"], again["labels"], again["version"]) == (1, 2, 1)


def test_a_label_in_another_unit_of_time_is_refused(tmp_path):
    serial = pd.DataFrame({"item": "p0", "state": ["new", "old"], "date": [45365, 45366]})
    with pytest.raises(DataError, match=r"of 'p0', is at time 45366.*--allow-time-jump"):
        ClassifierDeployment.fit(SHOP, serial, tmp_path)
    dated = serial.assign(date=["2024-03-02", "2024-03-03"])
    deployed = ClassifierDeployment.fit(SHOP, dated, tmp_path, strategy="vote")
    with pytest.raises(DataError, match="--allow-time-jump"):
        deployed.update(labels=serial[:1].assign(date="2204-03-04"))


def test_labels_and_questions_are_in_the_zone_of_the_events(tmp_path):
    states = pd.DataFrame({"item": "p0", "state": ["new", "old"]})
    states["time"] = ["2024-03-02 09:00", "2024-03-03 09:00"]
    deployed = ClassifierDeployment.fit(SHOP, states, tmp_path, timezone="+02:00", strategy="vote")
    assert deployed.update(labels=states)["new_labels"] == 0
    in_utc = states.assign(time=["2024-03-02 07:00Z", "2024-03-03 07:00Z"])
    assert deployed.update(labels=in_utc)["new_labels"] == 0


def test_a_classifier_remembers_that_zones_have_begun_and_counts_repeats(classify, tmp_path):
    classify("fit", labels="shelves_plain.csv")
    today = pd.read_csv(FILES / "next.csv")
    deployed = ClassifierDeployment.open(tmp_path)
    deployed.update(today[:50].assign(time=today["time"] + "Z"))
    assert "--timezone" in classify("update", FILES / "next.csv", code=2)
    assert classify("update", FILES / "next.csv", "--timezone", "UTC")["known"] == 50


class LastLabels(Strategy):
    """Keeps each label under names that a built-in strategy could have used."""

    def learn(self, model, state, task):
        new = {"labels/nodes": task.nodes, "classes": task.y}
        return {
            name: torch.cat([state.get(name, rows[:0]), rows]) for name, rows in new.items()
        } | {"width": torch.zeros(task.num_classes)}

    def logits(self, model, state, nodes):
        votes = (nodes[:, None] == state["labels/nodes"]).float()
        return state["width"].repeat(len(nodes), 1).index_add(1, state["classes"], votes)


def test_an_own_strategy_without_the_hook_forgets_nothing_and_can_be_relabelled(tmp_path):
    labels = FILES / "shelves_plain.csv"
    deployed = ClassifierDeployment.fit(SHOP, labels, tmp_path, strategy=LastLabels())
    deployed.update(labels=pd.DataFrame({"item": ["p1"], "shelf": ["toys"]}), relabel=True)
    assert deployed.predict("p1")["label"].tolist() == ["toys"]
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    with pytest.raises(ModelError, match="Nothing was forgotten"):
        deployed.forget(destinations="p1")
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


def accuracy_on_the_unlabelled(deployed):
    rest = ITEMS[~LABELLED]
    return (deployed.predict(rest["item"])["label"].to_numpy() == rest["shelf"].to_numpy()).mean()


def aisles_with(*blank):
    return ITEMS[["item"]].assign(aisle=ITEMS["aisle"].where(LABELLED, pd.Series(blank * 400)))


@pytest.mark.parametrize("blank", [None, "to do"])
def test_empty_cells_are_a_gap_and_so_is_one_placeholder(tmp_path, blank):
    tables = {"attributes": aisles_with(blank, blank), "strategy": "majority"}
    deployed = ClassifierDeployment.fit(ORDERS, ITEMS[LABELLED], tmp_path, **tables)
    assert deployed.summary()["report"]["lacking"] == {"aisle": pytest.approx(1)}


def test_an_attribute_of_labelled_nodes_alone_flatters_no_report(tmp_path):
    aisles = aisles_with(None, "to do")
    deployed = ClassifierDeployment.fit(ORDERS, ITEMS[:400], tmp_path, attributes=aisles)
    added = deployed.update(labels=ITEMS[400:500])
    truth = accuracy_on_the_unlabelled(deployed)
    assert 0.6 < truth < 0.8 and added["report"]["lacking"] == {"aisle": pytest.approx(1)}
    assert added["report"]["accuracy"] == pytest.approx(truth, abs=0.1)
    assert added["before"]["model"]["accuracy"] == pytest.approx(truth, abs=0.1)
    filled = deployed.update(attributes=ITEMS[["item", "aisle"]])
    assert min(filled["report"]["accuracy"], accuracy_on_the_unlabelled(deployed)) > 0.87


def test_nodes_that_come_later_without_an_attribute_change_the_report(tmp_path):
    known = ITEMS[LABELLED]
    first = ORDERS[ORDERS["item"].isin(known["item"])]
    deployed = ClassifierDeployment.fit(first, known, tmp_path, attributes=known[["item", "aisle"]])
    assert deployed.summary()["report"]["accuracy"] > 0.87
    reported = deployed.update(ORDERS)["report"]["accuracy"]
    assert reported == pytest.approx(accuracy_on_the_unlabelled(deployed), abs=0.1)


@few_inner_steps()
def test_gaps_corrections_and_refit_on_a_device(tmp_path, device):
    known = pd.read_csv(FILES / "shelves.csv")
    tables = {"label": "shelf", "attributes": known[["item", "maker"]]}
    deployed = ClassifierDeployment.fit(SHOP, known, tmp_path, **tables, device=device)
    assert deployed.update(pd.read_csv(SHOP).drop(index=9), replace=True)["replaced"] == 1
    assert deployed.refit()["report"]["lacking"] == {"maker": 1}
    assert deployed.predict(["p0", "new"], t=2e9)["label"].isna().tolist() == [False, True]
