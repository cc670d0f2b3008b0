import subprocess
import sys

import pytest
import typer

from tests.cli.support import run, write_events
from tests.user_models import stream
from tgplug import RecencyPrior, __version__
from tgplug.cli import app, measure
from tgplug.evaluation import evaluate_online
from tgplug.graph import Events, as_events
from tgplug.graph.events import split_periods
from tgplug.io import read_attributes, read_events
from tgplug.models import NodeAttributes, build_model
from tgplug.models.catalog import HEURISTICS
from tgplug.online.settings import PRESETS


@pytest.fixture
def file(tmp_path):
    return write_events(tmp_path / "events.csv", stream(400, items=40))


def test_online_always_shows_the_heuristics(capsys, file, tmp_path):
    plot = tmp_path / "result.png"
    result = run(capsys, "online", file, "--periods", 4, "--epochs", 1, "--plot", plot)
    rows = {row["name"]: row for row in result["results"]}
    assert list(rows) == ["frozen", "default", "recency", "popularity"]
    assert (result["default"], result["model"]) == ("default", "attentive + prior")
    assert rows["recency"]["ndcg@20"] > rows["popularity"]["ndcg@20"] > 0
    assert plot.read_bytes().startswith(b"\x89PNG")
    rule = run(capsys, "online", file, "--periods", 8, "--model", "edgebank")
    assert [row["name"] for row in rule["results"]] == ["edgebank", "recency", "popularity"]


def test_online_with_attributes_and_seeds_equals_the_library(capsys, file, tmp_path):
    items = tmp_path / "items.csv"
    items.write_text("item,kind\n" + "".join(f"{i:03},k{i % 3}\n" for i in range(12, 60)))
    flags = "--periods", 4, "--epochs", 1, "--strategy", "frozen", "--destination-features", items
    row = run(capsys, "online", file, *flags, "--seeds", 2)["results"][0]
    events, ids = read_events(file)
    frame, found = read_attributes(items, ids).frame, []
    for seed in (0, 1):
        attributes = NodeAttributes(destinations=frame[frame.index < len(ids)])
        past = Events.cat(split_periods(as_events(events), 4)[:3])
        model = build_model("attentive", past, num_nodes=len(ids), attributes=attributes, seed=seed)
        options = {"periods": 4, "offline": 3, "validation": 0, "epochs": 1, "seed": seed}
        result = evaluate_online(RecencyPrior(model), events, strategy="frozen", **options)
        found.append(result.test["ndcg@20"])
    assert row["ndcg@20"] == pytest.approx(sum(found) / 2) and row["ndcg@20_std"] > 0


def test_tgb_labels_online_updates(capsys, tmp_path):
    file = write_events(tmp_path / "events.csv", stream(200, items=40))
    frozen = run(capsys, "tgb", file, "--epochs", 1, "--batch-size", 1)
    updated = run(capsys, "tgb", file, "--model", "tgn", "--epochs", 1, "--update-every", 30)
    assert frozen["weights"] == "frozen" and "not for the leaderboard" in updated["weights"]
    assert frozen["test_mrr"] > 0.3  # Chance among 40 is 0.11.


@pytest.mark.parametrize(
    ("model", "batch_size", "expected"),
    [("edgebank", 200, (0.527, 0.495)), ("recency", 1, (0.842, 0.821))],
)
def test_the_leaderboards_heuristics(capsys, real_data, model, batch_size, expected):
    result = run(
        capsys, "tgb", real_data / "wikipedia.csv", "--model", model, "--batch-size", batch_size
    )
    assert (result["val_mrr"], result["test_mrr"]) == pytest.approx(expected, abs=0.002)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--model", "gpt"], "(--model) must be one of"),
        (["--strategy", "hope"], "--strategy must be one of"),
        (["--model", "recency", "--prior"], "needs a learned model"),
        (["--periods", "500"], "too few for 500 periods"),
        (["--device", "tpu"], "not available"),
        (["--plot", "result.txt"], "must end in"),
        (["--seed", "-1"], "seed"),
    ],
)
def test_bad_options_exit_2_with_the_cause(capsys, file, flags, message):
    assert message in run(capsys, "online", file, *flags, code=2)


def printed(capsys, *arguments):
    app(list(map(str, arguments)), standalone_mode=False)
    return capsys.readouterr()


def test_tables_come_with_their_legends(capsys, file, tmp_path):
    def explained(out):
        return {line.split("  ")[0] for line in out.splitlines()}

    plot = tmp_path / "result.svg"
    out, err = printed(capsys, "online", file, "--periods", 8, "--model", "recency", "--plot", plot)
    assert explained(out) >= {"recency", "popularity", "repeats", "novel", "update s"}
    assert set(measure._ROW_MEANINGS) == {*PRESETS, *HEURISTICS}
    assert f"Wrote {plot}" in err
    out, _ = printed(capsys, "tgb", file, "--model", "recency")
    assert explained(out) >= {"events", "model", "weights", "negatives"}
    out, _ = printed(capsys, "continual", "--strategy", "analytic")
    assert explained(out) >= {"AP", "AF", "BWT", "learned", "aware", "sec", "kB"}


def test_the_commands_start_without_the_large_libraries():
    absent = "import sys; sys.modules.update(torch=None, pandas=None, scipy=None);"
    code = absent + "from tgplug.cli import main; main()"
    out = subprocess.check_output([sys.executable, "-c", code, "--version"], text=True)
    assert out == f"tgplug {__version__}\n"


def test_every_option_has_help():
    commands = list(typer.main.get_command(app).commands.values())
    commands += [inner for group in commands for inner in getattr(group, "commands", {}).values()]
    assert {"online", "links", "predict"} <= {command.name for command in commands}
    assert not [p.name for command in commands for p in command.params if not p.help]
