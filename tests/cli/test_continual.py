import json
import sys

import pytest

from tgplug.cli import main
from tgplug.continual.catalog import STRATEGIES


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    def run(*arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", ["tgplug", "continual", *arguments])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return run


def test_every_strategy_runs_with_no_download(run):
    code, out, _ = run("--json", "--set", "epochs=1", "--set", "batch_size=512")
    report = json.loads(out)
    rows = {row["name"]: row for row in report["results"]}
    assert code == 0 and report["data"] == "synthetic" and list(rows) == list(STRATEGIES)
    default = rows[report["default"]]
    assert 90 < default["ap"] <= default["ap_task_aware"] <= 100
    assert default["af"] <= default["bwt"] and default["accuracy"][0][1] is None


def test_a_table_and_a_plot_from_an_otgnet_file(run, tmp_path):
    lines = [f"{n},{n + 4},{n % 4},{n % 4},{n}" for n in range(1, 30)]
    (tmp_path / "mine.csv").write_text("\n".join(["u,i,label_u,label_i,ts", *lines]))
    flags = ["--classes-per-task", "2", "--strategy", "nforgot,analytic", "--set", "beta=0"]
    code, out, _ = run("mine.csv", *flags, "--model", "tgn", "--plot", "matrix.png")
    assert code == 0 and "33 nodes, 4 classes, 2 tasks" in out and "(default)" in out
    assert (tmp_path / "matrix.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["wikipedia"], "neither a file nor a data set with classes"),
        (["--strategy", "analytic,magic"], "'magic'"),
        (["--strategy", "analytic", "--set", "alpha=1"], "ridge"),
        (["--set", "lr=fast"], "'fast'"),
        (["--model", "edgebank"], "'tgat'"),
        (["--plot", "matrix.txt"], ".png"),
    ],
)
def test_bad_input_exits_2_before_any_work(run, arguments, cause):
    code, out, err = run(*arguments)
    assert (code, out) == (2, "") and cause in err and "Traceback" not in err
