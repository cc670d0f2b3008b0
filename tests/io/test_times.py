import pandas as pd
import pytest
import torch

from tgplug.errors import DataError, SettingError
from tgplug.io import read_events

DAY = 1706659200  # 2024-01-31 UTC
MOMENT = DAY + 14 * 3600 + 5 * 60
NANOSECONDS = 1706659200123456789


def times(*cells, **options):
    table = pd.DataFrame({"src": "a", "dst": "b", "time": cells})
    return read_events(table, **options)[0].t


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        (str(NANOSECONDS), NANOSECONDS),
        (f"{NANOSECONDS}.0", NANOSECONDS),
        ("1.5e3", 1500),
        ("-2.25", -2.25),
        ("1,706,659,200", DAY),
        ("1.706.659.200,5", DAY + 0.5),
        ("2024-01-31", DAY),
        ("2024/1/31", DAY),
        ("20240131", DAY),
        ("20240131140500", MOMENT),
        ("2024-01-31T14:05:00Z", MOMENT),
        ("2024-01-31 16:05+02:00", MOMENT),
        ("2024-01-31 14:05:00 UTC", MOMENT),
        ("2024-01-31 14:05:00,250", MOMENT + 0.25),
        ("31.01.2024 14:05", MOMENT),
        ("1/31/24 2:05 PM", MOMENT),
        ("31-Jan-2024", DAY),
        ("January 31, 2024 2:05 pm", MOMENT),
        ("Wed, 31 Jan 2024 09:05:00 -0500", MOMENT),
        ("Wed Jan 31 14:05:00 +0000 2024", MOMENT),
        ("Wed Jan 31 2024 16:05:00 GMT+0200 (Eastern European Time)", MOMENT),
        ("2024年1月31日", DAY),
    ],
)
def test_spellings(cell, expected):
    t = times(cell)
    assert t.item() == expected
    assert t.dtype == (torch.int64 if isinstance(expected, int) else torch.float64)


def test_zones_may_differ_from_row_to_row():
    cells = "2024-01-31T16:05:00+02:00", "2024-01-31T14:05:01", "2024-01-31T14:05:02Z"
    assert times(*cells).tolist() == [MOMENT, MOMENT + 1, MOMENT + 2]


def test_one_date_settles_the_order_for_all():
    assert times("01/02/2024", "31/01/2024").tolist() == [DAY, DAY + 86400]
    assert times("02/01/2024", "01/31/2024").tolist() == [DAY, DAY + 86400]


def test_options_settle_what_the_data_cannot():
    assert times("01/02/2024", dayfirst=True).item() == DAY + 86400
    assert times("02/01/2024", dayfirst=False).item() == DAY + 86400
    assert times("24-01-31", time_format="%y-%m-%d").item() == DAY
    assert times("20240131", time_format="number").item() == 20240131


@pytest.mark.parametrize("cells", [["01/02/2024"], ["31/01/2024", "01/31/2024"], ["24-01-31"]])
def test_day_and_month_are_never_guessed(cells):
    with pytest.raises(DataError, match="dayfirst"):
        times(*cells)


@pytest.mark.parametrize(
    "cell",
    ["now", "", "12", "2024-02-30", "2024-31-01", "Jan 2024", "2024-01-31 10:00 CST", "9999-01-01"],
)
def test_no_date_is_made_up(cell):
    with pytest.raises(DataError, match="row 3"):
        times("2024-01-31", "2024-01-31", cell)


def test_a_date_against_the_given_order_is_broken():
    with pytest.raises(DataError, match="row 1"):
        times("01/31/2024", dayfirst=True)


def test_a_skipped_row_costs_nanoseconds_no_digit():
    with pytest.warns(UserWarning, match="Skipped 1"):
        assert times(str(NANOSECONDS), "n/a", skip_bad_rows=True).tolist() == [NANOSECONDS]


@pytest.mark.parametrize("parsed", [False, True])
def test_a_timezone_places_the_times_that_name_none(parsed):
    local = pd.Series(["2024-01-01 12:00", "2024-07-01 12:00", "2024-10-27 02:30"])
    table = pd.DataFrame(
        {"user": "a", "item": "b", "time": pd.to_datetime(local) if parsed else local}
    )
    in_utc = read_events(table)[0].t
    assert (in_utc - read_events(table, timezone="Europe/Berlin")[0].t).tolist() == [
        3600,
        7200,
        7200,
    ]
    zoned = table.assign(time=local + "Z")
    assert read_events(zoned, timezone="-05:00")[0].t.equal(in_utc)
    with pytest.raises(SettingError, match="'Berlin' is unknown"):
        read_events(table, timezone="Berlin")
