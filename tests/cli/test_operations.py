import errno
import io
import os
import subprocess
import sys

import pandas as pd
import pytest
from typer.testing import CliRunner

from tests.cli.support import run
from tests.deployment.support import DAYS, ORDERS, PAST, QUICK
from tgplug import plots
from tgplug.cli import app, main
from tgplug.deployment import Deployment


@pytest.fixture
def folder(tmp_path):
    names = {"user-01": "李", "i1": "чай"}
    deployed = Deployment.fit(PAST.replace(names), tmp_path / "run", model="recency")
    for day in DAYS[:3]:
        deployed.update(day.replace(names))
    return deployed.folder


def shell(*arguments, code="", **variables):
    script = f"import atexit, sys\n{code}\nfrom tgplug.cli import main; main()"
    command, env = [sys.executable, "-c", script, *map(str, arguments)], os.environ | variables
    return subprocess.run(command, check=True, capture_output=True, env=env).stdout.decode()


def test_status_and_rollback_do_not_import_torch(folder, tmp_path):
    tell = "atexit.register(lambda: print('torch:', 'torch' in sys.modules))"
    shown = shell("status", folder, "--plot", tmp_path / "lead.png", code=tell, COLUMNS="120")
    assert "Version 4 holds 320 events" in shown and "Lead over recency" in shown
    assert "torch: False" in shown and (tmp_path / "lead.png").read_bytes()[1:4] == b"PNG"
    assert shell("rollback", folder, code=tell).split()[-3:] == ["280.", "torch:", "False"]


def test_the_check_fails_until_a_model_that_trails_is_fitted_again(capsys, tmp_path):
    regulars = ORDERS.assign(user=ORDERS.index % 40, item=[f"i{n % 40}" for n in ORDERS.index])
    deployed = Deployment.fit(regulars[:200], tmp_path, model="popularity")
    assert run(capsys, "status", tmp_path, "--check")["concerns"] == []
    deployed.update(regulars[200:240])
    (concern,) = run(capsys, "status", tmp_path)["concerns"]
    assert "lead over recency is gone" in concern
    run(capsys, "status", tmp_path, "--check", code=1)
    Deployment.fit(regulars[:240], tmp_path, model="recency", overwrite=True)
    assert run(capsys, "status", tmp_path, "--check")["lead"] == {}


def test_status_and_its_plot_tell_what_is_served_and_what_was_rejected(tmp_path):
    deployed = Deployment.fit(PAST, tmp_path, model="attentive", **QUICK)
    deployed.update(DAYS[0])
    DAYS[1].to_csv(tmp_path / "day.csv", index=False)
    said = CliRunner().invoke(app, ["update", str(tmp_path), str(tmp_path / "day.csv")]).output
    stood = deployed.status()
    assert stood["serving"] in said and f"lr={stood['lr']:.2g}" in said
    assert f"{stood['reference_lead']:+.3f} ± {stood['reference_margin']:.3f}" in said
    deployed.configure(lr=1e3)
    last = deployed.update(DAYS[2])
    rejection = f"Update 3 was rejected: {last['reason']}."
    shown = CliRunner().invoke(app, ["status", str(tmp_path)]).output
    assert last["discarded"] and rejection in shown and f"lr={last['lr']:.2g}" in shown
    assert last["serving"] in shown and f"{last['reference_lead']:+.3f} ±" in shown
    figure = plots.lead_over_time(deployed.status())
    rates, rejected = figure.axes[3].lines
    assert rates.get_ydata()[-1] == last["lr"] > 1 and rejected.get_xdata()[-1] == 3
    assert rejection in figure.get_supxlabel()


def test_each_command_says_how_many_events_are_left(capsys, folder, tmp_path):
    DAYS[3].to_csv(tmp_path / "day.csv", index=False)
    assert run(capsys, "update", folder, tmp_path / "day.csv", "--dry-run")["new_events"] == 40
    status = run(capsys, "status", folder)
    assert [version["events"] for version in status["versions"]] == [200, 240, 280, 320]
    assert (status["events"], status["lead"]["popularity"]["updates"]) == (320, 3)
    assert status["lead"]["popularity"]["margin"] >= 0
    assert run(capsys, "rollback", folder, "--to", 1)["events"] == 200
    left = int((PAST["user"] != "user-01").sum())
    assert run(capsys, "forget", folder, "--source", "李")["events"] == left
    assert run(capsys, "forget", folder, "--source", "李")["removed"] == 0
    assert "no version before" in run(capsys, "rollback", folder, code=2)
    for command in (["status"], ["rollback"], ["forget", "--source=a"], ["configure", "lr=1"]):
        assert "no checkpoint" in run(capsys, command[0], tmp_path / "no", *command[1:], code=2)
    assert not (tmp_path / "no").exists()


