import json
import os
import shutil

import pytest

from tests.cli.killer import interrupt_each_change
from tests.cli.support import run, write_events
from tests.user_models import stream
from tgplug import Deployment
from tgplug.cli import app
from tgplug.storage import Store

EVENTS = stream(300, ties=False)


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fitted")
    file = write_events(folder / "past.csv", EVENTS[:200])
    arguments = ["fit", file, "--out", folder / "run", "--periods", 4, "--model", "attentive"]
    arguments += ["--set", "steps=4", "--set", "meta_steps=1", "--epochs", 2]
    app(list(map(str, arguments)), standalone_mode=False)
    return folder / "run"


@pytest.fixture
def folder(fitted, tmp_path):
    return shutil.copytree(fitted, tmp_path / "run")


def log(folder):
    return [json.loads(line) for line in (folder / "log.jsonl").read_text().splitlines()]


def test_update_logs_first_and_learns_a_file_once(capsys, folder, tmp_path):
    file = write_events(tmp_path / "monday.csv", EVENTS[200:], user="new{}")
    assert run(capsys, "update", folder, file)["events"] == 300
    again = run(capsys, "update", folder, shutil.copy(file, tmp_path / "copy.csv"))
    assert (again["events"], again["already_learned"]) == (300, True)
    (entry,) = log(folder)
    assert list(entry["before"]) == ["model", "recency", "popularity"]
    # All sources are new, so recency could beat popularity only by having seen the file.
    assert entry["before"]["recency"] == entry["before"]["popularity"]
    quiet_day = write_events(tmp_path / "sunday.csv", EVENTS[:0])
    assert run(capsys, "update", folder, quiet_day)["events"] == 300


def test_late_events_are_refused_if_told(capsys, folder, tmp_path):
    file = write_events(tmp_path / "late.csv", EVENTS[194:250], user="new{}")
    refusal = run(capsys, "update", folder, file, "--late=refuse", code=2)
    assert "5 of the events are older" in refusal
    result = run(capsys, "update", folder, file, "--late", "drop")
    assert (result["late"], result["events"]) == (5, 251)


def shop(path, *rows, header="user,item,date,price"):
    path.write_text("\n".join([header, *rows]))
    return path


PAST = "a,x,2024-01-01,1", "b,y,2024-01-02,1", "a,x,2024-01-03,1", "b,x,2024-01-03,1"


@pytest.fixture
def dated(capsys, tmp_path):
    file = shop(tmp_path / "past.csv", *PAST)
    run(capsys, "fit", file, "--out", tmp_path / "dated", "--model", "recency", "--periods", 2)
    return tmp_path / "dated"


@pytest.mark.parametrize(("late", "expected"), [("drop", (2, 2, 3)), ("clamp", (1, 3, 4))])
def test_an_overlapping_export_is_not_learned_twice(capsys, dated, tmp_path, late, expected):
    straggler, twin, dearer = "c,y,2024-01-02,1", PAST[2], "b,x,2024-01-03,2"
    file = shop(tmp_path / "new.csv", *PAST[1:], straggler, twin, dearer, "a,y,2024-01-04,1")
    result = run(capsys, "update", dated, file, "--late", late)
    assert (result["late"], result["known"], result["new_events"]) == expected


def test_one_row_that_is_sent_again_is_known(capsys, dated, tmp_path):
    result = run(capsys, "update", dated, shop(tmp_path / "new.csv", PAST[3]), "--late", "drop")
    assert (result["known"], result["events"]) == (1, 4)


def test_update_explains_in_the_files_own_terms(capsys, dated, tmp_path):
    late = run(
        capsys,
        "update",
        dated,
        shop(tmp_path / "new.csv", "c,y,2024-01-02,1"),
        "--late=refuse",
        code=2,
    )
    assert "start at 2024-01-02 00:00:00 UTC, and it has reached 2024-01-03" in late
    for header, lacking in (("user,item,date,w", "feature"), ("who,item,date,price", "source")):
        file = shop(tmp_path / "new.csv", "a,x,2024-01-05,1", header=header)
        message = run(capsys, "update", dated, file, code=2)
        assert f"earlier events had the {lacking} column" in message and "(--" not in message


def test_python_opens_the_folder_and_hands_it_back(capsys, folder, tmp_path):
    online = Deployment.open(folder).load_wrapper()
    best, _ = online.recommend(online.ids.encode(["u3"]), k=2)
    rows = run(capsys, "recommend", folder, "--source", "u3", "-k", 2)["recommendations"]
    assert online.ids.decode(best) == [[row["destination"] for row in rows]]
    online.save(folder)
    file = write_events(tmp_path / "monday.csv", EVENTS[200:])
    assert run(capsys, "update", folder, file)["events"] == 300


def test_fit_does_not_overwrite_unless_told(capsys, folder, tmp_path):
    fit = "fit", write_events(tmp_path / "all.csv", EVENTS), "--out", folder, "--model", "recency"
    assert "--overwrite" in run(capsys, *fit, code=2)
    assert run(capsys, *fit, "--overwrite")["events"] == 300
    assert "holds no checkpoint" in run(capsys, "recommend", tmp_path, code=2)


def test_recommend_speaks_the_users_ids(capsys, folder):
    result = run(capsys, "recommend", folder, "--source", "u3", "--source", "stranger", "-k", 2)
    rows = result["recommendations"]
    assert [row["source"] for row in rows] == ["u3", "u3", "stranger", "stranger"]
    assert rows[0]["destination"] == "016" and rows[0]["score"] >= rows[1]["score"]
    assert result["unknown_sources"] == ["stranger"]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_killed_or_concurrent_change_leaves_a_whole_state(tmp_path):
    events = EVENTS[200:].clone()
    events.t[:] = events.t[0]  # So that the two files may come in either order.
    files = [write_events(tmp_path / f"{i}.csv", events[50 * i : 50 * i + 50]) for i in (0, 1)]
    # A rule, since a fork of a process that has used a GPU cannot run autograd.
    folder = tmp_path / "run"
    Deployment.fit(write_events(tmp_path / "past.csv", EVENTS[:200]), folder, model="recency")
    interrupt_each_change(folder, *files)

    def state(path):
        meta, _ = Store(path).read("OnlineMetaWrapper")
        return [version.files for version in Store(path).manifest().versions], meta["notes"][
            "learned"
        ]

    def names(path):
        return {file.name for file in path.iterdir()} - {"lines"}

    updated = tmp_path / "whole-update"
    for command, before in (("update", folder), ("rollback", updated), ("forget", updated)):
        old, new = state(before), state(tmp_path / f"whole-{command}")
        killed = [state(path) for path in tmp_path.glob(f"killed-{command}-*")]
        assert old != new and old in killed and new in killed
        assert all(one in (old, new) for one in killed)
    for path in tmp_path.glob("again-*"):
        assert (state(path), names(path), len(log(path))) == (state(updated), names(updated), 1)
    assert sorted(entry["file"] for entry in log(tmp_path / "both")) == ["0.csv", "1.csv"]
