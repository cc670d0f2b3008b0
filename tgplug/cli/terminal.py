"""What the commands print: progress to standard error, results to standard output."""

import sys
import textwrap
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from tgplug.deployment.folder import without_nan

_OUTCOMES = {
    "already_learned": "These events were learned before, so they changed nothing.",
    "described": "Read the attributes of {:,} nodes.",
    "late": "Late events: {:,}.",
    "known": "Left out {:,} events that the history already holds.",
    "forgotten": "Left out {:,} row(s) of forgotten or dropped ids.",
    "replaced": "Took out {:,} events that the table replaces.",
    "reason": "Kept the earlier weights: {}.",
    "waiting": "Training waits for more events than these {:,}.",
}
_SERVED = {
    "learner": "the learner's weights",
    "earlier": "weights from an earlier update",
    "reference": "the reference weights, which are those of the fit",
}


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
        warnings.simplefilter("default", UserWarning)
        warnings.showwarning = lambda text, *_, **__: say(f"Warning: {text}", aside=True)
        yield


def within(name: str, progress: Callable[[str, int, int], None]) -> Callable[[str, int, int], None]:
    """`progress`, with `name` before each stage."""
    return lambda stage, done, total: progress(f"{name}: {stage}", done, total)


def say(sentence: str, *, aside: bool = False) -> None:
    print(printable(sentence), file=sys.stderr if aside else None)


def print_outcomes(result: Mapping[str, Any]) -> None:
    """What an update of either kind did, apart from adding what was new."""
    for key, sentence in _OUTCOMES.items():
        if result.get(key):
            say(sentence.format(result[key]))


def print_served(result: Mapping[str, Any]) -> None:
    """Which weights an update, or the last one that trained, left in service."""
    if result.get("lr") is None:
        return
    say(f"It serves {_SERVED[result['serving']]}, and last trained at lr={result['lr']:.2g}.")
    if lead := with_margin(result["reference_lead"], result["reference_margin"]):
        say(f"Their lead over the reference, in mean reciprocal rank, is {lead}.")


def with_margin(mean: float | None, margin: float | None) -> str | None:
    if mean is None:
        return None
    return f"{mean:+.3f}" + ("" if margin is None else f" ± {margin:.3f}")


def print_table(title: str, header: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    if sys.stdout is None:  # As under --json, where laying out many rows would be wasted.
        return
    table = Table()
    for index, name in enumerate(header):
        table.add_column(Text(name), justify="right" if index else "left", overflow="fold")
    for row in rows:
        table.add_row(*(Text(_shown(cell)) for cell in row))
    say(title)  # As the table's own title, it would wrap at the table's width.
    Console().print(table)


def print_legend(meanings: Mapping[str, str]) -> None:
    """What a table's terms mean, one to a line."""
    indent = max(map(len, meanings)) + 2
    width = max(Console().width, 2 * indent)
    for term, meaning in meanings.items():
        line = f"{term:{indent}}{meaning}"
        print(textwrap.fill(line, width, subsequent_indent=" " * indent))


def _shown(cell: object) -> str:
    if without_nan(cell) is None:
        return "–"
    return f"{cell:.3f}" if isinstance(cell, float) else printable(cell)
