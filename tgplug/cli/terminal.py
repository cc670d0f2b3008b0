"""What the commands print: progress to standard error, results to standard output."""

import json
import sys
import textwrap
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import datetime, timedelta
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from tgplug.deployment.folder import without_nan


def printable(text: object) -> str:
    """`text` with control characters spelled out, so that a user's id cannot drive a terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(text))


@contextmanager
def progress_bars() -> Iterator[Callable[[str, int, int], None]]:
    """A progress callback that draws one bar per stage on standard error."""
    label = TextColumn("{task.description}", markup=False)
    columns = label, BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    with Progress(*columns, console=Console(stderr=True), redirect_stdout=False) as bars:
        tasks: dict[str, Any] = {}

        def report(stage: str, done: int, total: int) -> None:
            if stage not in tasks:
                tasks[stage] = bars.add_task(printable(stage))
            bars.update(tasks[stage], completed=done, total=total)

        yield report


@contextmanager
def plain_warnings() -> Iterator[None]:
    """Show the library's warnings as sentences on standard error, without a file and a line."""
    with warnings.catch_warnings():
        warnings.simplefilter("always", UserWarning)
        warnings.showwarning = lambda message, *_, **__: print(printable(message), file=sys.stderr)
        yield


def within(name: str, progress: Callable[[str, int, int], None]) -> Callable[[str, int, int], None]:
    """`progress`, with `name` before each stage."""
    return lambda stage, done, total: progress(f"{name}: {stage}", done, total)


def print_json(result: Mapping[str, Any]) -> None:
    """One strict JSON object, in which a figure that does not exist is null."""
    print(json.dumps(without_nan(result), allow_nan=False))


def print_result(result: Mapping[str, Any], sentence: str, *, as_json: bool) -> None:
    if as_json:
        print_json(result)
    else:
        print(printable(sentence))


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table()
    for index, name in enumerate(header):
        table.add_column(Text(name), justify="right" if index else "left", overflow="fold")
    for row in rows:
        table.add_row(*(Text(_shown(cell)) for cell in row))
    print(printable(title))  # As the table's own title, it would wrap at the table's width.
    Console().print(table)


def print_legend(meanings: Mapping[str, str]) -> None:
    """What a table's terms mean, one to a line."""
    indent = max(map(len, meanings)) + 2
    width = max(Console().width, 2 * indent)
    for term, meaning in meanings.items():
        line = f"{term:{indent}}{meaning}"
        print(textwrap.fill(line, width, subsequent_indent=" " * indent))


def shown_time(t: float, *, is_date: bool) -> str:
    return f"{datetime(1970, 1, 1) + timedelta(seconds=t)} UTC" if is_date else str(t)


def _shown(cell: object) -> str:
    if without_nan(cell) is None:
        return "–"
    return f"{cell:.3f}" if isinstance(cell, float) else printable(cell)
