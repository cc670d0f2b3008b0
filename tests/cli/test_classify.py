import json
import sys

import pandas as pd
import pytest

from tests.continual.graphs import SHELVES, shop
from tests.continual.support import few_inner_steps
from tgplug.cli import main
from tgplug.deployment import ClassifierDeployment
from tgplug.errors import DataError

EVENTS, LABELS = shop()
KNOWN = LABELS[~LABELS["item"].str.endswith(("8", "9"))]
FIT = ["classify", "fit", "first.csv", "--labels", "old.csv", "--out", "run"]


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    """Returns a command's JSON, or its error."""
    monkeypatch.chdir(tmp_path)
    tables = {"first": EVENTS[40:], "earlier": EVENTS[:60], "old": KNOWN[:16], "new": KNOWN[16:]}
    for name, table in tables.items():
        table.to_csv(f"{name}.csv", index=False)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["tgplug", *arguments, "--json"])
        with pytest.raises(SystemExit) as stop:
            main()
        out, err = capsys.readouterr()
        assert stop.value.code == (0 if out else 2)
        return json.loads(out) if out else err

    return run


def test_the_life_cycle(run):
    assert run(*FIT)["classes"] == ["kitchen", "office"]
    assert "already holds" in run(*FIT)
    assert run("status", "run", "--plot", "lead.png")["lead"] == {}
    added = run("classify", "update", "run", "earlier.csv")
    assert (added["new_events"], added["events"], added["version"]) == (40, 160, 2)
    assert run("classify", "update", "run", "--labels", "new.csv", "--dry-run")["version"] == 2
    assert run("classify", "update", "run", "--labels", "new.csv")["classes"] == SHELVES
    again = run("classify", "update", "run", "earlier.csv", "--labels", "old.csv")
    assert (again["new_events"], again["new_labels"], again["version"]) == (0, 0, 3)
    rows = run("classify", "predict", "run", "--out", "labels.csv")["predictions"]
    expected = {f"{shelf}{n}": shelf for shelf in SHELVES for n in (8, 9)}
    assert {row["node"]: row["label"] for row in rows} == expected
    assert (
        all(0.5 < row["probability"] <= 1 for row in rows) and len(pd.read_csv("labels.csv")) == 8
    )
    assert set(run("status", "run", "--plot", "lead.png")["lead"]) == {"majority", "vote"}
    assert run("rollback", "run")["events"] == 160
    (row,) = run("classify", "predict", "run", "--node", "toys9")["predictions"]
    assert row["label"] in ("kitchen", "office")
    assert "no destination 'nobody'" in run("classify", "predict", "run", "--node", "nobody")


@few_inner_steps()
def test_a_contradiction_names_the_id_and_can_be_meant(run):
    run(*FIT, "--set", "balance=0")
    assert run("status", "run")["settings"]["balance"] == 0
    pd.DataFrame({"item": ["office1"], "shelf": ["attic"]}).to_csv("fix.csv", index=False)
    fix = "classify", "update", "run", "--labels", "fix.csv"
    assert "'office1' was labelled 'office' before" in run(*fix)
    fixed = run(*fix, "--relabel")
    assert fixed["labels"] == 16 and fixed["classes"][-1] == "attic"
    assert "nothing to add" in run("classify", "update", "run")


@few_inner_steps()
def test_forget_leaves_no_id_event_or_label_in_any_version(run, tmp_path):
    run(*FIT)
    run("classify", "update", "run", "earlier.csv")
    assert run("forget", "run", "--destination", "office1")["removed"] == 4
    assert not any(
        b"office1" in f.read_bytes() for f in (tmp_path / "run").rglob("*") if f.is_file()
    )
    run("rollback", "run")
    state = ClassifierDeployment("run")._load()[1]
    assert len(state.labels) == len(state.learner._state["labels/y"]) == 15
    assert len(run("classify", "predict", "run")["predictions"]) == 24


@pytest.mark.parametrize("strategy", ["evidence", "analytic", "rebalanced", "er-gnn", "vote"])
@few_inner_steps()
def test_it_goes_on_after_a_source_and_a_whole_class_are_forgotten(run, strategy):
    run(*FIT, "--strategy", strategy)
    gone = KNOWN["item"][KNOWN["shelf"] == "office"].tolist()
    left = EVENTS[40:][~EVENTS["item"][40:].isin(gone) & (EVENTS["user"][40:] != "u0")]
    flags = [f"--destination={item}" for item in gone]
    assert run("forget", "run", "--source", "u0", *flags)["events"] == len(left)
    assert run("forget", "run", "--source", "u0")["removed"] == 0
    assert run("classify", "update", "run", "--labels", "new.csv")["labels"] == 24
    rows = run("classify", "predict", "run")["predictions"]
    assert len(rows) == 8 and all(0 < row["probability"] <= 1 for row in rows)


@few_inner_steps()
def test_forget_erases_what_triads_say_about_a_node(tmp_path):
    pairs = [(f"n{a}", f"n{(a + step) % 12}") for a in range(12) for step in (2, 4)]
    events = pd.DataFrame(pairs, columns=["src", "dst"]).assign(time=range(24))
    labels = pd.DataFrame({"id": [f"n{n}" for n in range(12)], "kind": ["even", "odd"] * 6})
    run = ClassifierDeployment.fit(events, labels, tmp_path, strategy="otgnet", epochs=1)
    state = run._load()[1]
    node = state.learner._state["triads/ends"][0, 0]
    run.forget(sources=state.ids.decode([int(node)]))
    ends = run._load()[1].learner._state["triads/ends"]
    assert len(ends) and node not in ends


@few_inner_steps()
def test_configure_changes_only_how_many_versions_are_kept(run):
    run(*FIT)
    before = run("classify", "predict", "run")
    for name in ("balance", "lr", "self"):
        assert f"To change {name}, fit again" in run("configure", "run", "keep=3", f"{name}=0")
    assert "keep must be" in run("configure", "run", "keep=0")
    assert run("configure", "run", "keep=2")["version"] == 2
    assert run("classify", "predict", "run") == before | {"version": 2}
    run("classify", "update", "run", "earlier.csv")
    assert [one["action"] for one in run("status", "run")["versions"]] == ["configure", "update"]


def test_attributes_classify_an_item_without_events_and_the_label_is_not_one(tmp_path):
    items = KNOWN.assign(material=KNOWN["shelf"].map(dict(zip(SHELVES, "wxyz", strict=True))))
    with pytest.warns(UserWarning, match="'shelf' is the label"):
        run = ClassifierDeployment.fit(EVENTS, items, tmp_path, attributes=items)
    run.update(attributes=pd.DataFrame({"item": ["hose", "kite"], "material": ["y", "z"]}))
    found = ClassifierDeployment.open(tmp_path).predict(["hose", "kite"])
    assert found["label"].tolist() == ["garden", "toys"]
    with pytest.raises(DataError, match="without such attributes"):
        run.update(attributes={"source": pd.DataFrame({"user": ["u1"], "age": [3]})})


def test_labels_with_times(tmp_path):
    rows = [
        (f"u{user}", day, "away" if (user % 2) == (day > 200) else "here")
        for user in range(40)
        for day in range(50, 400, 25)
    ]
    states = pd.DataFrame(rows, columns=["user", "time", "state"])
    run = ClassifierDeployment.fit(EVENTS, states, tmp_path)
    assert run.predict(["u0", "u0"], t=[130, 330])["label"].tolist() == ["away", "here"]
    assert run.predict().empty
    with pytest.raises(DataError, match="not a time"):
        run.predict("u0", t="soon")
