"""What the benchmarks measured: one JSON file for each table, filed by subject."""

import json
from pathlib import Path

FOLDER = Path(__file__).parent


def names() -> list[str]:
    return [file.stem for file in sorted(FOLDER.rglob("*.json"))]


def path(name: str) -> Path:
    """A new table starts at the top of the folder, and is found wherever it is moved."""
    return next(FOLDER.rglob(f"{name}.json"), FOLDER / f"{name}.json")


def load(name: str) -> dict:
    return json.loads(path(name).read_text("utf-8"))


def find(name: str, **wanted: str) -> dict:
    """The one row of a table that has the wanted values."""
    (row,) = (row for row in load(name)["rows"] if wanted.items() <= row.items())
    return row
