import bz2
import gzip
import io
import json
import lzma
import zipfile
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
import torch

from tgplug.errors import DataError, SettingError
from tgplug.io import IdMap, read_events
from tgplug.io.events import read_table
from tgplug.io.parse.formats import zstd
from tgplug.io.parse.table import ReadOptions

LONG = "9999999999999999999"
CSV = (
    f"user,item,time,weight,label\n007,é,30,1.5,0\n7,NA,10,2,1\nNA,7,30,-0.25,0\n{LONG},é,20,4,1\n"
)
ROWS = [("7", "NA", 10), (LONG, "é", 20), ("007", "é", 30), ("NA", "7", 30)]
HEADER, _, BODY = CSV.partition("\n")


def rows_of(events, ids):
    return list(zip(ids.decode(events.src), ids.decode(events.dst), events.t.tolist(), strict=True))


def frame():
    return pd.read_csv(io.StringIO(CSV), dtype={"user": str, "item": str}, keep_default_na=False)


def zipped(*names):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name in names:
            archive.writestr(name, CSV)
    return buffer.getvalue()


def long_window(content):
    packer = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 28})
    return packer.compress(content) + packer.flush()


SAVED_AGAIN = {
    "plain": CSV,
    "windows": b"\xef\xbb\xbf" + CSV.replace("\n", "\r\n").encode(),
    "old mac": CSV.replace("\n", "\r"),
    "utf-16 with tabs": CSV.replace(",", "\t").encode("utf-16"),
    "split accent": CSV.replace("é", "e\u0301", 1),
    "decimal commas": CSV.replace(",", ";").replace(".", ","),
    "sep line": "sep=|\n" + CSV.replace(",", "|"),
    "aligned": CSV.replace(",", "   \t"),
    "spaces after commas": CSV.replace(",", " , "),
    "quoted": frame().to_csv(index=False, quoting=1),
    "capitals": "User ID,ITEM_ID,Time (s),Weight,Label\n" + BODY,
    "title": "Our events of 2024,,,,\nExported,2024-01-31,,,\n,,,,\n" + CSV,
    "comments": '# a, "b\n% c\n' + CSV.replace("\n7,", "\n# 1,2,3,4,5\n#later\n7,"),
    "header as comment": "# " + CSV,
    "blank rows": CSV.replace("\n", "\n\n  \n") + ",,,,\n",
    "trailing separator": CSV.replace("\n", ",\n"),
    "joined files": CSV.replace("\nNA,", f"\n{HEADER}\nNA,"),
    "index, other order": frame().iloc[:, ::-1].to_csv(),
    "float times": frame().astype({"time": float}).to_csv(index=False),
    "json lines": frame().to_json(orient="records", lines=True).replace(f'"{LONG}"', LONG),
    "parquet": frame().to_parquet(),
    "parquet in gzip": gzip.compress(frame().to_parquet()),
    "gzip": gzip.compress(CSV.encode()),
    "bzip2": bz2.compress(CSV.encode()),
    "xz": lzma.compress(CSV.encode()),
    "zstd frames": zstd.compress(CSV[:40].encode()) + zstd.compress(CSV[40:].encode()),
    "zstd, as Pushshift packs it": long_window(CSV.encode()),
    "zip": zipped("events.csv"),
}


@pytest.mark.parametrize("form", SAVED_AGAIN)
def test_every_way_of_saving_gives_the_same_events(write, form):
    events, ids = read_events(write(SAVED_AGAIN[form]))
    assert rows_of(events, ids) == ROWS
    assert (events.src.tolist(), events.dst.tolist()) == ([0, 1, 2, 3], [4, 5, 5, 6])
    assert events.msg.tolist() == [[2], [4], [1.5], [-0.25]]
    assert (events.src.dtype, events.t.dtype) == (torch.int64, torch.int64)
    assert events.msg.dtype == torch.float32


def test_a_frame_is_read_and_not_shared():
    table = frame().astype({"item": "category"}).sort_values("time", kind="stable")
    events, ids = read_events(table)
    assert rows_of(events, ids) == ROWS
    events.t += 1
    assert table["time"].tolist() == [10, 20, 30, 30]


