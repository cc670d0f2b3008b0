import shutil

import numpy as np
import pandas as pd
import pytest

from tests.deployment.support import DAYS, ORDERS, PAST, contents, history_of, orders, rows_of
from tests.zoo import assert_same, everything
from tgplug.deployment import Deployment
from tgplug.errors import DataError, EventError, LateEventError, SettingError

STRAGGLERS = orders(9, seed=5).assign(user="latecomer")


def test_dropping_a_whole_file_is_an_error_and_clamping_then_takes_it(rule):
    with pytest.raises(LateEventError, match="would leave nothing: all 9"):
        rule.update(STRAGGLERS, late="drop")
    assert rule.update(STRAGGLERS, late="clamp")["new_events"] == 9
    assert rule.update(STRAGGLERS, late="clamp")["already_learned"]


def test_rows_that_were_dropped_can_still_be_clamped(rule):
    table = pd.concat([STRAGGLERS, DAYS[0]])
    added = [rule.update(table, late=late)["new_events"] for late in ["drop"] * 2 + ["clamp"] * 2]
    assert added == [40, 0, 9, 0] and rule.status()["version"] == 3


def test_an_export_with_nothing_new_is_no_error_and_no_version(rule):
    result = rule.update(PAST[150:], late="drop")
    assert (result["already_learned"], result["events"], result["version"]) == (True, 200, 1)


@pytest.mark.parametrize("late", ["merge", "refuse", "drop", "clamp"])
@pytest.mark.parametrize("second", [slice(None), slice(None, None, -1), slice(50, None)])
def test_exports_of_one_whole_date_are_counted_once(rule, late, second):
    day = orders(144, seed=1).assign(time=pd.Timestamp("2024-01-10"))
    rule.update(day[:70], late=late)
    result = rule.update(day[second], late=late)
    assert (result["new_events"], result["events"]) == (74, 344)


@pytest.mark.parametrize("late", ["merge", "drop"])
def test_pairs_that_recur_later_in_the_day_are_new(rule, late):
    day = orders(144, seed=1).assign(time=pd.Timestamp("2024-01-10"))
    assert [rule.update(part, late=late)["new_events"] for part in (day[:70], day[70:])] == [70, 74]


@pytest.mark.parametrize("date", ["2203-01-09", "2042-01-09", "2025-01-09"])
def test_one_row_far_ahead_is_refused_by_its_line(rule, tmp_path, date):
    day, before = DAYS[0].copy(), contents(rule.folder)
    day.iloc[5, 2] = pd.Timestamp(date)
    day.to_csv(tmp_path / "day.csv", index=False)
    with pytest.raises(EventError, match=f"line 7 is at {date}.*--allow-time-jump"):
        rule.update(tmp_path / "day.csv")
    assert contents(rule.folder) == before
    with pytest.raises(EventError, match=f"is at {date}"):
        Deployment.fit(pd.concat([PAST, day]), tmp_path / "new", model="recency")
    rule.update(day, allow_time_jump=True)
    with pytest.raises(LateEventError, match="rollback"):
        rule.update(DAYS[1], late="drop")
    rule.rollback()
    assert rule.update(DAYS[1])["new_events"] == 40


@pytest.mark.parametrize("origin", [0, 1_700_000_000])
def test_milliseconds_are_refused_and_a_long_pause_is_not(tmp_path, origin):
    table = ORDERS.assign(time=origin + 3600 * ORDERS.index)
    run = Deployment.fit(table[:200], tmp_path, model="recency")
    with pytest.raises(EventError, match="199 more after it"):
        run.update(table[200:].assign(time=table["time"] * 1000))
    assert run.update(table[200:].assign(time=table["time"] + 60 * 86_400))["new_events"] == 200


def test_a_year_off_is_believed_but_not_a_time_in_the_future(rule, tmp_path):
    assert rule.update(DAYS[0].assign(time=pd.Timestamp("2025-03-01")))["new_events"] == 40
    today = pd.Timestamp.now().floor("D")
    live = Deployment.fit(
        PAST.assign(time=pd.date_range(end=today, periods=200)), tmp_path, model="recency"
    )
    with pytest.raises(EventError, match="allow-time-jump"):
        live.update(DAYS[0].assign(time=today + pd.Timedelta(days=3)))


def test_a_dry_run_reports_and_saves_nothing(run):
    before = contents(run.folder)
    dry = run.update(DAYS[0], dry_run=True)
    assert contents(run.folder) == before and (dry["events"], dry["version"]) == (240, 1)
    assert run.update(DAYS[0])["before"] == dry["before"]


def test_options_of_the_reader_last_and_unknown_ones_are_refused(tmp_path):
    table = ORDERS.rename(columns={"user": "a", "item": "b"})[["b", "time", "a"]]
    run = Deployment.fit(table[:200], tmp_path, model="recency", src="a", dst="b", bipartite=True)
    run.update(table[200:240])
    run.update(DAYS[1], src="user", dst="item")
    assert run.status()["nodes"] == 20
    with pytest.raises(SettingError, match="lat is no option"):
        run.update(DAYS[2], lat="drop")
    with pytest.raises(SettingError, match="no setting 'l_r'"):
        Deployment.fit(PAST, tmp_path / "new", l_r=1)


@pytest.mark.parametrize("days_late", [0, 1])
def test_a_late_file_gives_the_weights_of_the_files_in_order(run, tmp_path, days_late):
    in_order = Deployment.open(shutil.copytree(run.folder, tmp_path / "in order"))
    days = DAYS[: days_late + 1]
    is_late = DAYS[0]["user"] < "user-04"
    for day in days:
        in_order.update(day)
    for table in (days[0][~is_late], *days[1:], days[0][is_late]):
        run.update(table)
    assert_same(*(everything(one.load_wrapper().model) for one in (run, in_order)))


