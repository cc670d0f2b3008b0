"""Faults of the site and of the help that a strict build does not notice."""

import html
import re
import runpy
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

from tgplug.cli import app

DOCS = Path(__file__).parents[1] / "docs"


def hook(name):
    return runpy.run_path(str(DOCS / "hooks" / f"{name}.py"))


def commands(command=None, path=()):
    command = command or typer.main.get_command(app)
    yield path, command
    for name, inner in getattr(command, "commands", {}).items():
        yield from commands(inner, (*path, name))


def test_every_formula_wraps_into_pieces_that_fit_a_phone():
    pytest.importorskip("latex2mathml")
    render = hook("mathml")["on_page_content"]
    pages = "".join(page.read_text("utf-8") for page in DOCS.glob("*.md"))
    formulas = re.findall(r"^\$\$(.*?)\$\$", pages, re.DOTALL | re.MULTILINE)
    assert formulas
    for latex in formulas:
        shown = render(f'<div class="arithmatex">\\[{html.escape(latex)}\\]</div>')
        for piece in shown.split("</math>"):
            assert len(html.unescape(re.sub(r"<[^>]+>", "", piece))) <= 32, latex


def test_every_flag_is_one_word_of_the_search_index():
    flags = {name for _, c in commands() for p in c.params for name in p.opts if name[0] == "-"}
    text = " ".join(f"<code>{flag}</code>" for flag in flags)
    (section,) = hook("search")["rewritten"]([{"location": "cli/", "title": "", "text": text}])
    words = set(re.split(r"<[^>]+>|[\s-]", section["text"]))
    assert {"--exclude-seen", "-k"} <= flags
    assert {flag.replace("-", "\N{HYPHEN}") for flag in flags} <= words


def test_a_shared_method_is_one_hit_and_the_others_name_their_class():
    methods = {"A.undo": "Undo.", "B.undo": "Undo.", "A.fit": "On labels.", "B.fit": "On links."}
    sections = [
        {"location": f"api/#tgplug.{name}", "title": name[2:], "text": text}
        for name, text in methods.items()
    ]
    hits = hook("search")["rewritten"](sections)
    assert [hit["title"] for hit in hits] == ["B.undo", "A.fit", "B.fit"]


def test_no_help_is_cut_short_in_a_narrow_terminal(monkeypatch):
    monkeypatch.setattr("typer.rich_utils.MAX_WIDTH", 80)
    for path, command in commands():
        shown = CliRunner().invoke(app, [*path, "--help"]).output
        parts = [command, *command.params, *getattr(command, "commands", {}).values()]
        texts = [part.help.split("\n\n")[0] for part in parts]
        assert not [word for word in " ".join(texts).split() if word not in shown], path
        assert "…" not in shown, path
