"""What the reader is asked to do, and the form in which every file format hands over its rows."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, fields

import pyarrow as pa

from tgplug._common import require_choice
from tgplug.errors import SettingError

Column = str | int
"""A column's name, or its position counted from 0."""


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """The options of `read_events`; None leaves the choice to the reader."""

    src: Column | None = None
    dst: Column | None = None
    time: Column | Sequence[Column] | None = None
    features: Sequence[Column] | None = None
    weight: Column | None = None
    edge_type: Column | Sequence[Column] | None = None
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

    def __post_init__(self) -> None:
        require_choice("bipartite", self.bipartite, (None, True, False))
        require_choice("dayfirst", self.dayfirst, (None, True, False))
        require_choice("header", self.header, (None, True, False))
        require_choice("decimal", self.decimal, (None, ".", ","))
        require_choice("placeholders", self.placeholders, (None, "drop", "keep"))
        if self.separator == "" or set(self.separator or "") & set('"\r\n'):
            raise SettingError(
                f"separator cannot be {self.separator!r}. Give what parts the cells."
            )
        if self.time_format not in (None, "number", "date") and "%" not in str(self.time_format):
            raise SettingError(
                "time_format must be 'number', 'date' or a strptime pattern such as "
                f"'%d.%m.%Y %H:%M', not {self.time_format!r}."
            )
        try:
            "a".encode(self.encoding or "utf-8")
        except LookupError:
            raise SettingError(
                f"encoding {self.encoding!r} is unknown. Use a name such as utf-8 or shift_jis."
            ) from None


READ_OPTIONS = {option.name for option in fields(ReadOptions)} - {"inherited"}


@dataclass
class Block:
    """Consecutive rows of a table."""

    columns: list[pa.Array]
    lines: Sequence[int]
    """Where each row is in its file, counted from 1."""
    broken: list[tuple[int, str]] = field(default_factory=list)
    """The line and the fault of each row that could not be split into these columns."""


@dataclass
class Table:
    """A table that is read block by block, so that wide files fit in memory."""

    names: list[str] | None
    """None without a header."""
    blocks: Iterator[Block]
    description: str
    row_word: str = "line"
    bipartite: bool | None = None
    """What the file itself declares."""


def option(name: str) -> str:
    """An option as a message names it, for both Python and the command line."""
    return f"{name}= (--{name.replace('_', '-')})"
