import json
import sys

import pytest

from tests.continual.graphs import shop
from tests.continual.support import briefly  # noqa: F401
from tgplug import datasets
from tgplug.cli import main
from tgplug.continual.strategies import STRATEGIES


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    def run(*arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", ["tgplug", "continual", *arguments])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return run


def test_every_strategy_runs_with_no_download(run, monkeypatch):
    small = datasets.synthetic_open_graph(num_tasks=2, nodes_per_class=30)
    monkeypatch.setattr(datasets, "load", lambda name, seed: small)
    code, out, _ = run("--json", "--set", "epochs=1", "--set", "batch_size=512")
    report = json.loads(out)
    rows = {row["name"]: row for row in report["results"]}
    assert code == 0 and report["data"] == "synthetic" and list(rows) == list(STRATEGIES)
    default = rows[report["default"]]
    assert 90 < default["ap"] <= default["ap_task_aware"] <= 100
    assert default["af"] <= default["bwt"] and default["accuracy"][0][1] is None


def test_tables_in_the_users_own_ids_come_with_both_rules(run, tmp_path):
    events, labels = shop()
    events.to_csv(tmp_path / "orders.csv", index=False)
    labels.to_csv(tmp_path / "shelves.csv", index=False)
    flags = ["orders.csv", "--labels", "shelves.csv", "--strategy", "evidence"]
    assert "--classes-per-task" in run(*flags)[2] and "--labels" in run("orders.csv")[2]
    _, out, _ = run(*flags, "--classes-per-task", "2", "--seeds", "2", "--json")
    rows = {row["name"]: row for row in json.loads(out)["results"]}
    assert list(rows) == ["evidence", "majority", "vote"] and rows["vote"]["ap_std"] == 0
    assert [row["balanced_ap"] for row in rows.values()] == [100, 25, 100]


def test_a_table_and_a_plot_from_an_otgnet_file(run, tmp_path):
    lines = [f"{n},{n + 4},{n % 4},{n % 4},{n}" for n in range(1, 30)]
    (tmp_path / "mine.csv").write_text("\n".join(["u,i,label_u,label_i,ts", *lines]))
    flags = ["--classes-per-task", "2", "--strategy", "nforgot,evidence", "--set", "beta=0"]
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
