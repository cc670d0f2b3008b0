"""The examples, the README's snippet and the docs' figures cannot rot."""

import importlib
import pkgutil
import re
import runpy
from functools import partialmethod
from pathlib import Path

import pytest
from PIL import Image

import tgplug
from benchmarks import charts, results, tables
from benchmarks.__main__ import scripts
from tests.continual.support import few_inner_steps

ROOT = Path(__file__).parents[1]


@pytest.fixture
def short_training(monkeypatch):
    """Shorter training takes the same path. What an example sets by itself stays."""
    wrapper = tgplug.OnlineMetaWrapper
    monkeypatch.setattr(wrapper, "__init__", partialmethod(wrapper.__init__, steps=3))
    monkeypatch.setattr(wrapper, "fit", partialmethod(wrapper.fit, epochs=1))
    with few_inner_steps():
        yield


@pytest.mark.parametrize("script", sorted((ROOT / "examples").glob("*.py")), ids=lambda p: p.name)
def test_each_example_runs_and_is_on_the_site(script, capsys, short_training):
    runpy.run_path(str(script), run_name="__main__")
    printed = capsys.readouterr().out
    assert printed and "nan" not in printed
    assert any(f"examples/{script.name}" in p.read_text("utf-8") for p in ROOT.glob("docs/*.md"))


def test_the_snippets_of_the_readme_run(tmp_path, monkeypatch, short_training):
    from tests.user_models import stock_tgn, stream

    monkeypatch.chdir(tmp_path)
    events = stream(400, items=30)
    names = dict(
        zip(("memory", "gnn", "link_pred", "neighbor_loader"), stock_tgn(42, 2), strict=True)
    )
    names |= {"history": events[:360], "todays_events": events[360:], "users": [0, 1]}
    readme = (ROOT / "README.md").read_text("utf-8")
    for snippet in re.findall(r"```python\n(.*?)```", readme, re.DOTALL):
        exec(snippet, names)
    assert len(names["best"]) == 2 and names["report"].events > 0


@pytest.mark.parametrize("page", tables.PAGES, ids=lambda p: p.relative_to(ROOT).as_posix())
def test_the_tables_are_those_of_the_benchmarks(page):
    assert page.read_text("utf-8") == tables.rewritten(page), "Run python -m benchmarks tables"


def test_the_readme_has_no_figure_that_was_typed_in():
    readme = ROOT / "README.md"
    typed = re.sub(r"<!-- table .*?<!-- end -->", "", readme.read_text("utf-8"), flags=re.DOTALL)
    assert readme in tables.PAGES
    assert not re.findall(r"\b0\.\d+|\d%|\d s\b", typed)


def test_each_result_names_a_command_that_exists():
    commands = {f"python -m benchmarks {name}" for name in scripts()}
    recorded = {" ".join(results.load(name)["command"].split()[:4]) for name in results.names()}
    assert recorded and recorded <= commands


@pytest.mark.parametrize("name", charts.CHARTS)
def test_the_charts_are_those_of_the_benchmarks(name):
    with Image.open(charts.FOLDER / f"{name}.png") as image:
        drawn = image.info["Description"]
    assert drawn == charts.CHARTS[name]().description, "Run python -m benchmarks charts"


def test_every_public_name_is_in_the_reference():
    reference = (ROOT / "docs" / "api.md").read_text("utf-8")
    for package in pkgutil.iter_modules(tgplug.__path__, "tgplug."):
        if package.ispkg and hasattr(importlib.import_module(package.name), "__all__"):
            assert f"::: {package.name}\n" in reference
    assert all(getattr(tgplug, name) for name in tgplug.__all__)
