import openpyxl
import pandas as pd
import pytest

from tests.cli.support import run
from tgplug.cli.output import write_table

IDS = ["4006381333931", "0012", "3f2a1c9e-0b1d-4c5e-8f00-1234567890ab", "-1", "+4917", "é; x", "NA"]
FORMULAS = {
    "=1+1": "'=1+1",
    " @SUM(1)": "' @SUM(1)",
    "-2+3": "'-2+3",
    "a;=1+1;": "a;'=1+1;",
    'a;"+A1"': 'a;\'"+A1"',
    "a\t=1\n=2": "a\t'=1\n'=2",
}
AS_TEXT = {"dtype": {"destination": str}, "keep_default_na": False}
READERS = {
    ".csv": lambda file: pd.read_csv(file, **AS_TEXT),
    ".TSV": lambda file: pd.read_csv(file, sep="\t", **AS_TEXT),
    ".xlsx": lambda file: pd.read_excel(file, **AS_TEXT),
    ".parquet": pd.read_parquet,
    ".json": lambda file: pd.read_json(file, dtype=False),
    ".jsonl": lambda file: pd.read_json(file, lines=True, dtype=False),
}


def test_out_writes_the_format_that_it_names_with_exact_ids(capsys, tmp_path):
    events = pd.DataFrame({"user": "ann", "item": IDS, "time": range(len(IDS))})
    events.to_parquet(file := tmp_path / "events")
    run(capsys, "fit", file, "--out", tmp_path / "run", "--model", "recency", "--periods", 2)
    for suffix, read in READERS.items():
        run(capsys, "recommend", tmp_path / "run", "--out", out := tmp_path / f"r{suffix}")
        assert read(out)["destination"].tolist() == IDS[::-1]
    assert "must end in" in run(capsys, "recommend", "run", "--out", tmp_path / "r.xls", code=2)


@pytest.mark.parametrize("kind", ["str", "object", "string"])
def test_what_a_spreadsheet_would_run_stays_text(tmp_path, kind):
    names = pd.Series([*FORMULAS, "#N/A"], dtype=kind)
    table = pd.DataFrame({"destination": names, "score": -0.5, "seen": True})
    write_table(tmp_path / "r.csv", table)
    assert READERS[".csv"](tmp_path / "r.csv")["destination"][:-1].tolist() == [*FORMULAS.values()]
    write_table(tmp_path / "r.xlsx", table)
    rows = list(openpyxl.load_workbook(tmp_path / "r.xlsx").active)[1:]
    assert [(row[0].value, row[0].data_type) for row in rows] == [(name, "s") for name in names]
    assert {(row[1].value, row[2].value) for row in rows} == {(-0.5, True)}
