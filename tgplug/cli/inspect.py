"""`tgplug inspect`: what the reader understood of a file."""

from functools import partial
from typing import Any

from tgplug.cli.command import Result
from tgplug.cli.options import Data
from tgplug.cli.table_options import Table, is_table, load_links, read_file
from tgplug.cli.terminal import print_table

_LISTED_COLUMNS = 6
_ROLES = {"src": "Source", "dst": "Destination", "time": "Time", "features": "Feature"}
_ROLES |= {"weight": "Weight", "edge_type": "Type"}


def inspect(file: Data, table: Table) -> Result:
    """Show how a file of events is read: columns, counts, time span and repeated pairs."""
    from tgplug.deployment.time_jumps import shown_time

    reading = read_file(file, table) if is_table(file) else None
    found = reading or load_links(file, table)
    events = found.events
    pairs = len((events.src * len(found.ids) + events.dst).unique())
    result: Result = {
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
    rows = []
    shown: Any = str
    if reading:
        layout = reading.options
        shown = partial(shown_time, reading=reading)
        result |= {key: layout[key] for key in ("weight", "edge_type", "time_format", "dayfirst")}
        result |= {
            "format": reading.description,
            "columns": {role: layout[role] for role in ("src", "dst", "time", "features")},
            "ignored_columns": list(reading.ignored),
            "ignored_because": list(reading.ignored.values()),
            "skipped_rows": reading.skipped,
            "warnings": list(reading.warnings),
        }
        order = {None: "", True: ", day first", False: ", month first"}[layout["dayfirst"]]
        rows += [
            ("Format", reading.description),
            *((f"{word} column", _listed(layout[role])) for role, word in _ROLES.items()),
            ("Ignored columns", _listed([f"{n} ({why})" for n, why in reading.ignored.items()])),
            ("Times", "numbers" if layout["time_format"] == "number" else f"dates{order}"),
        ]
    counted = ("skipped_rows", "events", "nodes", "sources", "destinations", "features")
    rows += [(k.replace("_", " ").capitalize(), f"{result.get(k, 0):,}") for k in counted]
    rows += [
        ("Ids", "separate (bipartite)" if found.ids.bipartite else "shared by both ends"),
        ("First time", shown(events.t[0].item())),
        ("Last time", shown(events.t[-1].item())),
        ("Events that repeat a pair", f"{result['repeat_share']:.1%}"),
    ]
    print_table(file, ("", "Understood as"), rows)
    return result


def _listed(columns: Any) -> str:
    given = columns if isinstance(columns, list) else [] if columns is None else [columns]
    names = [f"position {name}" if isinstance(name, int) else name for name in given]
    more = f" and {len(names) - _LISTED_COLUMNS} more" if len(names) > _LISTED_COLUMNS else ""
    return ", ".join(names[:_LISTED_COLUMNS]) + more or "none"
