"""Ordinary mistakes with a classifier's tables give the right result, or change nothing."""

from pathlib import Path

import pandas as pd
import pytest

from tests.cli.support import run
from tests.continual.graphs import catalogue
from tests.continual.support import few_inner_steps
from tgplug import ClassifierDeployment

pytestmark = pytest.mark.filterwarnings("ignore::tgplug.continual.WeakClassifierWarning")
FILES = Path(__file__).parent / "mistakes"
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


def accuracy_on_the_unlabelled(deployed):
    rest = ITEMS[~LABELLED]
    return (deployed.predict(rest["item"])["label"].to_numpy() == rest["shelf"].to_numpy()).mean()


@pytest.mark.parametrize("blank", [None, "to do"])
def test_an_attribute_of_labelled_nodes_alone_flatters_no_report(tmp_path, blank):
    aisles = ITEMS[["item"]].assign(aisle=ITEMS["aisle"].where(LABELLED, blank))
    deployed = ClassifierDeployment.fit(ORDERS, ITEMS[:400], tmp_path, attributes=aisles)
    added = deployed.update(labels=ITEMS[400:500])
    truth = accuracy_on_the_unlabelled(deployed)
    assert 0.6 < truth < 0.8 and added["report"]["lacking"] == {"aisle": 1}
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
