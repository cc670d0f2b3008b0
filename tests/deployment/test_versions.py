import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.deployment.support import DAYS, PAST, QUICK, answers, contents
from tests.zoo import assert_same, everything
from tgplug import OnlineMetaWrapper
from tgplug.deployment import Deployment
from tgplug.errors import CheckpointError, DataError, LateEventError, SettingError
from tgplug.io import read_events
from tgplug.storage import Store

FORMAT1 = Path(__file__).parent / "format1"
ANN = "user-01"


def test_rollback_gives_back_every_bit_and_the_day_can_come_again(run):
    run.update(DAYS[0])
    before, state = answers(run), everything(run.load_wrapper().model)
    run.update(DAYS[1])
    after = answers(run)
    assert run.rollback() == {"version": 2, "events": 240, "undone": [3]}
    assert answers(run) == before != after
    assert_same(everything(run.load_wrapper().model), state)
    assert len((run.folder / "log.jsonl").read_text().splitlines()) == 1
    assert run.update(DAYS[1])["version"] == 4 and answers(run) == after
    assert run.rollback(to=1)["undone"] == [2, 4]
    with pytest.raises(CheckpointError, match="no version before 1"):
        run.rollback()


def test_settings_change_as_a_version(rule):
    assert rule.configure(late="clamp", keep=2)["settings"]["late"] == "clamp"
    assert Deployment.open(rule.folder).update(PAST[:5].assign(user="new"))["late"] == 5
    assert [version["action"] for version in rule.status()["versions"]] == ["configure", "update"]
    rule.configure(late="refuse")
    with pytest.raises(LateEventError):
        rule.update(PAST[:5].assign(user="newer"))
    for wrong in ({"lr": -1}, {"rate": 1}, {"keep": 0}):
        with pytest.raises(SettingError):
            rule.configure(**wrong)
    assert rule.rollback()["version"] == 3 and rule.status()["settings"]["late"] == "clamp"


@pytest.mark.parametrize("model", [None, "tgn", "recency"])
def test_a_forgotten_user_is_in_no_kept_version(model, tmp_path):
    run = Deployment.fit(PAST, tmp_path, model=model, **QUICK)
    days = DAYS[0], DAYS[1][:4].assign(user=[ANN, "user-02"] * 2)  # The last wait for more.
    for day in days:
        run.update(day)
    online = run.load_wrapper()
    node = int(online.ids.encode(ANN))
    tables = [p for p in online.model.parameters() if p.dim() == 2 and len(p) == len(online.ids)]
    traces = [ANN.encode(), *(table[node].detach().numpy().tobytes() for table in tables)]
    assert len(traces) > 1 or model == "recency"
    assert all(trace in b"".join(contents(tmp_path).values()) for trace in traces)

    counts = [int((part["user"] != ANN).sum()) for part in (PAST, *days)]
    result = run.forget(sources=[ANN])
    assert result == {"version": 3, "events": sum(counts), "removed": 244 - sum(counts)}
    assert not any(trace in b"".join(contents(tmp_path).values()) for trace in traces)
    for kept in (3, 2, 1):
        assert run.rollback(to=kept)["events"] == sum(counts[:kept])
        _, tensors = Store(tmp_path).read(run.KIND)
        ends = ("/src", "/dst", "/nodes", "/rows")
        lists = [t for name, t in tensors.items() if name.endswith(ends) or "global/rows" in name]
        assert not any((nodes == node).any() for nodes in lists)
        alike = run.recommend([ANN, "stranger"], k=3)["score"].tolist()
        assert alike[:3] == pytest.approx(alike[3:], abs=1e-5)
    assert run.update(DAYS[0])["new_events"] == counts[1]
    assert not any(ANN.encode() in data for data in contents(tmp_path).values())


def test_forgetting_an_item_and_refusing_a_typo(rule):
    before = contents(rule.folder)
    with pytest.raises(DataError, match="no source 'usr-02'"):
        rule.forget(sources=[ANN, "usr-02"])
    with pytest.raises(SettingError, match="whom"):
        rule.forget()
    assert contents(rule.folder) == before
    rule.forget(destinations="i1")
    assert set(rule.recommend()["destination"]) == {f"i{n}" for n in range(8)} - {"i1"}
    assert rule.forget(sources=PAST["user"].unique())["events"] == 0
    assert rule.update(DAYS[0].assign(user="new", item="i2"))["events"] == 40


