"""`tgplug inspect`: what the reader understood of a file."""

from collections.abc import Sequence
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

from tgplug.cli.command import Result
from tgplug.cli.options import Data
from tgplug.cli.table_options import Table, load_links, read_file
from tgplug.cli.terminal import print_table

_LISTED_COLUMNS = 6


def inspect(file: Data, table: Table) -> Result:
    """Show how a file of events is read: columns, counts, time span and repeated pairs."""
    reading = read_file(file, table) if Path(file).expanduser().is_file() else None
    found = reading or load_links(file, table)
    events = found.events
    pairs = len((events.src * len(found.ids) + events.dst).unique())
    result = {
        "events": len(events.t),
        "nodes": len(found.ids),
        "sources": len(events.src.unique()),
        "destinations": len(events.dst.unique()),
        "bipartite": found.ids.bipartite,
        "first_time": events.t[0].item(),
        "last_time": events.t[-1].item(),
        "distinct_pairs": pairs,
        "repeat_share": 1 - pairs / len(events.t),
        "features": events.msg.shape[1] if "msg" in events else 0,
        "edge_types": found.ids.edge_types,
    }
    if reading:
        result |= {
            "format": reading.description,
            "columns": {role: reading.options[role] for role in ("src", "dst", "time", "features")},
            "weight": reading.options["weight"],
            "edge_type": reading.options["edge_type"] if found.ids.edge_types else None,
            "ignored_columns": list(reading.ignored),
            "ignored_because": list(reading.ignored.values()),
            "time_format": reading.options["time_format"],
            "dayfirst": reading.options["dayfirst"],
            "skipped_rows": reading.skipped,
            "warnings": list(reading.warnings),
        }
    print_table(file, ("", "Understood as"), _rows(result))
    return result


def _rows(result: dict[str, Any]) -> list[tuple[str, str]]:
    rows = []
    dates = result.get("time_format", "number") != "number"
    if columns := result.get("columns"):
        order = {None: "", True: ", day first", False: ", month first"}[result["dayfirst"]]
        time = columns["time"]
        rows += [
            ("Format", result["format"]),
            ("Source column", _listed([columns["src"]])),
            ("Destination column", _listed([columns["dst"]])),
            ("Time column", _listed(time if isinstance(time, list) else [time])),
            ("Times", f"dates{order}" if dates else "numbers, as written"),
            ("Feature columns", _listed(columns["features"])),
            ("Weight column", _listed([] if result["weight"] is None else [result["weight"]])),
            ("Type column", _listed([] if result["edge_type"] is None else [result["edge_type"]])),
            ("Ignored columns", _listed(result["ignored_columns"], result["ignored_because"])),
            ("Skipped rows", f"{result['skipped_rows']:,}"),
        ]
    counted = ("events", "nodes", "sources", "destinations", "features")
    return [
        *rows,
        *((key.capitalize(), f"{result[key]:,}") for key in counted),
        ("Ids", "separate (bipartite)" if result["bipartite"] else "shared by both ends"),
        ("First time", _shown_time(result["first_time"], is_date=dates)),
        ("Last time", _shown_time(result["last_time"], is_date=dates)),
        ("Events that repeat a pair", f"{result['repeat_share']:.1%}"),
    ]


def _shown_time(t: float, *, is_date: bool) -> str:
    return f"{datetime(1970, 1, 1) + timedelta(seconds=t)} UTC" if is_date else str(t)


def _listed(columns: Sequence[str | int], reasons: Sequence[str] = ()) -> str:
    names = [f"position {name}" if isinstance(name, int) else name for name in columns]
    if reasons:
        names = [f"{name} ({reason})" for name, reason in zip(names, reasons, strict=True)]
    more = f" and {len(names) - _LISTED_COLUMNS} more" if len(names) > _LISTED_COLUMNS else ""
    return ", ".join(names[:_LISTED_COLUMNS]) + more or "none"
