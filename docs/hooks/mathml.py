"""Turns equations into MathML at build time, so that the site needs no script from elsewhere."""

import html
import re

from latex2mathml.converter import convert

_EQUATION = re.compile(r'<(span|div) class="arithmatex">\\[(\[](.*?)\\[)\]]</\1>', re.DOTALL)


def on_page_content(content: str, **_: object) -> str:
    def render(match: re.Match[str]) -> str:
        tag, display = match[1], "block" if match[1] == "div" else "inline"
        return f'<{tag} class="math">{convert(html.unescape(match[2]), display=display)}</{tag}>'

    return _EQUATION.sub(render, content)