def test_a_correction_is_unlearned_and_a_retry_of_the_wrong_file_changes_nothing(run, tmp_path):
    right = Deployment.open(shutil.copytree(run.folder, tmp_path / "right"))
    right.update(DAYS[0])
    wrong = DAYS[0].assign(item="i0")
    run.update(wrong)
    run.update(DAYS[0], replace=True)
    assert run.update(wrong)["already_learned"]
    assert_same(*(everything(one.load_wrapper().model) for one in (run, right)))


def test_observing_moves_no_weight_even_when_a_late_file_follows(run):
    before = {name: value.clone() for name, value in run.load_wrapper().model.named_parameters()}
    assert run.observe(DAYS[0][::2])["before"]
    assert run.update(DAYS[0][1::2])["events"] == 240
    assert_same(dict(run.load_wrapper().model.named_parameters()), before)


def sparse_day(seed, *, has_hours):
    random = np.random.default_rng(seed)
    seconds = np.sort(random.integers(86_400, size=80)) * has_hours
    return pd.DataFrame(
        {
            "user": [f"user-{n:02}" for n in random.integers(200, size=80)],
            "item": [f"i{n}" for n in random.integers(200, size=80)],
            "time": pd.Timestamp("2024-01-10") + pd.to_timedelta(seconds, unit="s"),
        }
    )


@pytest.mark.parametrize("has_hours", [False, True])
def test_shuffled_overlaps_and_other_stores_are_no_corrections(rule, has_hours):
    day = sparse_day(0, has_hours=has_hours).sample(frac=1, random_state=0)
    parts = day[:50], day[48:60][::-1], day[20:][::-1], sparse_day(1, has_hours=has_hours), day
    assert [rule.update(part)["new_events"] for part in parts] == [50, 10, 20, 80, 0]


@pytest.mark.parametrize(
    ("has_hours", "edit"),
    [
        (False, lambda day: day.assign(item=day["item"].mask(day.index % 5 == 1, "i1"))),
        (False, lambda day: pd.concat([day[3:], day[:1].assign(user="new", item="new")])),
        (True, lambda day: day.assign(user=day["user"].mask(day.index == 9, "new"))),
        (True, lambda day: day.assign(item="new " + day["item"])),
        (True, lambda day: day.assign(time=day["time"] - pd.Timedelta(hours=1))),
        (True, lambda day: day.assign(time=day["time"].dt.floor("h"))),
    ],
)
def test_a_corrected_export_is_refused_until_it_is_told_what_to_do(rule, has_hours, edit):
    day = sparse_day(0, has_hours=has_hours)
    rule.update(day)
    corrected = edit(day)
    with pytest.raises(DataError, match=r"--replace.*--as-written"):
        rule.update(corrected)
    assert rule.update(corrected, as_written=True, dry_run=True)["events"] > 280
    rule.update(corrected, replace=True)
    after = day[day["time"] > corrected["time"].max()]
    assert history_of(rule) == rows_of(pd.concat([PAST, corrected, after]))


def test_a_row_from_long_before_the_history_is_refused(rule):
    day = DAYS[0].copy()
    day.iloc[5, 2] = pd.Timestamp("1970-01-01")
    with pytest.raises(EventError, match=r"is at 1970.*--allow-time-jump"):
        rule.update(day)
    assert rule.update(day, late="drop")["new_events"] == 39


def test_numbers_that_were_only_guessed_to_be_shared_are_asked_about_when_they_meet(tmp_path):
    """The first table is too short to tell."""
    table = pd.DataFrame({"a": np.arange(60) % 9, "b": 9 + np.arange(60) % 7, "time": range(60)})
    run = Deployment.fit(table[:4], tmp_path, model="recency", src="a", dst="b")
    run.update(table[4:])
    meeting = pd.DataFrame({"a": [9], "b": [10], "time": [60]})
    with pytest.raises(DataError, match="'9' is the first id"):
        run.update(meeting)
    assert run.update(meeting, bipartite=False)["new_events"] == 1


def test_swapped_numbers_show_although_both_ends_have_the_same(tmp_path):
    random = np.random.default_rng(0)
    ends = {"user": random.integers(300, size=3000), "item": random.integers(60, size=3000)}
    table = pd.DataFrame({**ends, "time": range(3000)})
    run = Deployment.fit(table[:2800], tmp_path, model="recency")
    with pytest.raises(DataError, match="look swapped"):
        run.update(table[2800:].rename(columns={"user": "item", "item": "user"}))
    assert run.update(table[2800:])["new_events"] == 200


def test_a_first_table_may_end_just_after_a_holiday(tmp_path):
    table = orders(2000)
    table.loc[1970:, "time"] += pd.Timedelta(days=3)
    assert Deployment.fit(table, tmp_path, model="recency").status()["events"] == 2000


def test_a_file_prepared_for_dyglib_says_by_its_numbers_whether_ids_are_shared(tmp_path):
    table = pd.DataFrame({"u": [1, 2, 3], "i": [2, 2, 1], "ts": [0, 5, 9], "idx": [1, 2, 3]})
    assert Deployment.fit(table, tmp_path, model="recency").status()["nodes"] == 3


def test_swapped_rows_show_among_right_ones(rule):
    swapped = DAYS[0][30:].rename(columns={"user": "item", "item": "user"})
    with pytest.raises(DataError, match=f"look swapped.*'{swapped['user'].iloc[0]}'"):
        rule.update(pd.concat([DAYS[0][:30], swapped]))