def test_settings_are_typed_as_in_a_shell(capsys, folder):
    typed = "lr=5e-4", "max-history = 1000", "guard=False", "sigma=None", "late=drop", "keep=2"
    result = run(capsys, "configure", folder, *typed)
    expected = {"lr": 5e-4, "max_history": 1000, "guard": False, "sigma": None, "late": "drop"}
    assert result["settings"].items() >= expected.items() and result["keep"] == 2
    assert run(capsys, "configure", folder) == result
    assert "NAME=VALUE" in run(capsys, "configure", folder, "lr", code=2)
    assert "no setting 'self'" in run(capsys, "configure", folder, "self=1", code=2)
    assert "lr must be" in run(capsys, "configure", folder, "lr=fast", code=2)


def test_a_full_disk_leaves_the_earlier_output(capsys, folder, tmp_path, monkeypatch):
    def fsync(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    out = tmp_path / "out" / "best.csv"
    out.parent.mkdir()
    run(capsys, "recommend", folder, "--out", out, "--among", "i2", "--among", "i3")
    before = out.read_bytes()
    assert set(pd.read_csv(out)["destination"]) == {"i2", "i3"}
    monkeypatch.setattr(os, "fsync", fsync)
    assert "No space left" in run(capsys, "recommend", folder, "--out", out, code=2)
    assert out.read_bytes() == before and list(out.parent.iterdir()) == [out]


def test_the_advice_for_one_period_works_and_embeddings_come_out(capsys, tmp_path):
    PAST.to_csv(tmp_path / "past.csv", index=False)
    folder = tmp_path / "run"
    fit = "fit", tmp_path / "past.csv", "--out", folder, "--periods", 1, "--epochs", 1
    assert "--advance event" in run(capsys, *fit, code=2)
    assert run(capsys, *fit, "--advance", "event", "--set", "meta_steps=0")["events"] == 200
    assert len(run(capsys, "similar", folder, "i1", "i2", "-k", 3)["similar"]) == 6
    for name, read in (("z.csv", pd.read_csv), ("z.parquet", pd.read_parquet)):
        size = run(capsys, "embeddings", folder, "--out", tmp_path / name, "--role", "source")
        assert read(tmp_path / name).set_index("source").shape == (12, size["width"])


def test_ids_survive_an_encoding_that_lacks_their_letters(folder, monkeypatch):
    terminal = io.TextIOWrapper(io.BytesIO(), encoding="cp1252", write_through=True)
    monkeypatch.setattr(sys, "stdout", terminal)
    monkeypatch.setattr(sys, "argv", ["tgplug", "recommend", str(folder), "--source", "李"])
    with pytest.raises(SystemExit, match="0"):
        main()
    assert b"\\u674e" in terminal.buffer.getvalue() and b"\\u0447" in terminal.buffer.getvalue()


def test_the_questions_are_asked_from_the_shell(capsys, folder):
    def asked(key, column, *arguments):
        return [row[column] for row in run(capsys, *arguments)[key]]

    visit = "recommend-for", folder, "i3", "i2", "--only-seen", "--exclude", "i2"
    assert asked("recommendations", "destination", *visit) == ["i3"]
    assert len(set(asked("audience", "source", "audience", folder, "i3", "-k", 5))) == 5
    assert "met before" in asked("reasons", "reason", "explain", folder, "李", "чай")
    assert "--among a --among b" in run(capsys, "recommend", folder, "--among", "i1,i2", code=2)


def test_periods_follow_the_calendar(capsys, tmp_path):
    past, folder = tmp_path / "past.csv", tmp_path / "run"
    PAST.to_csv(past, index=False)
    online = "online", past, "--model", "recency", "--period"
    assert run(capsys, *online, "1d")["periods"] == 9
    assert "2 period(s)" in run(capsys, *online, "1w", code=2)
    assert "such as 6h, 1d or 1w" in run(capsys, *online, "daily", code=2)
    assert "not both" in run(capsys, *online, "1d", "--periods", 5, code=2)
    run(capsys, "fit", past, "--out", folder, "--model", "popularity", "--period", "1d")
    assert stored_periods(folder) == 9
    run(capsys, "refit", folder, "--period", "1w")
    assert stored_periods(folder) == 2


def stored_periods(folder):
    return len(Deployment.open(folder).load_wrapper().model.history["period"].unique())
