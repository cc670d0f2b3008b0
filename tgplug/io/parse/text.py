"""Delimited text: finds its separator and header, and splits it into blocks of numbered rows.

Arrow parses a block in which every line is one regular row. Any other block goes through Python's
`csv`, which is slower but can pass over comments and say which line is broken.
"""

import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import dropwhile, islice
from operator import not_
from typing import TextIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv

from tgplug.errors import DataError
from tgplug.io.parse import cells, column_names
from tgplug.io.parse.table import Block, ReadOptions, Table, option, require_within

_COMMENT_MARKS = ("#", "%", "//", "```")
_SEPARATORS = ("\t", ";", ",", "|", "::", " ")
_JODIE_FEATURES = "commaseparatedlistoffeatures"
BLOCK_CHARACTERS = 1 << 22
_HEAD_LINES = 100
_MOST_HEAD_LINES = 10_000


@dataclass
class Layout:
    separator: str
    """A space stands for any run of spaces and tabs."""
    names: list[str] | None
    start: int
    """The number of lines above the data."""
    width: int


def first_lines(stream: TextIO) -> list[str]:
    head = []
    content = size = 0
    for line in islice(iter(stream.readline, ""), _MOST_HEAD_LINES):
        head.append(line.removeprefix("\ufeff"))
        content += bool(line.strip()) and not line.startswith(("# ", "% "))
        size += len(line)
        if content > _HEAD_LINES or size > 1 << 21:
            break
    return head


def split_head(
    lines: list[str], options: ReadOptions, least: int, is_header: Callable[[list[str]], bool]
) -> tuple[str, list[list[str]], list[int]]:
    """The separator, the rows that it gives, and the number of lines above each row."""
    declared = re.fullmatch(r'"?sep=([!#-~\t])"?\W*', lines[0]) if lines else None
    given = options.separator or (declared and declared[1])
    splits = {s: list(_parsed(lines, iter(()), s)) for s in ([given] if given else _SEPARATORS)}

    def fit(separator: str) -> tuple[bool, float]:
        """How well it splits the lines: into known names, and into enough cells."""
        rows = content_rows([row for _, row, _ in splits[separator]], least)
        share = sum(len(row) >= least for row in rows) / max(len(rows), 1)
        named = share >= 0.5 and any(map(is_header, rows[:10]))
        # Titles and free text hold spaces too, so spaces are the last resort.
        return (False, min(share, 0.15)) if separator == " " else (named, min(share, 0.5))

    # On a tie the earlier separator wins: semicolons over decimal commas, commas over spaces.
    separator = max(splits, key=fit)
    rows = [row for _, row, _ in splits[separator]]
    require_within("columns", max(map(len, rows), default=0))
    return separator, rows, [*(start for start, _, _ in splits[separator]), len(lines)]


def find_layout(lines: list[str], options: ReadOptions) -> Layout:
    """The layout of a table of events."""
    is_header = partial(column_names.is_header, options=options)
    separator, rows, above = split_head(lines, options, 3, is_header)
    width = _usual_width(rows)
    header = None if options.header is False else _named_header(rows, width, options)
    if header is None and width < 3:
        if options.header is False and not content_rows(rows):
            return Layout(separator, None, len(lines), 3)
        raise DataError(
            "An event needs a source, a destination and a time, but the first rows are empty or "
            f"lack three filled cells. If they have them, give {option('separator')}."
        )
    if header is None:
        # A Matrix Market file gives its size before the rows.
        start = min(_first_row(rows, width) + lines[0].startswith("%%MatrixMarket"), len(rows) - 1)
        # A time that needs a pattern is no value by its looks, but it has digits.
        has_time = "%" in (options.time_format or "") and re.search(r"\d\d", "".join(rows[start]))
        is_data = options.header is False or has_time or any(map(is_value, rows[start]))
        if is_data and not options.header:
            return Layout(separator, None, above[start], width)
        header = start
    names = _names(rows, header, separator)
    return Layout(separator, names, above[header + 1], len(names))


def _delimiter(separator: str) -> str:
    """The one byte that stands for `separator`, as the parsers need."""
    return separator if len(separator.encode()) == 1 else "\x1f"