def test_frames_with_typed_columns():
    when = pd.to_datetime(["2024-01-01 01:00", "2024-01-01 01:01"]).tz_localize("Etc/GMT-1")
    table = pd.DataFrame({"src": [1.0, 2.0], "dst": [2, "x"], "msg": [[1, 2], [3, 4]]}, index=when)
    events, ids = read_events(table)
    assert rows_of(events, ids) == [("1", "2", 1704067200), ("2", "x", 1704067260)]
    assert events.msg.tolist() == [[1, 2], [3, 4]]
    exact = pd.DataFrame({"src": [1], "dst": [2], "t": [Decimal("1.25")]})
    assert read_events(exact)[0].t.tolist() == [1.25]
    with pytest.raises(DataError, match="too long to be exact"):
        read_events(table.assign(src=1e18))
    with pytest.raises(DataError, match=r"row 2.*missing"):
        read_events(table.assign(src=[1, None]))


@pytest.mark.parametrize(
    ("header", "options", "nodes"),
    [
        ("user_id,item_id,t", {}, 4),
        ("source,target,t", {}, 2),
        ("from_user,to_user,t", {}, 2),
        ("u,i,ts", {}, 2),
        ("user,item,t", {"bipartite": False}, 2),
        ("src,dst,t", {"bipartite": True}, 4),
        ("doctor,patient,seen", {"src": "Doctor", "dst": 1, "time": "2"}, 2),
    ],
)
def test_id_spaces(write, header, options, nodes):
    events, ids = read_events(write(f"{header}\n0,1,5\n1,0,6\n"), **options)
    assert rows_of(events, ids) == [("0", "1", 5), ("1", "0", 6)]
    assert (len(ids), ids.bipartite) == (nodes, nodes == 4)


def test_u_and_i_that_never_meet_are_bipartite(write):
    events, ids = read_events(write("u,i,ts,label\n0,2,0,0\n1,2,5,1\n"))
    assert ids.bipartite
    assert "msg" not in events


def test_raw_jodie_has_more_cells_than_names(write):
    header = "user_id,item_id,timestamp,state_label,comma_separated_list_of_features\n"
    events, _ = read_events(write(header + "0,0,0.0,1,0.5,1,2\n1,0,3.0,0,3,4,5\n"))
    assert (events.dst.tolist(), events.msg.tolist()) == ([2, 2], [[0.5, 1, 2], [3, 4, 5]])


def test_labels_counters_and_ids_are_no_features(write):
    header = "place,src,dst,t,state_label,y,idx,shop_id,note,price\n"
    file = write(header + "".join(f"{n},a,b,5,1,0,9,3,hello,{n * n}\n" for n in range(6)))
    assert read_events(file)[0].msg.tolist() == [[n * n] for n in range(6)]
    assert read_events(file, features=["idx", "Y"])[0].msg.tolist() == [[9, 0]] * 6
    assert "msg" not in read_events(file, features=[])[0]


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        ("% sym\n2 3 9\n1 2 8\n", [("1", "2", 8), ("2", "3", 9)]),
        ("6,2,4,1289241911.5\n", [("6", "2", 1289241911.5)]),
        ("1,1,3607361,pv,1511848894\n", [("1", "1", 1511848894)]),
        ("1970-01-02,a,b\n", [("a", "b", 86400)]),
        ("a b 1970-01-02 00:01:00\n", [("a", "b", 86460)]),
        ("from to time\na b 1970-01-02 00:01:00\n", [("a", "b", 86460)]),
        ("src,dst,date,time\na,b,1970-01-02,00:01\n", [("a", "b", 86460)]),
        ("# FromNodeId\tToNodeId\tTime\n1\t2\t3\n", [("1", "2", 3)]),
        ("from,to,subject,t\na,b,hello,1\n", [("a", "b", 1)]),
        ("hashtag,user,t\n#ml,ann,1\n", [("ann", "#ml", 1)]),
        ('"a\nb",c,1\nd,e,2\n', [("a\nb", "c", 1), ("d", "e", 2)]),
        ("src,dst,t,tags\na,b,1,x;y;z\nc,d,2,x;y;z\n", [("a", "b", 1), ("c", "d", 2)]),
        ("src,dst,t\n1.0,2,1\n2.0,1,2\n", [("1", "2", 1), ("2", "1", 2)]),
        ("src,dst,t\n1.0,2,1\n1,1,2\n", [("1.0", "2", 1), ("1", "1", 2)]),
    ],
)
def test_layouts_that_need_no_option(write, text, rows):
    assert rows_of(*read_events(write(text))) == rows


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("1,2,3,4\n", "time column could be 0 or 1 or 2 or 3.*--time"),
        ("src,dst,created_at,timestamp\na,b,1,2\n", "'created_at' or 'timestamp'"),
        ("doctor,patient,time\na,b,1\n", "'doctor' or 'patient'.*--src.*--dst"),
        ('src,dst,t\na,b,"1,234"\n', "--decimal"),
        ("a,b\nc,d\n", "three filled cells"),
        ("", "empty"),
        ("src,dst,t\n", "no event"),
        ("1,2\n3,4,5\n6,7,8\n", "line 1, it has 2 cells"),
        ("src,dst,t\n1.23457E+18,b,1\n", "line 2, column 'src', a spreadsheet rounded"),
        ('[{"src": 1}]', "JSON lines"),
        ('{"src":1,"dst":2,"t":3}\n\n{"src":1,\n', "line 3"),
        (gzip.compress(CSV.encode())[:-12], "cut off"),
        (zstd.compress(CSV.encode())[:-5], "cut off"),
        (frame().to_parquet()[:-20], "damaged"),
        (zipped("a.csv", "b.csv"), "2 files"),
        (zipped("xl/workbook.xml"), "workbook is damaged"),
        (b"\x80\x04\x95\x00\x00\x00\x01", "neither Parquet nor text"),
        (gzip.compress(CSV.encode())[:10] + b"\xff" * 30, "damaged"),
    ],
)
def test_what_cannot_be_read_names_its_cause(write, content, message):
    with pytest.raises(DataError, match=message):
        read_events(write(content))


