"""Layouts of public data sets, with invented rows: each is read rightly, or says what to pass."""

import json
import re
import warnings
from pathlib import Path

import numpy as np
import pytest

from tgplug.errors import DataError
from tgplug.io import read_events
from tgplug.io.events import read_table
from tgplug.io.parse.table import ReadOptions

MISREAD = Path(__file__).parent / "misread"
T = 1_600_000_000
DAYS = [1546473600, 1561939200, 1574899200, 1581724800]


def understood(file, **options):
    """What was read, and all that the reader said about it."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            events, ids = read_events(file, **options)
        except DataError as error:
            return None, str(error).removeprefix(str(file))
    result = {
        "events": len(events.t),
        "nodes": len(ids),
        "first": (*ids.decode([events.src[0], events.dst[0]]), events.t[0].item()),
        "t": events.t.tolist(),
        "msg": events.msg.flatten().tolist() if "msg" in events else None,
    }
    return result, " ".join(str(warning.message) for warning in caught)


def check(file, advice, right):
    """Without options the reader names those in `advice`; with them it is right and silent."""
    result, said = understood(file)
    assert all(f"{name}=" in said for name in advice), said
    assert "skip_bad_rows" not in said
    if advice:
        result, said = understood(file, **advice)
    if "time" in advice and "bipartite=" in said:
        result, said = understood(file, **(advice := advice | {"bipartite": False}))
    assert said == ""
    assert {key: result[key] for key in right} == right
    # The options that a deployment stores read the file in the same way.
    first = read_table(file, ReadOptions(**advice))
    again = read_table(file, ReadOptions(**json.loads(json.dumps(first.options))))
    assert (again.events.t.tolist(), again.ids, again.warnings) == (result["t"], first.ids, [])


RATINGS = {"bipartite": True, "features": [2]}
FILES = {
    "time-first.dat": ({"time": 0}, {"nodes": 5, "first": ("71", "72", 100)}),
    "konect-bip.txt": ({}, {"nodes": 6}),
    "missing-user-NA.csv": ({"src": "session_id"}, {"events": 6, "nodes": 8}),
    "typed-header.inter": ({}, {"events": 4, "nodes": 6, "msg": [4, 3, 5, 2]}),
    "double-colon.dat": (RATINGS, {"events": 4, "nodes": 6, "msg": [4, 3, 5, 2]}),
    "sparse-id-column.csv": ({}, {"events": 5, "nodes": 6, "msg": None}),
    "headerless-ratings.data": (RATINGS, {"nodes": 6}),
    "day-month-year.dat": ({}, {"t": DAYS, "msg": None}),
    "currency.csv": ({}, {"msg": [4.5, 1.25, 1.25]}),
}


@pytest.mark.parametrize("name", FILES)
def test_files_that_were_once_misread(name):
    check(MISREAD / name, *FILES[name])


def test_a_placeholder_is_named():
    assert "'NA' in column 'user_id'" in understood(MISREAD / "missing-user-NA.csv")[1]


KINDS = {
    "Unix time first, classes last": (
        f"{T} ann bo 1A 2B\n{T + 20} bo cy 2B 1A\n{T + 20} cy ann 1A 1A\n",
        {},
        {"nodes": 3, "first": ("ann", "bo", T)},
    ),
    "small time first, text ids": ("20,a,b\n40,b,c\n60,c,a\n", {}, {"first": ("a", "b", 20)}),
    "time first, a weight last": ("20 7 8 2\n40 9 6 1\n60 7 5 4\n", {"time": 0}, None),
    "a ticking time before two kinds of node": (
        "20 1 97\n40 2 95\n60 1 98\n100 3 95\n120 2 96\n",
        {"time": 0},
        None,
    ),
    "a size line": (f"%%MatrixMarket matrix\n2 4 2\n1 3 {T}\n2 4 {T + 1}\n", {}, {"events": 2}),
    "a row counter first": (
        "".join(f"{n},u{n % 2},i{n % 3},{T + n}\n" for n in range(6)),
        {"src": 1, "dst": 2},
        {"nodes": 5},
    ),
    "time in the middle": ("7 20 8\n9 40 7\n8 60 9\n7 80 8\n", {"time": 1}, None),
    "long ids after the time": (
        f"{T} 200000003 200000002\n{T + 5} 200000002 200000003\n{T + 9} 200000004 200000002\n",
        {"time": 0},
        None,
    ),
    "ratings without a time": ("a,x,5\nb,x,3\nb,y,4\n", {"time": 2}, {"t": [3, 4, 5]}),
    "weights without a time": ("a b 1\nb c 1\nc a 1\n", {"time": 2}, {"t": [1, 1, 1]}),
    "a constant before the time": ("a b 1 5\nb c 1 6\nc a 1 9\n", {}, {"t": [5, 6, 9]}),
    "a constant named like a time": (
        f"user,item,date,click_time\na,x,2024-05-01,{T}\nb,x,2024-05-01,{T + 1}\n",
        {"time": "click_time"},
        {"t": [T, T + 1]},
    ),
    "a duration named like a time": (
        "user,item,time,played_on\na,x,90,1970-01-02\nb,x,30,1970-01-03\n",
        {"time": "played_on"},
        {"t": [86400, 172800]},
    ),
    "check-ins with coordinates": (
        "0\t1970-01-02T00:00:00Z\t30.5\t-97.25\t228\n1\t1970-01-03T00:00:00Z\t30.25\t-97.5\t420\n",
        {},
        {"first": ("0", "228", 86400), "msg": [30.5, -97.25, 30.25, -97.5]},
    ),
    "a target that is a score": (
        "user,film,target,time\n1,1,0.5,1\n2,1,0.25,2\n",
        {"src": "user", "dst": "film", "bipartite": True},
        {"nodes": 3},
    ),
    "a target that is a label": (
        "user,film,target,time\n" + "".join(f"u{n},f{n},{n % 2},{n}\n" for n in range(6)),
        {"dst": "film"},
        {"nodes": 12},
    ),
    "a relation between the ends": (
        "".join(f"s{n} likes o{n} {T + n}\n" for n in range(5)),
        {"dst": 2},
        {"nodes": 10},
    ),
    "ids with a point at both ends": (
        "source,target,time\n704.01,704.02,1\n704.02,704.03,2\n",
        {},
        {"nodes": 3},
    ),
    "addresses": (f"10.0.0.1 10.0.0.2 {T}\n10.0.0.2 10.0.0.3 {T + 1}\n", {}, {"nodes": 3}),
    "users and targets from 0": (
        "USERID\tTARGETID\tTIMESTAMP\n0\t0\t1\n1\t0\t2\n0\t1\t3\n",
        {"bipartite": True},
        {"nodes": 4},
    ),
    "u and i from 0": ("u,i,ts\n0,0,1\n1,0,2\n0,1,3\n", {"bipartite": True}, {"nodes": 4}),
    "a declared one-mode graph": (f"% asym\n1 2 1 {T}\n2 1 1 {T + 1}\n", {}, {"nodes": 2}),
    "guests": (
        "cookie,customer,product,time\nc1,guest,x,1\nc2,guest,y,2\nc3,ann,x,3\n",
        {"src": "cookie"},
        {"nodes": 5},
    ),
    "user 0 owns most rows": (
        "visit,user,item,time\nv1,0,x,1\nv2,0,y,2\nv3,0,z,3\nv4,5,x,4\n",
        {"src": "visit"},
        {"nodes": 7},
    ),
    "typed names": (
        "user_id:token\titem_id:token\tshop:token\tprice:float\ttimestamp:float\n1\t1\t4\t2\t9\n",
        {},
        {"nodes": 2, "msg": [2]},
    ),
    "a long separator": ("a<->b<->1\nb<->c<->2\n", {"separator": "<->"}, {"nodes": 3}),
    "doubled bars": (f"a||b||{T}\nb||c||{T + 1}\n", {}, {"nodes": 3}),
    "date and clock in six columns": (
        "userID,movieID,date_day,date_month,date_year,date_hour,date_minute,date_second\n"
        "1,1,2,1,1970,0,1,5\n",
        {},
        {"t": [86465], "msg": None},
    ),
    "month names and a clock": (
        "user,item,Year,Month,Day,Time\n1,1,1970,Jan,2,00:01\n",
        {},
        {"t": [86460]},
    ),
    "date parts without names": (
        "a x 3 1 2019\nb x 1 7 2019\nb y 15 2 2020\n",
        {"time": [4, 3, 2]},
        {"t": [DAYS[0], DAYS[1], DAYS[3]]},
    ),
    "euros": ("user;item;time;paid\na;x;1;1.204,50 €\nb;x;2;3,25 €\n", {}, {"msg": [1204.5, 3.25]}),
    "order numbers": (
        "user,item,time,orderid,InvoiceNo,ref,bid\na,x,1,7,5,4000123,2\nb,x,2,3,9,4000456,6\n",
        {"features": ["bid"]},
        {"msg": [2, 6]},
    ),
    "a column with gaps": (
        "user,item,time,age,price\na,x,1,,2\nb,x,2,30,3\nc,x,3,,4\nd,x,4,41,5\n",
        {"features": ["price"]},
        {"events": 4},
    ),
    "users mostly absent": (
        "visit,user,item,time\nv1,,x,1\nv2,,y,2\nv3,5,x,3\n",
        {"src": "visit"},
        {"events": 3},
    ),
}


@pytest.mark.parametrize("kind", KINDS)
def test_other_files_of_those_kinds(write, kind):
    text, advice, right = KINDS[kind]
    if right:
        check(write(text), advice, right)
    else:
        result, said = understood(write(text))
        assert result is None and re.search(f"time column could be [0-9 or]*{advice['time']}", said)
        assert understood(write(text), **advice)[0]["t"][0] in (20, T)


@pytest.mark.parametrize(
    ("values", "reason"),
    [
        (["2 kg", "300 g", "1 kg", "2 kg", "5 g"], "numbers with units"),
        (["$2", "€3", "$1", "$1", "$4"], "numbers with units"),
        (["", "NA", "3", "4", ""], "often empty"),
    ],
)
def test_numbers_are_not_dropped_in_silence(write, values, reason):
    rows = "".join(f"u{n},x,{n},{value}\n" for n, value in enumerate(values))
    result, said = understood(write("user,item,time,amount\n" + rows))
    assert (result["events"], result["msg"]) == (5, None)
    assert f"'amount' was left out ({reason})" in said


@pytest.mark.parametrize(("graph", "warns"), [("ratings", True), ("mail", False), ("meet", False)])
def test_enough_rows_tell_one_kind_of_node_from_two(write, graph, warns):
    pairs = np.random.default_rng(0).integers(100, size=(2000, 2))
    if graph == "mail":
        pairs = np.concatenate([pairs[:500], pairs[:500, ::-1]])
    elif graph == "meet":
        pairs = pairs[pairs[:, 0] != pairs[:, 1]]
    text = "".join(f"{a} {b} {T + n}\n" for n, (a, b) in enumerate(pairs))
    assert ("bipartite=" in understood(write(text))[1]) == warns


def test_a_verdict_and_the_number_of_a_bank_are_no_features(write):
    rows = "".join(
        f"{T + n},{n % 2 + 1}10,a{n},{n % 3 + 1}2,b{n},{n}.5,{n % 2}\n" for n in range(6)
    )
    file = write("Timestamp,From Bank,sender,To Bank,receiver,Amount,Is Laundering\n" + rows)
    result, said = understood(file)
    assert result["msg"] == [n + 0.5 for n in range(6)]
    assert "'Is Laundering' was left out" in said and "features=" in said