def _is_comment(row: list[str], width: int) -> bool:
    """A marked line is a comment, unless it reads as a row whose first id is like "#python"."""
    if not row or not row[0].startswith(_COMMENT_MARKS):
        return False
    is_spaced = re.match(r"(#+|%+|//)(\s|$)", row[0])
    return bool(is_spaced) or len(row) < width or not any(map(is_value, row[1:]))


def trimmed(row: list[str]) -> list[str]:
    """`row` without the empty cells at its end."""
    return list(dropwhile(not_, row[::-1]))[::-1]


def _parsed(
    lines: list[str], more: Iterator[str], separator: str
) -> Iterator[tuple[int, list[str], str]]:
    """Each row's first line, its cells, and any fault. A quoted cell may add `more` to `lines`."""
    between = _delimiter(separator)
    position = start = 0

    def feed() -> Iterator[str]:
        nonlocal position
        while position < len(lines) or (line := next(more, "")):
            if position == len(lines):
                lines.append(line)
            line = lines[position].replace(separator, between)
            is_comment = position == start and line.startswith(("# ", "% "))
            position += 1
            line = line.replace('"', "") if is_comment else line  # Its quote opens no cell.
            yield line.replace("\t", " ").strip(" \n") + "\n" if separator == " " else line

    while position < len(lines):
        reader = csv.reader(feed(), delimiter=between, skipinitialspace=True, strict=True)
        try:
            while (start := position) < len(lines):
                yield start, [cell.strip() for cell in next(reader)], ""
        except csv.Error as error:
            position = start + 1
            yield start, lines[start].split(separator), f"its quotes are malformed ({error})"


def is_value(cell: str) -> bool:
    return cells.is_number(cell) or cells.is_date(cell)


def content_rows(rows: list[list[str]], least: int = 3) -> list[list[str]]:
    return [row for row in rows if any(row) and not _is_comment(row, least)]


def _usual_width(rows: list[list[str]]) -> int:
    filled = [row for row in content_rows(rows) if sum(map(bool, row)) >= 3]
    widths = Counter(len(trimmed(row)) for row in filled)
    usual = max(widths, key=lambda width: (widths[width], width), default=0)
    # A last column that is often empty still counts, if every row has a cell for it.
    return max([usual, *(width for width in widths if width <= min(map(len, filled)))])


def _named_header(rows: list[list[str]], width: int, options: ReadOptions) -> int | None:
    """The last line above the data that has the usual names; it may be marked as a comment."""
    found = None
    valued = 0
    for index, row in enumerate(rows):
        names = _unmarked(row, width)
        comment = _is_comment(row, 3)
        fits = not comment or width in (0, len(trimmed(names)))
        if fits and column_names.is_header(names, options) and are_names(names, least=3):
            found = index
        elif not comment and sum(map(bool, row)) >= 3 and any(map(is_value, row)):
            valued += 1
            if found is not None or valued > 5:  # "Exported,2024-01-31,ann" looks like a row.
                break
    return found


def are_names(names: list[str], *, least: int) -> bool:
    """Whether the only numbers, if any, are 0, 1, 2 ..., as pandas calls unnamed columns."""
    numbers = [name for name in names if is_value(name)]
    return len(names) - len(numbers) >= least and numbers == list(map(str, range(len(numbers))))


def _unmarked(row: list[str], width: int) -> list[str]:
    if not row or not row[0].startswith(_COMMENT_MARKS):
        return row
    first = re.sub(r"^[#%/ ]+(fields:?$)?", "", row[0], flags=re.IGNORECASE)  # As in Zeek's logs.
    return [first, *row[1:]] if first or len(row) == width else row[1:]


def _first_row(rows: list[list[str]], width: int) -> int:
    """The first line that is no title: an unknown header, or data."""
    usable = [index for index, row in enumerate(rows) if content_rows([row])]
    full = [i for i in usable if len(rows[i]) >= width and sum(map(bool, rows[i])) >= 3]
    data = next((index for index in full if any(map(is_value, rows[index]))), full[0])
    above = [index for index in usable if index < data]
    if above and above[-1] in full and len(trimmed(rows[above[-1]])) <= width:
        return above[-1]
    # A broken first row must be reported, not taken for a title.
    while above and _resembles(rows[above[-1]], rows[data]):
        data = above.pop()
    return data


