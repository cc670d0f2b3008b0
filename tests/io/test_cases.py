"""Tables that are easily misread. Each is read rightly, or refused with advice that works."""

import re
import shlex
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pytest

from tests.cli.support import run
from tgplug import Deployment
from tgplug.errors import DataError
from tgplug.io import IdMap, read_attributes, read_events, read_labels
from tgplug.io.id_map import fingerprint

CASES = Path(__file__).parent / "cases"
T = 1_700_000_000


@pytest.fixture
def command(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(CASES)
    return lambda line, code=0: run(capsys, *shlex.split(line.format(tmp_path)), code=code)


def columns(src, dst, time, *features):
    return {"columns": {"src": src, "dst": dst, "time": time, "features": list(features)}}


ZEEK = {"events": 20, "sources": 4, "destinations": 5}
READ = {
    "nested.jsonl": {"events": 8, "sources": 2, "destinations": 3},
    "nested.jsonl --src user.id --dst item.id": {"sources": 2, "destinations": 3},
    "basket.jsonl": {"events": 16, "destinations": 4},
    "zeek_conn.jsonl": ZEEK,
    "zeek_conn.jsonl --dst id.resp_h": ZEEK,
    "zeek_conn.log": ZEEK | columns("id.orig_h", "id.resp_h", "ts"),
    "zeek_conn.log --src id.orig_h --dst id.resp_h --time ts": ZEEK,
    "label_as_feature.csv": columns("sender", "receiver", "Timestamp", "Amount"),
    "gaps_in_features.csv": {"events": 12} | columns("from", "to", "time", "value"),
    "days": {"events": 8},
}


@pytest.mark.parametrize("line", READ)
def test_files_that_need_no_advice(command, line):
    result = command(f"inspect {line}")
    assert {key: result[key] for key in READ[line]} == READ[line]


@pytest.mark.parametrize(
    ("line", "advice", "right"),
    [
        ("recipients.csv", "--split To", {"events": 20, "nodes": 4}),
        ("recipients.csv", "--split none", {"events": 12, "nodes": 9}),
        ("gaps_in_features.csv --features value,fee,tip", "--features value", {"features": 1}),
    ],
)
def test_advice_works_at_once(command, line, advice, right):
    assert f"({advice})" in command(f"inspect {line}", code=2)
    result = command(f"inspect {line} {advice}")
    assert {key: result[key] for key in right} == right


def test_one_refusal_gives_all_the_advice(command, tmp_path):
    rows = [
        f"c{n % 3 or ''};é{n % 4}, é{(n + 1) % 4};0{n % 9 + 1}/03/2024;01/01/2020;{n % 7 + 1},200"
        for n in range(40)
    ]
    text = "\n".join(["who;what;when_sent;joined;paid", *rows, "c1;é1"]).replace("c;", "guest;")
    (tmp_path / "t.csv").write_text(text.replace("01/01/2020", "02/01/2020", 1), "cp1252")
    fit = "fit {0}/t.csv --out {0}/run --model recency --periods 2"
    asked = set(re.findall(r"--[a-z-]+", command(fit, code=2)))
    answers = (
        "--encoding cp1252 --time when_sent --src who --dst what --decimal , --dayfirst "
        "--split what --skip-bad-rows --placeholders drop"
    )
    assert set(re.findall(r"--[a-z-]+", answers)) <= asked
    assert command(f"{fit} {answers}")["events"] == 2 * 26


@pytest.mark.parametrize(
    ("cells", "parts"),
    [
        (["['mug', 'pen']", "['cap']"], ["mug", "pen", "cap"]),
        (["[1, 2]", "[3]"], ["1", "2", "3"]),
        (["{a,b}", "{c}"], ["a", "b", "c"]),
        (["mug;pen", "pen|cap", "cap, mug"], ["mug", "pen", "pen", "cap", "cap", "mug"]),
        (["a@x.org; b@x.org;"], ["a@x.org", "b@x.org"]),
    ],
)
def test_a_list_in_text_is_not_one_id(cells, parts):
    table = pd.DataFrame({"user": "ann", "item": cells, "time": range(len(cells))})
    with pytest.raises(DataError, match="split='item'"):
        read_events(table)
    events, ids = read_events(table, split="item")
    assert ids.decode(events.dst) == parts


def test_a_printed_object_is_no_id_but_a_name_with_a_comma_is():
    table = pd.DataFrame({"user": "ann", "item": ["{'id': 7, 'n': 1}"], "time": 1})
    with pytest.raises(DataError, match="Export the id in a column of its own"):
        read_events(table)
    names = ["Lee, Ann", "Lee, Bo", "Ray, Ann", "Fly, The (1986)", "[deleted]", "{3F-2A}", "1,200"]
    events, ids = read_events(pd.DataFrame({"src": "1", "dst": names, "time": range(7)}))
    assert ids.decode(events.dst) == names


@pytest.mark.parametrize(("end", "rows"), [("server", 20), ("item", 200)])
def test_a_source_that_never_repeats_is_asked_about(write, end, rows):
    lines = "".join(f"e{n},h{n % 4},s{n % 5},{T + n}\n" for n in range(rows))
    file = write(f"uid,host,{end},ts\n{lines}")
    with pytest.raises(DataError, match=r"source column could be 'uid' or 'host'.*--src"):
        read_events(file, dst=end)
    assert len(read_events(file, src="host", dst=end)[1]) == 9
    assert len(read_events(file, src="uid", dst=end)[1]) == rows + 5


def test_a_blank_in_a_feature_that_nobody_asked_for_loses_no_event(write, tmp_path):
    first = write("user,item,time,price\na,x,1,2\nb,y,2,3\n")
    deployment = Deployment.fit(first, tmp_path / "run", model="recency")
    with pytest.warns(UserWarning, match="Read 1 empty cell.* 'price' as 0"):
        assert deployment.update(write("user,item,time,price\na,y,3,\nb,x,4,5\n"))["events"] == 4
    history = deployment.load_wrapper().history_model.history
    assert history.events.msg.flatten().tolist() == [2, 3, 0, 5]


def test_a_no_break_space_splits_no_id_and_no_class(write):
    file = write("src,dst,t\nann lee,ann\u00a0lee,1\n\u200bann lee,ann\u202flee\u00a0,2\n")
    _, ids = read_events(file)
    assert (ids.decode([0]), len(ids), ids.encode("ann\u00a0lee").item()) == (["ann lee"], 1, 0)
    shop = read_events(CASES / "shop.csv")[1]
    assert set(read_labels(CASES / "nbsp_labels.csv", shop).labels) == {"home decor", "kitchen"}


def test_a_stored_id_with_a_no_break_space_keeps_its_node(write):
    old, _ = IdMap().extended(pa.array(["ann\u00a0lee"]), "source")
    assert read_events(write("src,dst,t\nann\u00a0lee,bo,1\n"), ids=old)[0].src.tolist() == [0]
    barring = old.without([0]).barring([fingerprint("ann\u00a0lee", "source")])
    assert not len(read_events(write("src,dst,t\nann\u00a0lee,bo,1\n"), ids=barring)[0].t)


def test_points_between_thousands(command, write):
    shop = read_events(CASES / "shop.csv")[1]
    stock = read_attributes(CASES / "thousands_points.csv", shop).frame["stock"]
    assert stock.tolist() == [3, 1200, 45, 2500]
    file = write("user;item;time;stock;price\na;x;1;1.200;1.249,99\nb;x;2;45;3\n")
    assert read_events(file)[0].msg[:, 0].tolist() == [1200, 45]
    file = write("product;stock\np0;1.200\np1;45\n")
    fit = f"fit shop.csv --out {{}}/run --model recency --destination-features {file}"
    assert "--decimal" in command(fit, code=2)
    assert command(f"{fit} --decimal ,")["events"]


@pytest.mark.parametrize("row", ["Grand total:,", "TOTAL (5 items),1", "合计,150"])
@pytest.mark.parametrize("place", [0, 5])
def test_a_total_is_no_node(write, row, place):
    shop = read_events(CASES / "shop.csv")[1]
    rows = [f"p{n},{10 * n + 10}" for n in range(5)]

    def read(place):
        return read_attributes(
            write("\n".join(["item,stock", *rows[:place], row, *rows[place:]])), shop
        )

    with pytest.raises(DataError, match=f"line {place + 2}, .* a row of totals"):
        read(place)
    assert len(read(2).nodes) == 6


def test_labels_that_all_differ_are_asked_about(command):
    fit = "classify fit shop.csv --labels labels_second_column.csv --out {}/run --strategy vote"
    assert "--label" in command(fit, code=2)
    assert len(command(f"{fit} --label category")["classes"]) == 2