def test_wrong_options_and_paths(write, tmp_path):
    with pytest.raises(DataError, match=r"no column 'when'.*'user', 'item'"):
        read_events(write(CSV), time="when")
    with pytest.raises(DataError, match="does not exist"):
        read_events(tmp_path / "absent.csv")
    for wrong in (
        {"decimal": ";"},
        {"encoding": "nope"},
        {"separator": "\n"},
        {"time_format": "s"},
    ):
        with pytest.raises(SettingError, match=next(iter(wrong))):
            read_events(write(CSV), **wrong)


@pytest.mark.parametrize(
    "bad",
    ["x,y", "x,y,7,1,note,extra", ",y,7,1,", "x,y,soon,1,", "x,y,7,inf,", "x,y,7,-z,", 'x,"y,7'],
)
@pytest.mark.parametrize("block_size", [16, 1 << 22])
def test_a_broken_row_is_placed_or_counted(write, monkeypatch, bad, block_size):
    monkeypatch.setattr("tgplug.io.parse.text.BLOCK_CHARACTERS", block_size)
    good = "a,b,1,2,\n" * 120 + '\n# pause\na,b,1,2,"two\nlines"\n' + "a,b,1,2,\n" * 5
    file = write(f"Title\nsrc,dst,t,weight,note\n{good}{bad}\nb,a,2,3,\n")
    with pytest.raises(DataError, match=r"line 132, .*skip_bad_rows"):
        read_events(file)
    with pytest.warns(UserWarning, match="Skipped 1 broken"):
        events, ids = read_events(file, skip_bad_rows=True)
    assert rows_of(events, ids) == [("a", "b", 1)] * 126 + [("b", "a", 2)]
    assert len(ids) == 2


@pytest.mark.parametrize("bipartite", [False, True])
@pytest.mark.parametrize("step", [1, 0.5, 10**16])
def test_many_blocks_agree_with_a_plain_loop(write, monkeypatch, bipartite, step):
    monkeypatch.setattr("tgplug.io.parse.text.BLOCK_CHARACTERS", 3000)
    drawn = np.random.default_rng(0).integers(400, size=(2000, 3)).tolist()
    rows = [(f"n{a}", f"n{b}", (t - 200) * step) for a, b, t in drawn]
    text = "src,dst,t\n" + "".join(f"{a},{b},{t}\n" for a, b, t in rows)
    events, ids = read_events(write(text), bipartite=bipartite)
    rows.sort(key=lambda row: row[2])
    assert rows_of(events, ids) == rows
    spaces = [[0], [1]] if bipartite else [[0, 1]]
    names = [n for ends in spaces for n in dict.fromkeys(row[e] for row in rows for e in ends)]
    assert ids.decode(range(len(ids))) == names


