"""`tgplug recommend`: the best destinations of some sources, in the user's own ids."""

import csv
import re
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from tgplug.cli import options
from tgplug.cli.terminal import print_json, print_table, printable

_COLUMNS = ("source", "destination", "score")
_SHORT_NUMBER = re.compile(r"0|[1-9][0-9]{0,10}")
_LOOKS_LIKE_A_VALUE = re.compile(
    r"(true|false)$|(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*[-/ ]?\d", re.IGNORECASE
)


def recommend(
    folder: options.Folder,
    source: Annotated[
        list[str] | None, typer.Option(help="A source's id. May be repeated. By default, all.")
    ] = None,
    k: Annotated[int, typer.Option("-k", min=1, help="Destinations per source.")] = 10,
    exclude_seen: Annotated[
        bool, typer.Option("--exclude-seen", help="Leave out pairs that have occurred.")
    ] = False,
    out: Annotated[Path | None, typer.Option(help="Write the rows to this CSV file.")] = None,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Rank destinations for each source. An unknown source gets a newcomer's ranking."""
    from tgplug.cli.deployment import open_deployment

    online, ids = open_deployment(folder, options.pick_device(device))
    names = source or ids.decode(online.logged.history["src"].unique())
    nodes = ids.encode(names, allow_unknown=True).tolist()
    unknown = [name for name, node in zip(names, nodes, strict=True) if node == len(ids)]
    for name in unknown:
        print(f"{printable(name)} is not in the history: ranked as new.", file=sys.stderr)
    # One more than asked for, since nobody is recommended to themselves.
    best, scores = online.recommend(nodes, k + 1, exclude_seen=exclude_seen)
    rows: list[dict[str, Any]] = []
    for name, node, found, values in zip(names, nodes, best.cpu(), scores.cpu(), strict=True):
        shown = (found >= 0) & (found != node)
        pairs = zip(ids.decode(found[shown][:k]), values[shown][:k].tolist(), strict=True)
        rows += [dict(zip(_COLUMNS, (name, *pair), strict=True)) for pair in pairs]
    if out is not None:
        _write_csv(out, rows)
    if as_json:
        print_json({"recommendations": rows, "unknown_sources": unknown})
    elif out is None:
        print_table("Recommendations", _COLUMNS, [list(row.values()) for row in rows])


def _write_csv(path: Path, rows: list[dict[str, Any]]) -> None:
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(_COLUMNS)
        writer.writerows([_text(r["source"]), _text(r["destination"]), r["score"]] for r in rows)


def _text(name: str) -> str:
    """`name`, behind an apostrophe if a spreadsheet would run it, or read it as another value."""
    is_word = name[:1].isalpha() and not _LOOKS_LIKE_A_VALUE.match(name)
    return name if is_word or _SHORT_NUMBER.fullmatch(name) else f"'{name}"