def same(run, rows):
    found = run.recommend(k=3)
    assert found[["source", "destination"]].values.tolist() == [
        [row["source"], row["destination"]] for row in rows
    ]
    assert found["score"].tolist() == pytest.approx([row["score"] for row in rows], abs=1e-3)


def test_format_1_opens_and_migrates_whole(tmp_path):
    """The folder and its answers were written by the first release, and never are again."""
    folder = shutil.copytree(FORMAT1 / "run", tmp_path / "run")
    expected, stored = json.loads((FORMAT1 / "expected.json").read_text()), contents(folder)
    run = Deployment.open(folder)
    same(run, expected["before"])
    status = run.status()
    assert (status["events"], len(status["updates"])) == (220, 2) and contents(folder) == stored
    assert status["lead"]["recency"]["margin"] is None

    meta, tensors = Store(folder).read(run.KIND)
    (folder / ".tmpAb12Cd").write_text("left by a killed save")
    assert run.update(FORMAT1 / "monday.csv")["already_learned"]
    result = run.update(FORMAT1 / "tuesday.csv")
    for name, scores in expected["update"]["before"].items():
        assert result["before"][name] == pytest.approx(scores)
    assert result.keys() >= expected["update"].keys() and result["events"] == 260
    assert Store(folder).manifest().format == 3 and not (folder / ".tmpAb12Cd").exists()

    run.rollback()
    again = Store(folder).read(run.KIND)
    assert again[0] == meta and all(torch.equal(again[1][name], t) for name, t in tensors.items())
    same(run, expected["before"])
    # That release had dropped this file whole, and noted it as learned.
    assert run.update(FORMAT1 / "dropped.csv", late="clamp")["new_events"] == 5
    assert run.forget(sources="李")["removed"] > 0
    assert not any("李".encode() in data for data in contents(folder).values())


def test_the_whole_life_cycle_runs_on_a_device(device, tmp_path):
    quick = {"periods": 2, "epochs": 0, "steps": 1, "meta_steps": 0}
    Deployment.fit(PAST, tmp_path, model="attentive", **quick)
    run = Deployment.open(tmp_path, device=device)
    assert run.update(PAST[-5:].assign(user=[ANN, *"abcd"]), late="clamp")["new_events"] > 0
    assert run.update(PAST[-9:-4].assign(user="late"), replace=True)["replaced"] > 0
    assert run.refit()["version"] == 4
    assert run.forget(sources=ANN)["removed"] > 0
    for ask in (answers, lambda one: one.similar("i1").values, lambda one: one.embeddings().values):
        there, here = (np.array(ask(one))[:, -1] for one in (run, Deployment.open(tmp_path)))
        assert there.astype(float) == pytest.approx(here.astype(float), abs=1e-4)


def test_a_wrapper_saved_into_the_folder_is_a_version(rule, tmp_path):
    old = Deployment(shutil.copytree(FORMAT1 / "run", tmp_path / "old"))
    for run in (rule, old):
        online = run.load_wrapper()
        online.lr = 0.5
        online.save(run.folder)
        assert run.configure(steps=1)["settings"]["lr"] == 0.5
        assert run.rollback()["version"] == 2
        assert run.rollback()["version"] == 1 and run.status()["settings"]["lr"] != 0.5


def test_no_saved_wrapper_brings_a_forgotten_user_back(rule):
    stale = rule.load_wrapper()
    rule.forget(sources=ANN)
    before = contents(rule.folder)
    with pytest.raises(CheckpointError, match="has forgotten ids"):
        stale.save(rule.folder)
    assert contents(rule.folder) == before
    online = OnlineMetaWrapper.load(rule.folder, stale.model)
    events, online.ids = read_events(DAYS[0], ids=online.ids)
    online.update(events)
    online.save(rule.folder)
    assert rule.version == 2 and rule.recommend(ANN).attrs["unknown_sources"] == [ANN]
