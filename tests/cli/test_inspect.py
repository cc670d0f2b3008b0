import json
import subprocess
import sys

import pytest

from tgplug import datasets
from tgplug.cli import main
from tgplug.cli.options import load_links
from tgplug.errors import DataError, SettingError


@pytest.fixture
def inspect(tmp_path, monkeypatch, capsys):
    def run(text, *flags):
        (tmp_path / "events.csv").write_text(text)
        monkeypatch.setattr(
            sys, "argv", ["tgplug", "inspect", str(tmp_path / "events.csv"), *flags]
        )
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return run


def test_json_holds_what_was_understood(inspect):
    text = "user,item,date,label\na,a,1970-01-02,0\na,a,1970-01-03,1\nb,a,1970-01-01,0\nb,a,,0\n"
    code, out, err = inspect(text, "--json", "--skip-bad-rows")
    expected = {
        "events": 3,
        "sources": 2,
        "destinations": 1,
        "bipartite": True,
        "first_time": 0,
        "last_time": 2 * 86400,
        "repeat_share": pytest.approx(1 / 3),
        "ignored_columns": ["label"],
        "skipped_rows": 1,
    }
    assert {key: json.loads(out)[key] for key in expected} == expected
    assert code == 0
    assert "Skipped 1" in err


def test_flags_reach_the_reader(inspect):
    flags = (
        "--src 1 --dst a --time c --features d,e --monthfirst --bipartite --separator tab --json"
    )
    result = json.loads(inspect("a\tb\tc\td\te\nx\ty\t02/01/1970\t1\t2\n", *flags.split())[1])
    assert result["columns"] == {"src": "b", "dst": "a", "time": "c", "features": ["d", "e"]}
    assert (result["first_time"], result["bipartite"]) == (31 * 86400, True)


def test_names_in_the_table_stay_text(inspect):
    _, out, _ = inspect("src,dst,t,[red]\x1b[2J\na,b,2024-01-31,x\n")
    assert "[red]\\x1b[2J" in out
    assert "2024-01-31 00:00:00 UTC" in out


def test_bad_input_exits_2_with_the_cure(inspect):
    code, out, err = inspect("src,dst,t\na,b,01/02/2024\n", "--json")
    assert (code, out) == (2, "")
    assert "--dayfirst" in err


def test_data_is_a_file_a_folder_or_a_name(tmp_path, monkeypatch):
    monkeypatch.setenv("TGPLUG_DATA", str(tmp_path))
    (tmp_path / "wikipedia.csv").write_text("".join(f"{n % 3} {n % 4} {n}\n" for n in range(20)))
    from_file = load_links(str(tmp_path / "wikipedia.csv"), {})
    assert (from_file.name, from_file.read_options["time"], len(from_file.ids)) == (
        "wikipedia",
        2,
        4,
    )
    assert len(load_links("wikipedia", {}).ids) == 7
    folder = datasets.export_tgb(from_file, tmp_path)
    assert load_links(str(folder), {}).test_mask.tolist() == [False] * 17 + [True] * 3
    with pytest.raises(SettingError, match="leave out --src"):
        load_links("wikipedia", {"src": "1"})
    with pytest.raises(DataError, match="data set of classes"):
        load_links("newsgroups", {})
    with pytest.raises(DataError, match=r"does not exist.*collegemsg"):
        load_links("absent.csv", {})


def test_the_flags_load_no_heavy_library():
    check = "import sys, tgplug.cli; sys.exit(bool({'torch', 'pandas'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", check], check=False).returncode == 0


def test_each_ignored_column_has_its_reason(inspect):
    text = "user,item,time,kind,label,order,price\n" + "".join(
        f"a,b,{n},toys,0,{100 + n},2\n" for n in range(6)
    )
    result = json.loads(inspect(text, "--json", "--features", "none")[1])
    assert dict(zip(result["ignored_columns"], result["ignored_because"], strict=True)) == {
        "kind": "text",
        "label": "label, id or time by its name",
        "order": "counter",
        "price": "not among the features",
    }
    assert "kind (text)" in inspect(text)[1]
