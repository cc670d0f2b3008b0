import pandas as pd
import pytest

from tests.cli.support import run as command
from tests.deployment.support import DAYS, PAST, QUICK, answers, contents
from tests.zoo import user_tgat
from tgplug.deployment import Deployment
from tgplug.errors import SettingError

ITEMS = pd.DataFrame({"item": [f"i{n}" for n in range(9)], "tags": ["a|b", "b", "c"] * 3})
USERS = pd.DataFrame({"user": ["user-01", "user-02", "user-03"], "town": ["zermatt", "x", "x"]})
NEW = pd.DataFrame({"item": ["like-a", "like-c"], "tags": ["a|b", "c"]})


@pytest.mark.parametrize("own", [False, True])
def test_a_described_item_is_recommended_before_its_first_event(own, tmp_path):
    model = {"model": user_tgat} if own else {}
    Deployment.fit(PAST, tmp_path, destination_features=ITEMS, prior=True, **model, **QUICK)
    run = Deployment.open(tmp_path, **model)
    assert set(run.recommend("user-01", k=99)["destination"]) == set(ITEMS["item"])
    # A new user in the same update must not get the row of a new item.
    result = run.update(DAYS[0].replace("user-05", "newcomer"), destination_features=NEW)
    assert (result["new_events"], result["described"], result["version"]) == (40, 2, 2)
    score = run.recommend("user-01", k=99).set_index("destination")["score"]
    assert len(score) == 11 and score["like-a"] != score["like-c"]

    for again in (NEW, NEW[::-1], NEW[1:], ITEMS):
        assert run.update(destination_features=again)["version"] == 2
    assert run.update(destination_features=NEW.assign(tags="c"))["version"] == 3
    assert abs(run.recommend("user-01", among="like-a")["score"][0] - score["like-a"]) > 1e-4
    run.rollback(to=1)
    assert len(run.recommend("user-01", k=99)) == 9


def test_forgetting_erases_attributes(tmp_path):
    tables = {"source_features": USERS, "destination_features": ITEMS}
    run = Deployment.fit(PAST, tmp_path, **tables, **QUICK)
    run.update(DAYS[0])
    nodes = run.load_wrapper().ids.encode(["user-01", "user-02"])
    run.forget(sources="user-01", destinations="i8")
    assert not any(b"zermatt" in data for data in contents(tmp_path).values())
    for version in (2, 1):
        run.rollback(to=version)
        owners = run.load_wrapper().model.node_attributes.tokens_of(nodes)[0]
        assert owners.tolist() == [1] and len(run.recommend("user-02", k=99)) == 8


def test_a_model_without_a_place_for_attributes_says_so(run, rule):
    with pytest.raises(SettingError, match="--destination-features"):
        run.update(DAYS[0], destination_features=ITEMS)
    with pytest.raises(SettingError, match="needs a table"):
        run.update()
    with pytest.warns(UserWarning, match="ignores attributes"):
        assert rule.update(DAYS[0], destination_features=ITEMS)["described"] == 0
    assert run.status()["version"] == 1


def test_the_commands_take_attributes_and_weights(capsys, tmp_path):
    tables = {"past": PAST.assign(liked=1), "day": DAYS[0].assign(liked=0), "items": ITEMS}
    for name, table in (tables | {"new": NEW, "users": USERS}).items():
        table.to_csv(tmp_path / name, index=False)
    folder, quick = tmp_path / "run", ["--periods=2", "--epochs=1", "--set=meta_steps=0"]
    features = "--destination-features", tmp_path / "items", "--source-features", tmp_path / "users"
    fit = "fit", tmp_path / "past", "--out", folder, "--weight", "liked", *features, *quick
    assert command(capsys, *fit)["nodes"] == 21
    before = answers(Deployment.open(folder))
    # Events of weight 0 are history, but nothing to be scored on.
    result = command(capsys, "update", folder, tmp_path / "day")
    assert (result["events"], result["before"]) == (240, {})
    assert answers(Deployment.open(folder)) != before
    result = command(capsys, "update", folder, "--destination-features", tmp_path / "new")
    assert (result["described"], result["events"]) == (2, 240)
    rows = command(capsys, "recommend", folder, "--source=user-01", "-k", 99)["recommendations"]
    assert "like-a" in {row["destination"] for row in rows}