def test_a_later_file_is_read_like_the_first(write):
    first = read_table(write("user;item;date;w\na;x;13/01/1970;0,5\n"), ReadOptions())
    options = ReadOptions(**json.loads(json.dumps(first.options)))
    later = read_table(write("item;user;date;w\na;a;01/02/1970;1,234\n"), options, ids=first.ids)
    assert rows_of(later.events, later.ids) == [("a", "a", 31 * 86400)]
    assert (later.events.src.tolist(), later.events.dst.tolist(), len(first.ids)) == ([0], [2], 2)
    assert later.events.msg.item() == pytest.approx(1.234)
    quiet = read_table(write("user;item;date;w\n"), options, ids=first.ids)
    assert (quiet.events.msg.shape, quiet.events.t.tolist(), quiet.ids) == ((0, 1), [], first.ids)
    with pytest.raises(SettingError, match="contradicts"):
        read_events(write(CSV), bipartite=False, ids=first.ids)


def test_a_later_file_without_a_header_loses_no_row(write):
    first = read_table(write("a,b,1\n"), ReadOptions())
    options = ReadOptions(**first.options)
    with pytest.raises(DataError, match="line 1"):
        read_table(write("a,b,soon\n"), options, ids=first.ids)
    assert read_table(write(""), options, ids=first.ids).events.t.tolist() == []


@pytest.mark.parametrize(
    ("name", "count", "nodes", "bipartite", "first_time", "features"),
    [
        ("wikipedia.csv", 157_474, 9_227, True, 0, 0),
        ("bitcoin-otc.csv", 35_592, 5_881, False, 1289241911.72836, 0),
        ("formats/jodie-lastfm-head.csv", 39, 45, True, 0, 2),
        ("formats/ml_enron-head.csv", 300, 14, False, 0, 0),
        ("formats/snap-collegemsg-head.txt", 2000, 333, False, 1082040961, 0),
        ("formats/taobao-userbehavior-head.csv", 2000, 1626, True, 1511539264, 0),
    ],
)
def test_real_files(real_data, name, count, nodes, bipartite, first_time, features):
    events, ids = read_events(real_data / name)
    assert (len(events.t), len(ids), ids.bipartite) == (count, nodes, bipartite)
    assert events.t[0].item() == first_time
    assert (events.msg.shape[1] if "msg" in events else 0) == features


def test_later_tables_keep_the_feature_columns(write):
    _, ids = read_events(write("user,item,time,price,qty\na,x,1,9.5,2\n"))
    tensors = ids.to_tensors()
    ids = IdMap.from_tensors(tensors)
    for _ in range(2):
        events, ids = read_events(write("user,item,time,qty,tax,price\nb,x,2,3,1,7.5\n"), ids=ids)
        assert events.msg.tolist() == [[7.5, 3]]
    assert read_events(write("user,item,time\n"), ids=ids)[0].msg.shape == (0, 2)
    renamed = write("user,item,time,cost,qty\nb,x,2,7.5,3\n")
    with pytest.raises(DataError, match="earlier events had the feature column 'price'") as error:
        read_events(renamed, ids=ids)
    assert "--features" not in str(error.value)
    assert read_events(renamed, features=["cost", "qty"], ids=ids)[0].msg.tolist() == [[7.5, 3]]
    del tensors["feature_columns"]
    assert read_events(renamed, ids=IdMap.from_tensors(tensors))[0].msg.tolist() == [[7.5, 3]]


def test_later_tables_gain_no_features(write):
    _, ids = read_events(write(CSV), features=[])
    assert "msg" not in read_events(write(CSV), ids=ids)[0]


def test_ids_must_be_a_map(write):
    with pytest.raises(SettingError, match="ids must be an IdMap, not tuple"):
        read_events(write(CSV), ids=read_events(write(CSV)))


@pytest.mark.parametrize("skip", [False, True])
@pytest.mark.parametrize("cell", ["toys", ""])
def test_a_column_without_numbers_is_not_blamed_on_its_rows(write, skip, cell):
    file = write(f"user,item,time,price,kind\na,x,1,2,{cell}\nb,x,2,3,{cell}\n")
    with pytest.raises(
        DataError, match=r"'kind', .* is not a finite.*features=\['price'\]"
    ) as error:
        read_events(file, features=["price", "kind"], skip_bad_rows=skip)
    assert "skip" not in str(error.value).partition("In line")[2]


def test_weights_follow_their_events(write):
    events, ids = read_events(write(CSV), weight="Weight", features=[])
    assert (events.weight.tolist(), "msg" in events) == ([2, 4, 1.5, -0.25], False)
    assert read_events(write(HEADER), weight="weight", ids=ids)[0].weight.shape == (0,)
    assert read_events(write("a,b,5,9\n"), weight=2)[0].t.tolist() == [9]


def test_an_event_knows_its_line(write):
    assert read_table(write("Title\n" + CSV), ReadOptions()).place(1) == "line 6"
