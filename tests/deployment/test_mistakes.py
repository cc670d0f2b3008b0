"""Ordinary mistakes of an operator, made from the shell on the invented files in `mistakes/`."""

import shlex
from pathlib import Path

import pandas as pd
import pytest

from tests.cli.support import run as command
from tests.deployment.support import contents, history_of, rows_of
from tgplug import Deployment
from tgplug.errors import DataError

FILES = Path(__file__).parent / "mistakes"
RULE = "--model recency"
QUICK = "--epochs 1 --periods 4 --set steps=1"


@pytest.fixture
def shell(capsys, tmp_path, monkeypatch):
    """Runs a command on the folder `run`. One that is `refused` must change nothing."""
    monkeypatch.chdir(FILES)
    folder = tmp_path / "run"

    def run(line, *, refused=False):
        words = [folder if word == "run" else word for word in shlex.split(line)]
        before = folder.exists() and contents(folder)
        result = command(capsys, *words, code=2 if refused else 0)
        assert not refused or before == (folder.exists() and contents(folder))
        return result

    run.open = lambda: Deployment.open(folder)
    return run


def rows_in(*names):
    return rows_of(pd.concat(pd.read_csv(FILES / name, parse_dates=["time"]) for name in names))


def test_another_stores_file_joins_at_its_own_times(shell, tmp_path):
    shell(f"fit shop.csv --out run {RULE}")
    shell("update run next.csv")
    result = shell("update run next_other_store.csv")
    assert (result["new_events"], result["late"]) == (80, 76)
    assert history_of(shell.open()) == rows_in("shop.csv", "next.csv", "next_other_store.csv")

    in_order = Deployment.fit("shop.csv", tmp_path / "in order", model="recency")
    in_order.update(pd.concat(map(pd.read_csv, ("next.csv", "next_other_store.csv"))))
    pd.testing.assert_frame_equal(shell.open().recommend(k=60), in_order.recommend(k=60))


def test_clamped_rows_are_known_when_they_come_again(shell):
    shell(f"fit shop.csv --out run {RULE}")
    shell("update run later.csv")
    assert shell("update run next.csv --late clamp")["before"] == {}
    for late in ("clamp", "merge"):
        result = shell(f"update run next_and_later.csv --late {late}")
        assert (result["events"], result["already_learned"]) == (760, True)
    assert len(shell("status run")["updates"]) == 2


@pytest.mark.parametrize("late", ["merge", "refuse"])
def test_the_same_rows_in_another_order_change_nothing(shell, late):
    shell(f"fit shop.csv --out run {RULE} --set late={late}")
    shell("update run baskets.csv")
    result = shell("update run baskets_reordered.csv")
    assert (result["already_learned"], result["events"], result["version"]) == (True, 680, 2)


def test_a_retried_file_does_not_bring_a_forgotten_user_back(shell):
    shell(f"fit dated.csv --out run {RULE}")
    shell("update run dated_next.csv")
    left = shell("forget run --source u1")["events"]
    before = contents(shell.open().folder)
    result = shell("update run dated_next.csv")
    assert (result["events"], result["forgotten"], result["already_learned"]) == (left, 8, True)
    assert shell("forget run --source u1")["removed"] == 0
    assert contents(shell.open().folder) == before


def test_attributes_and_a_refit_do_not_bring_a_forgotten_user_back(shell):
    shell(f"fit shop.csv --out run --source-features customers.csv {QUICK}")
    shell("forget run --source u7")
    again = shell("update run --source-features customers.csv")
    assert (again["forgotten"], again["version"]) == (1, 1)
    before = shell.open().load_wrapper().model.node_attributes.snapshot()["tokens"]
    shell("refit run")
    assert shell("recommend run --source u7")["unknown_sources"] == ["u7"]
    assert shell.open().load_wrapper().model.node_attributes.snapshot()["tokens"].equal(before)


def test_swapped_columns_are_refused(shell):
    shell(f"fit shop.csv --out run {RULE}")
    assert "--as-written" in shell("update run next_swapped.csv", refused=True)
    assert shell("update run next_swapped.csv --as-written --dry-run")["new_events"] == 80
    shell("update run next_swapped.csv --src item --dst user")
    assert history_of(shell.open()) == rows_in("shop.csv", "next.csv")


def test_a_new_fit_is_a_version_that_keeps_what_was_decided(shell):
    shell(f"fit shop.csv --out run --seed 3 {QUICK}")
    shell("update run next.csv")
    shell("configure run late=drop keep=10")
    shell("retire run p3")
    left = shell("forget run --source u7")["events"]
    shell(f"fit shop.csv --out run --overwrite --source-features customers.csv {QUICK}")
    status = shell("status run")
    assert (status["version"], status["keep"], len(status["updates"])) == (5, 10, 1)
    assert (status["settings"]["late"], status["settings"]["seed"]) == ("drop", 3)
    answer = shell("recommend run --source u7 -k 99")
    assert answer["unknown_sources"] == ["u7"]
    assert "p3" not in {row["destination"] for row in answer["recommendations"]}
    assert shell("update run next.csv")["new_events"] > 0
    assert shell("rollback run --to 4")["events"] == left


def test_member_41_is_not_title_41(shell):
    shell(f"fit members.csv --out run --src member --dst title {RULE}")
    shell("update run members_next.csv")
    assert shell("forget run --source 41")["removed"] == 3


def test_numbers_at_both_ends_are_asked_about(shell):
    fit = f"fit members_overlap.csv --out run --src member --dst title {RULE}"
    assert "--bipartite" in shell(fit, refused=True)
    shell(f"{fit} --bipartite")
    assert shell("forget run --source 7")["removed"] == 14


