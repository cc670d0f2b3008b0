"""What the commands put out: progress to standard error, results to standard output or a file.

In every format, a user's ids stay exact, and stay text.
"""

import io
import math
import re
import sys
import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from tgplug.errors import SettingError
from tgplug.storage.files import write_whole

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
# A spreadsheet may also begin a cell after a semicolon, a tab or a line end, in spite of quotes.
_FORMULA = re.compile(r'(?:^|(?<=[;\t\r\n]))(?=[ "]*[-+=@＝＋－＠])(?![-+]?[\d.]*\Z)')
_NOT_IN_XML = re.compile("[\0-\x08\x0b-\x1f\ufffe\uffff]")
_SHEET_ROWS = 1_048_575


def printable(text: object) -> str:
    """`text` with control characters spelled out, so that a user's id cannot drive a terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(text))


@contextmanager
def progress_bars() -> Iterator[Callable[[str, int, int], None]]:
    """A progress callback that draws one bar per stage on standard error."""
    label = TextColumn("{task.description}", markup=False)
    columns = label, BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    with Progress(*columns, console=Console(stderr=True), redirect_stdout=False) as bars:
        bar = cache(lambda stage: bars.add_task(printable(stage)))
        yield lambda stage, done, total: bars.update(bar(stage), completed=done, total=total)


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
    if cell is None or (isinstance(cell, float) and not math.isfinite(cell)):
        return "–"
    return f"{cell:.3f}" if isinstance(cell, float) else printable(cell)


def _text(table: Any, separator: str = ",") -> bytes:
    escaped = table.replace(_FORMULA, "'", regex=True)
    return escaped.to_csv(sep=separator, index=False, lineterminator="\r\n").encode("utf-8-sig")


def _workbook(table: Any) -> bytes:
    import pandas as pd

    if len(table) > _SHEET_ROWS:
        raise SettingError(f"A sheet holds {_SHEET_ROWS:,} rows. Write .parquet or .csv instead.")
    with pd.ExcelWriter(file := io.BytesIO(), engine="openpyxl") as writer:
        table.replace(_NOT_IN_XML, "\ufffd", regex=True).to_excel(writer, index=False)
        cells = (cell for row in writer.book.active for cell in row)
        for cell in (cell for cell in cells if isinstance(cell.value, str)):
            cell.data_type = "s"  # Not a formula, as openpyxl makes of "=1+1".
            cell.number_format = "@"
    return file.getvalue()


FORMATS: dict[str, Callable[[Any], bytes]] = {
    ".csv": _text,
    ".txt": _text,
    ".tsv": partial(_text, separator="\t"),
    ".parquet": lambda table: table.to_parquet(index=False),
    ".json": lambda table: table.to_json(orient="records").encode(),
    ".jsonl": lambda table: table.to_json(orient="records", lines=True).encode(),
    ".xlsx": _workbook,
}


def write_table(path: Path, table: Any) -> None:
    write_whole(path, FORMATS[path.suffix.lower()](table))


def save_plot(figure: Any, path: Path) -> None:
    image = io.BytesIO()
    figure.savefig(image, format=path.suffix[1:].lower())
    write_whole(path, image.getvalue())
    say(f"Wrote {path}.", aside=True)
