"""Tables that are not one text file, and files beyond the limits."""

import gzip
import json
from datetime import datetime, time

import openpyxl
import pandas as pd
import pyarrow as pa
import pytest
import torch
from pyarrow import parquet
from torch_geometric.data import TemporalData

import tgplug
from tests.cli.support import run
from tgplug.errors import DataError, EventError
from tgplug.io import read_attributes, read_events, read_labels
from tgplug.io.parse.table import LIMITS
from tgplug.models import build_model

DAY = 86_400
ROWS = [("007", "mug", DAY + 60), ("7", "pen", DAY + 120), ("007", "pen", 2 * DAY + 60)]
TABLE = pa.table(list(map(pa.array, zip(*ROWS, strict=True))), ["user", "item", "time"])


def rows_of(source, **options):
    events, ids = read_events(source, **options)
    return list(zip(ids.decode(events.src), ids.decode(events.dst), events.t.tolist(), strict=True))


class Stream:
    """All that Polars and DuckDB have in common."""

    def __init__(self, table):
        self.__arrow_c_stream__ = table.__arrow_c_stream__


def test_anything_with_arrows_stream_interface():
    views = pa.array(TABLE["user"].to_pylist(), pa.string_view())
    coded = pa.DictionaryArray.from_arrays([0, 1, 1], pa.array(["mug", "pen"], pa.string_view()))
    nested = pa.StructArray.from_arrays([views], ["id"])
    exotic = pa.table([nested, coded, TABLE["time"]], TABLE.column_names)
    for source in (TABLE, TABLE.to_reader(2), Stream(exotic)):
        assert rows_of(source) == ROWS
    ids = read_events(TABLE)[1]
    teams = Stream(pa.table({"user": ["7", "007"], "team": ["red", "blue"]}))
    assert read_labels(teams, ids).labels == ["red", "blue"]
    tags = pa.array([["a", "b"], []], pa.large_list(pa.string_view()))
    found = read_attributes(pa.table({"user": ["7", "007"], "tags": tags}), ids)
    assert found.frame["tags"].to_dict() == {1: ("a", "b"), 0: None}
    with pytest.raises(DataError, match="an Arrow stream, not dict"):
        read_events({})


def test_nested_objects_have_dotted_names(write):
    records = [{"by": {"who": {"id": u}}, "what": {"id": [i]}, "time": t} for u, i, t in ROWS]
    lines = write("\n".join(map(json.dumps, records)))
    for source in (lines, pd.DataFrame(records)):
        assert rows_of(source, src="by.who.id", dst="what.id") == ROWS


def test_a_folder_or_a_list_of_files_is_one_table(tmp_path):
    (tmp_path / "1.csv").write_text("user,item,time\n007,mug,86460\n")
    (tmp_path / "2.csv").write_text("Export\nTime;Item;User\n86520;pen;7\n")
    parquet.write_table(TABLE[2:], tmp_path / "3.parquet")
    for name in ("_SUCCESS", ".3.parquet.crc", "README.md"):
        (tmp_path / name).write_text("notes")
    assert rows_of(tmp_path) == rows_of(sorted(tmp_path.glob("[1-3].*"))) == ROWS
    (tmp_path / "4.csv").write_text("user,item,time\nann,mug,soon\n")
    with pytest.raises(DataError, match=r"line 2 of .*4\.csv"):
        read_events(tmp_path)
    (tmp_path / "4.csv").write_text("sku,price,stock\nmug,9,1\n")
    with pytest.raises(DataError, match=r"4\.csv: Its columns are not those of .*1\.csv"):
        read_events(tmp_path)


@pytest.mark.parametrize("by", [["date"], ["year", "user"]])
def test_partitioned_parquet(tmp_path, by):
    parts = {"date": ["1970-01-02"] * 2 + ["1970-01-03"], "year": [1970] * 3}
    table = TABLE.append_column(by[0], pa.array(parts[by[0]]))
    parquet.write_to_dataset(table, tmp_path / "all", partition_cols=by)
    assert rows_of(tmp_path / "all") == ROWS
    assert "msg" not in read_events(tmp_path / "all")[0]
    if by == ["date"]:
        parquet.write_to_dataset(table.drop_columns("time"), tmp_path / "days", partition_cols=by)
        assert read_events(tmp_path / "days")[0].t.tolist() == [DAY, DAY, 2 * DAY]