def test_a_stray_row_days_ahead_is_refused(shell):
    shell(f"fit shop.csv --out run {RULE}")
    assert "line 81" in shell("update run next_one_ahead.csv", refused=True)
    shell("update run next_one_ahead.csv --allow-time-jump")
    assert shell("update run later.csv")["new_events"] == 80


def test_corrected_weights_replace_or_are_refused(shell):
    shell(f"fit rated.csv --out run --weight rating --features none {RULE}")
    shell("update run rated_next.csv")
    assert "--replace" in shell("update run rated_next_corrected.csv", refused=True)
    result = shell("update run rated_next_corrected.csv --replace")
    assert (result["replaced"], result["new_events"], result["events"]) == (40, 40, 680)
    assert (shell.open().load_wrapper().model.history.weight < 0).sum() == 40
    assert shell("update run rated_next_corrected.csv --replace")["version"] == 3


@pytest.mark.parametrize(("choice", "events", "later"), [("drop", 300, 0), ("keep", 600, 1)])
def test_a_placeholder_is_dropped_or_kept_for_good(shell, choice, events, later):
    assert "--placeholders drop" in shell(f"fit guests.csv --out run {RULE}", refused=True)
    assert shell(f"fit guests.csv --out run {RULE} --placeholders {choice}")["events"] == events
    one = pd.DataFrame({"user": ["guest"], "item": ["p1"], "time": ["2024-03-11 09:00:00"]})
    assert shell.open().update(one)["new_events"] == later


@pytest.mark.parametrize("files", [("zeros", "zeros_next"), ("zeros_next", "zeros")])
def test_ids_that_lost_their_zeros_are_refused(shell, files):
    shell(f"fit {files[0]}.csv --out run {RULE}")
    assert "leading zeros" in shell(f"update run {files[1]}.csv", refused=True)
    assert shell(f"update run {files[1]}.csv --as-written")["events"] == 84


def test_times_without_a_zone_after_times_with_one_are_refused(shell):
    shell(f"fit zoned.csv --out run {RULE}")
    assert "--timezone" in shell("update run zoned_next_naive.csv", refused=True)
    shell("update run zoned_next_naive.csv --timezone Europe/Berlin")
    assert shell("observe run zoned_later.csv")["late"] == 0
    gaps = shell.open().load_wrapper().model.history["t"][-9:].diff()
    assert gaps.tolist() == [600] * 4 + [1800] + [600] * 3


def test_zones_that_begin_later_count_too(shell):
    shell(f"fit zoned_next_naive.csv --out run {RULE}")
    assert "--timezone stated" in shell("update run zoned_later.csv", refused=True)
    shell("update run zoned_later.csv --timezone stated")
    assert "--timezone" in shell("update run zoned_next_naive.csv", refused=True)


def test_a_forgotten_id_stays_out_without_its_zeros(shell):
    shell(f"fit zeros.csv --out run {RULE}")
    shell("forget run --source 00001")
    ones = (pd.read_csv(FILES / "zeros_next.csv")["user"] == 1).sum()
    assert shell("update run zeros_next.csv --as-written")["forgotten"] == ones > 0


def test_times_in_utc_may_follow_times_that_were_taken_as_utc(shell):
    shell(f"fit shop.csv --out run {RULE}")
    table = pd.read_csv(FILES / "next.csv", parse_dates=["time"])
    with pytest.raises(DataError, match="taken as UTC"):
        shell.open().update(table.assign(time=table["time"].dt.tz_localize("America/Lima")))
    assert shell.open().update(table.assign(time=table["time"].dt.tz_localize("UTC")))["late"] == 0


@pytest.mark.parametrize("name", ["Walk-in customer", "(not set)", "till-4"])
def test_a_crowd_is_no_customer_whatever_it_is_called(tmp_path, name):
    table = pd.read_csv(FILES / "guests.csv").replace("guest", name)
    with pytest.raises(DataError, match="--placeholders drop"):
        Deployment.fit(table, tmp_path, model="recency")


def test_one_early_row_of_a_placeholder_decides_nothing(tmp_path):
    table = pd.read_csv(FILES / "guests.csv")
    run = Deployment.fit(table[:200].drop_duplicates("user"), tmp_path, model="recency")
    with pytest.raises(DataError, match="--placeholders drop"):
        run.update(table[200:400])
    run.update(table[200:400], placeholders="keep")
    assert run.update(table[400:])["new_events"] == 200


def test_another_stores_rows_that_a_correction_replaced_can_come_back(shell):
    shell(f"fit shop.csv --out run {RULE}")
    shell("update run next.csv")
    shell("update run next_other_store.csv")
    assert shell("update run next.csv --replace")["replaced"] > 70
    assert "--as-written" in shell("update run next_other_store.csv", refused=True)
    shell("update run next_other_store.csv --as-written")
    assert history_of(shell.open()) == rows_in("shop.csv", "next.csv", "next_other_store.csv")
    assert shell("update run next_other_store.csv --as-written")["already_learned"]


def test_each_users_disliked_item_sinks(shell):
    dislikes = pd.read_csv(FILES / "orders_dislikes.csv").query("qty < 0")

    def ranks():
        table = shell.open().recommend(k=60)
        table["rank"] = table.groupby("source").cumcount()
        pairs = zip(dislikes["user"], dislikes["item"], strict=True)
        return table.set_index(["source", "destination"])["rank"].loc[list(pairs)]

    shell("fit orders_with_dislikes.csv --out run --weight qty --periods 5 --epochs 2")
    before = ranks()
    shell("update run orders_dislikes.csv")
    assert before.median() < 50 and (ranks() >= before).all()
