"""What the reader is asked to do, and the form in which every file format hands over its rows."""

import shlex
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import pyarrow as pa

from tgplug._common import require_choice
from tgplug._defaults import MOST_CLASSES
from tgplug.errors import DataError, SettingError

Column = str | int
"""A column's name, or its position counted from 0."""
LIMITS = {
    "rows": (200_000_000, "Split it into several tables"),
    "columns": (20_000, "Check its separator, or store wide rows as lists in Parquet"),
    "cells": (100_000_000, "Delete the sheet's empty rows and columns, or save it as CSV"),
    "bytes in a line": (1_000_000, "Write one row, or one JSON object, a line"),
    "bytes in an id": (10_000, "Shorten it, or choose another column"),
    "times its packed size": (200, "If that is right, unpack it or save it as CSV"),
    "types": (5_000, "Choose another column with edge_type= (--edge-type)"),
    "classes": (MOST_CLASSES, "Choose another column with label= (--label), or merge classes"),
}


class Question(DataError):
    """A refusal that options settle. The `answer`, a guess, lets the reader find further ones."""

    def __init__(self, text: str, **answer: Any) -> None:
        super().__init__(text)
        self.answer = answer


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """The options of `read_events`; None leaves the choice to the reader."""

    src: Column | None = None
    dst: Column | None = None
    time: Column | Sequence[Column] | None = None
    features: Sequence[Column] | None = None
    weight: Column | None = None
    edge_type: Column | Sequence[Column] | None = None
    split: Column | Sequence[Column] | None = None
    bipartite: bool | None = None
    time_format: str | None = None
    dayfirst: bool | None = None
    timezone: str | None = None
    decimal: str | None = None
    separator: str | None = None
    header: bool | None = None
    encoding: str | None = None
    placeholders: str | None = None
    skip_bad_rows: bool = False
    inherited: Collection[str] = ()
    """The options that come from earlier events, and so cannot be blamed on the user."""
    rehearsal: bool = False
    """Read only the first rows, to find what else must be asked."""
    layout_of: Callable[..., Any] | None = None
    """In place of `find_layout`, for text that holds no events."""

    def __post_init__(self) -> None:
        for name in ("bipartite", "dayfirst", "header"):
            require_choice(name, getattr(self, name), (None, True, False))
        require_choice("decimal", self.decimal, (None, ".", ","))
        require_choice("placeholders", self.placeholders, (None, "drop", "keep"))
        if self.separator == "" or set(self.separator or "") & set('"\r\n'):
            raise SettingError(f"separator must be what parts the cells, not {self.separator!r}.")
        if self.time_format not in (None, "number", "date") and "%" not in str(self.time_format):
            allowed = "'number', 'date' or a strptime pattern such as '%d.%m.%Y %H:%M'"
            raise SettingError(f"time_format must be {allowed}, not {self.time_format!r}.")
        try:
            "a".encode(self.encoding or "utf-8")
        except LookupError:
            raise SettingError(f"There is no encoding {self.encoding!r}. Try cp1252.") from None


READ_OPTIONS = {one.name for one in fields(ReadOptions)} - {"inherited", "rehearsal", "layout_of"}


@dataclass
class Block:
    """Consecutive rows of a table."""

    columns: list[pa.Array]
    lines: Any
    """Where each row is in its file, counted from 1."""
    broken: list[tuple[int, str]] = field(default_factory=list)
    """The line and the fault of each row that could not be split into these columns."""
    word: str = "line"
    file: Path | None = None

    def place(self, line: int) -> str:
        return f"{self.word} {line}" + (f" of {self.file}" if self.file else "")


def place_of(blocks: list[Block], row: int) -> str:
    """Where a row, counted from 0 over all `blocks`, stands: "line 17"."""
    for block in blocks:
        if row < len(block.lines):
            break
        row -= len(block.lines)
    return block.place(block.lines[row])


@dataclass
class Table:
    """A table that is read block by block, so that wide files fit in memory."""

    names: list[str] | None
    """None without a header."""
    blocks: Iterator[Block]
    description: str
    bipartite: bool | None = None
    """What the file itself declares."""
    partitions: Collection[str] = ()
    """The columns that come from the names of folders."""

    def __post_init__(self) -> None:
        require_within("columns", len(self.names or ()))


def require_within(what: str, count: int) -> None:
    most, cure = LIMITS[what]
    if count > most:
        raise DataError(f"The table has over {most:,} {what}, which is the limit. {cure}.")


def option(name: str, value: Any = None) -> str:
    """An option as a message names it, for both Python and the command line."""
    flag = f"--{name.replace('_', '-')}"
    text = (",".join(map(str, value)) or "none") if isinstance(value, list) else str(value)
    return (
        f"{name}= ({flag})" if value is None else f"{name}={value!r} ({flag} {shlex.quote(text)})"
    )