def _resembles(row: list[str], data: list[str]) -> bool:
    kinds = list(map(is_value, trimmed(row)))
    return kinds != [False] and all(a == is_value(b) for a, b in zip(kinds, data, strict=False))


def _names(rows: list[list[str]], header: int, separator: str) -> list[str]:
    width = _usual_width(rows[header + 1 :])
    names = trimmed(_unmarked(rows[header], width))
    if column_names.key(names[-1]) == _JODIE_FEATURES:
        # JODIE's last name stands for all the remaining columns.
        count = (width or len(names)) - len(names) + 1
        names = [*names[:-1], *(f"feature_{index}" for index in range(count))]
    elif separator == " " and width == len(names) + 1:
        # The space in "2024-01-31 09:30" splits one named column in two.
        below = content_rows(rows[header + 1 :])[0]
        for clock in [index for index, cell in enumerate(below) if cells.is_clock(cell)][:1]:
            names.insert(clock, "time")
    elif len(names) < width <= len(rows[header]):
        names = rows[header][:width]
    return names


def read_text_table(stream: TextIO, head: list[str], options: ReadOptions) -> Table:
    """The table whose first lines, `head`, were already taken from `stream`."""
    layout = (options.layout_of or find_layout)(head, options)
    description = f"text separated by {layout.separator!r}, {stream.encoding}"
    blocks = _blocks(stream, "".join(head[layout.start :]), layout)
    # KONECT's files begin with their kind of graph.
    kind = re.match(r"(?i)\s*[%#] ?(bip|a?sym)(artite)?\b", "".join(head[: layout.start]))
    bipartite = kind[1].lower() == "bip" if kind else None
    return Table(layout.names, blocks, description, bipartite=bipartite)


def _blocks(stream: TextIO, text: str, layout: Layout) -> Iterator[Block]:
    line = layout.start + 1
    text += stream.read(BLOCK_CHARACTERS) + stream.readline()
    while True:
        if block := _regular_block(text, line, layout):
            line += len(block.lines)
        else:
            lines = io.StringIO(text).readlines()
            block = _irregular_block(lines, stream, line, layout)
            line += len(lines)
        yield block
        while (text := stream.read(BLOCK_CHARACTERS) + stream.readline()).isspace():
            line += text.count("\n")
        if not text:
            return


def _regular_block(text: str, first_line: int, layout: Layout) -> Block | None:
    separator = _delimiter(layout.separator)
    text = text.replace(layout.separator, separator)
    quoted = '"' in text
    is_aligned = separator == " " and any(gap in f"\n{text}" for gap in ("\t", "  ", "\n "))
    if is_aligned or (quoted and (text.count('"') % 2 or f'{separator} "' in text)):
        return None
    names = list(map(str, range(layout.width)))
    try:
        table = arrow_csv.read_csv(
            pa.py_buffer(text.encode()),
            arrow_csv.ReadOptions(column_names=names, block_size=4 * len(text) + 1),
            arrow_csv.ParseOptions(delimiter=separator, ignore_empty_lines=False),
            arrow_csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )
    except pa.ArrowInvalid:
        return None
    columns = [column.combine_chunks() for column in table.columns]
    has_long_cell = quoted and len(table) != text.count("\n") + (not text.endswith("\n"))
    # The header comes again where files were joined end to end.
    has_header = layout.names and pc.index(columns[1], layout.names[1]).as_py() >= 0
    if has_long_cell or has_header or cells.matches(columns[0], "^([#%]|//|```)").any():
        return None
    return Block(columns, range(first_line, first_line + len(table)))


def _irregular_block(lines: list[str], stream: TextIO, first_line: int, layout: Layout) -> Block:
    """Parse `lines`, to which more are added if a quoted cell runs past the last of them."""
    rows = []
    numbers = []
    broken = []
    for start, row, fault in _parsed(lines, stream, layout.separator):
        if not any(row) or _is_comment(row, layout.width) or trimmed(row) == layout.names:
            continue
        if fault or len(row) < layout.width or any(row[layout.width :]):
            fault = fault or f"it has {len(row)} cells where {layout.width} are expected"
            broken.append((first_line + start, fault))
        else:
            rows.append(row)
            numbers.append(first_line + start)
    columns = [pa.array([row[index] for row in rows], pa.string()) for index in range(layout.width)]
    return Block(columns, np.array(numbers, int), broken)