def test_a_workbook(capsys, tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Notes on the export"])
    sheet = book.create_sheet("May")
    for row in (["Orders"], [], [None, "User", "Item", "Date", "Time"]):
        sheet.append(row)
    for user, item, t in ROWS:
        day = datetime(1970, 1, 1 + t // DAY)
        sheet.append([None, 7 if user == "7" else user, item, day, time(0, t % DAY // 60)])
    book.save(file := tmp_path / "shop.xlsx")
    assert rows_of(file) == ROWS
    book.copy_worksheet(sheet)["B5"] = 1234567890123456789
    book.save(file)
    with pytest.raises(DataError, match=r"'May', 'May Copy'.*xlsx#"):
        read_events(file)
    assert run(capsys, "inspect", f"{file}#May")["events"] == 3
    with pytest.raises(DataError, match=r"line 5, .* a spreadsheet rounded"):
        read_events(f"{file}#May Copy")
    sheet["XFD1048576"] = 1
    book.save(file)
    with pytest.raises(DataError, match="cells, which is the limit"):
        read_events(f"{file}#May")


def test_a_long_table_is_condensed_on_the_way(write, monkeypatch):
    days = [1 + n // 50 for n in range(1000)]
    rows = [f"u{n % 7},i{n % 11},{day:02}/01/1970\n" for n, day in enumerate(days)]
    monkeypatch.setattr("tgplug.io.parse.text.BLOCK_CHARACTERS", 500)
    monkeypatch.setattr("tgplug.io.parse.rows.ROWS_HELD_AS_TEXT", 100)
    right = [(f"u{n % 7}", f"i{n % 11}", (day - 1) * DAY) for n, day in enumerate(days)]
    assert rows_of(write("user,item,date\n" + "".join(rows))) == right
    rows[900] = "u0,i0,soon\n"
    with pytest.raises(DataError, match="line 902"):
        read_events(write("user,item,date\n" + "".join(rows)))


HEAD = b"user,item,time\nann,mug,1\n"
TOO_MUCH = {
    "bytes in a line": lambda: HEAD + b"a," * 600_000,
    "columns": lambda: b"1," * 20_001,
    "times its packed size": lambda: gzip.compress(HEAD) + 40 * gzip.compress(b"\n" * 10**6),
    "bytes in an id": lambda: HEAD + b"a" * 10_001 + b",mug,2",
    "types": lambda: b"src,rel,dst,t\n" + b"".join(b"a,r%d,b,1\n" % n for n in range(5001)),
}


@pytest.mark.parametrize("limit", TOO_MUCH)
def test_a_table_beyond_a_limit_is_refused(write, limit):
    with pytest.raises(DataError, match=f"{limit}, which is the limit"):
        read_events(write(TOO_MUCH[limit]()))


def test_too_many_rows_are_refused_in_any_format(write, monkeypatch):
    monkeypatch.setitem(LIMITS, "rows", (2, "Split it"))
    for source in (TABLE, write(TABLE.to_pandas().to_parquet())):
        with pytest.raises(DataError, match="over 2 rows"):
            read_events(source)


@pytest.mark.parametrize(
    ("classes", "each", "cause"), [(10_001, 2, "10,000 classes"), (5000, 1, "too few for 5,000")]
)
def test_too_many_classes_are_refused(classes, each, cause):
    nodes = range(classes * each)
    ids = read_events(pd.DataFrame({"src": [0], "dst": [1], "time": 1}))[1]
    labels = pd.DataFrame({"id": nodes, "label": [f"c{n % classes}" for n in nodes]})
    with pytest.raises(DataError, match=cause):
        read_labels(labels, ids, label="label")


def test_a_stray_id_allocates_nothing():
    src, dst, t = torch.tensor([[0, 1], [2, 9_999_999], [1, 2]])
    events = TemporalData(src=src, dst=dst, t=t)
    online = tgplug.OnlineMetaWrapper(build_model("tgn", events[:1]))
    for refused in (lambda: online.update(events), lambda: build_model("tgn", events)):
        with pytest.raises(EventError, match=r"9999999 in row 1.*above all others"):
            refused()
    assert online.model.num_nodes == 3
    rule = tgplug.OnlineMetaWrapper(build_model("popularity", events, num_nodes=10**7))
    rule.history_model.validate(events)


def test_text_that_is_not_utf8_and_a_nested_manifest(capsys, tmp_path):
    tgplug.Deployment.fit(TABLE[:2], tmp_path, model="recency")
    for command in ("recommend", "forget"):
        assert "UTF-8" in run(capsys, command, tmp_path, "--source", "caf\udce9", code=2)
    for file in tmp_path.glob("checkpoint.*"):
        file.write_text("[" * 100_000)
    assert "not a whole manifest" in run(capsys, "recommend", tmp_path, code=2)


def test_a_classifier_refuses_too_many_classes():
    src, dst, t = torch.tensor([[0], [10_000], [1]])
    model = build_model("tgat", TemporalData(src=src, dst=dst, t=t))
    with pytest.raises(EventError, match="10,001 classes are over the limit"):
        tgplug.ContinualClassifier(model).learn_task(torch.arange(10_001), torch.arange(10_001))
