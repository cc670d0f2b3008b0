"""Turns equations into MathML at build time, so that the site needs no script from elsewhere.

Chromium and Safari never break a `<math>` across lines, so a displayed equation is cut into pieces
that `site.css` wraps: first between its clauses, and then between their terms.
"""

import html
import re

from latex2mathml.converter import convert

_EQUATION = re.compile(r'<(span|div) class="arithmatex">\\[(\[](.*?)\\[)\]]</\1>', re.DOTALL)
_TOKEN = re.compile(r"(?P<open>[({]|\\left\b|\\begin\b)|(?P<close>[)}]|\\right\b|\\end\b)| ")
_NEW_TERM = re.compile(r" (?:[=+-]|\\,) ")


def on_page_content(content: str, **_: object) -> str:
    def render(match: re.Match[str]) -> str:
        latex = html.unescape(match[2])
        if match[1] == "span":
            return f'<span class="math">{_mathml(latex, "inline")}</span>'
        clauses = ("".join(map(_mathml, terms(clause))) for clause in latex.split(r"\qquad"))
        return f'<div class="math"><span>{"</span><span>".join(clauses)}</span></div>'

    return _EQUATION.sub(render, content)


def terms(latex: str) -> list[str]:
    r"""`latex`, cut before each spaced `=`, `+`, `-` or `\,` outside braces and parentheses."""
    pieces = []
    start = 0
    depth = 0
    for token in _TOKEN.finditer(latex):
        depth += bool(token["open"]) - bool(token["close"])
        if not depth and _NEW_TERM.match(latex, token.start()):
            pieces.append(latex[start : token.start()])
            start = token.start()
    pieces.append(latex[start:])
    # An empty operand keeps a leading sign from being set as a unary one.
    return [pieces[0], *("{}" + piece for piece in pieces[1:])]


def _mathml(latex: str, display: str = "block") -> str:
    # A norm's bars would otherwise stretch to the tallest thing in their row.
    bar = '<mo stretchy="false" lspace="0" rspace="0">&#x02016;'
    return convert(latex, display=display).replace("<mo>&#x02016;", bar)
