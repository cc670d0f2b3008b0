"""Delimited text: finds its separator and header, and splits it into blocks of numbered rows.

Arrow parses a block in which every line is one regular row. Any other block goes through Python's
`csv`, which is slower but can pass over comments and say which line is broken.
"""

import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from itertools import accumulate
from typing import TextIO

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv

from tgplug.errors import DataError
from tgplug.io.parse import cells, column_names
from tgplug.io.parse.table import Block, ReadOptions, Table, option

_COMMENT_MARKS = ("#", "%", "//", "```")
_SEPARATORS = ("\t", ";", ",", "|", "::", " ")
_OPEN_QUOTE = re.compile(r'(^|[,;|\s])"[^"]*(""[^"]*)*$')
_JODIE_FEATURES = "commaseparatedlistoffeatures"
BLOCK_CHARACTERS = 1 << 22
_PIECE_BYTES = 1 << 20
_HEAD_LINES = 100
_SEPARATOR_NAMES = {",": "commas", ";": "semicolons", "\t": "tabs", " ": "spaces"}


@dataclass
class Layout:
    separator: str
    """A space stands for any run of spaces and tabs."""
    names: list[str] | None
    start: int
    """The number of lines above the data."""
    width: int


LayoutFinder = Callable[[list[str], ReadOptions], Layout]


def split_head(
    lines: list[str], options: ReadOptions, least: int, is_header: Callable[[list[str]], bool]
) -> tuple[str, list[list[str]], list[int]]:
    """The separator, the rows that it gives, and the number of lines above each row."""
    declared = re.fullmatch(r'"?sep=([!#-~\t])"?\W*', lines[0]) if lines else None
    given = options.separator or (declared and declared[1])
    records = _records(lines)
    splits = {
        separator: [_split(record, separator) for record in records]
        for separator in ([given] if given else _SEPARATORS)
    }

    def fit(separator: str) -> tuple[bool, float]:
        """How well it splits the lines: into known names, and into enough cells."""
        rows = content_rows(splits[separator], least)
        share = sum(len(row) >= least for row in rows) / max(len(rows), 1)
        named = share >= 0.5 and any(map(is_header, rows[:10]))
        # Titles and free text hold spaces too, so spaces are the last resort.
        return (False, min(share, 0.15)) if separator == " " else (named, min(share, 0.5))

    # On a tie the earlier separator wins: semicolons over decimal commas, commas over spaces.
    separator = max(splits, key=fit)
    above = accumulate((max(record.count("\n"), 1) for record in records), initial=0)
    return separator, splits[separator], list(above)


def find_layout(lines: list[str], options: ReadOptions) -> Layout:
    """The layout of a table of events."""
    is_header = partial(column_names.is_header, options=options)
    separator, rows, above = split_head(lines, options, 3, is_header)
    width = _usual_width(rows)
    header = None if options.header is False else _named_header(rows, width, options)
    if header is None and width < 3:
        if content_rows(rows):
            raise DataError(
                "An event needs a source, a destination and a time, but no row has three filled "
                f"cells. If one has, give {option('separator')}."
            )
        if options.header is not False:
            raise DataError("The file is empty. Export it again.")
        return Layout(separator, None, len(lines), 3)
    if header is None:
        # A Matrix Market file gives its size before the rows.
        start = min(_first_row(rows, width) + lines[0].startswith("%%MatrixMarket"), len(rows) - 1)
        if not options.header and (options.header is False or _holds_values(rows[start], options)):
            return Layout(separator, None, above[start], width)
        header = start
    names = _names(rows, header, separator)
    return Layout(separator, names, above[header + 1], len(names))


def _delimiter(separator: str) -> str:
    """The one byte that stands for `separator` after `_with_delimiter`, as the parsers need."""
    return separator if len(separator.encode()) == 1 else "\x1f"


def _with_delimiter(line: str, separator: str) -> str:
    if separator == " ":
        return line.replace("\t", " ").strip(" \n") + "\n"
    return line.replace(separator, _delimiter(separator))


def _is_comment(row: list[str], width: int) -> bool:
    """A marked line is a comment, unless it reads as a row whose first id is like "#python"."""
    if not row or not row[0].startswith(_COMMENT_MARKS):
        return False
    if re.match(r"(#+|%+|//)(\s|$)", row[0]):
        return True
    return len(row) < width or not any(map(is_value, row[1:]))


def trimmed(row: list[str]) -> list[str]:
    """`row` without the empty cells at its end."""
    end = len(row)
    while end and not row[end - 1]:
        end -= 1
    return row[:end]


def _records(lines: list[str]) -> list[str]:
    """`lines`, with those joined that a quoted cell runs across."""
    records: list[str] = []
    start = 0
    while start < len(lines):
        stop = start + 1
        if lines[start].count('"') % 2 and _OPEN_QUOTE.search(lines[start]):
            closing = (i + 1 for i in range(stop, len(lines)) if lines[i].count('"') % 2)
            stop = stop if lines[start].startswith(_COMMENT_MARKS) else next(closing, stop)
        records.append("".join(lines[start:stop]))
        start = stop
    return records


def _split(line: str, separator: str) -> list[str]:
    try:
        text = [_with_delimiter(line, separator)]
        rows = csv.reader(text, delimiter=_delimiter(separator), skipinitialspace=True)
        return [cell.strip() for cell in next(rows, [])]
    except csv.Error:
        return line.split(separator)  # enough to place the row, whose fault is reported later


def is_value(cell: str) -> bool:
    return cells.is_number(cell) or cells.is_date(cell)


def _holds_values(row: list[str], options: ReadOptions) -> bool:
    for cell in row if "%" in (options.time_format or "") else []:
        with suppress(ValueError, re.error):
            return bool(datetime.strptime(cell, str(options.time_format)))
    return any(map(is_value, row))


def content_rows(rows: list[list[str]], least: int = 3) -> list[list[str]]:
    return [row for row in rows if any(row) and not _is_comment(row, least)]


def _usual_width(rows: list[list[str]]) -> int:
    filled = [row for row in content_rows(rows) if sum(map(bool, row)) >= 3]
    widths = Counter(len(trimmed(row)) for row in filled)
    if not widths:
        return 0
    usual = max(widths, key=lambda width: (widths[width], width))
    # A last column that is often empty still counts, if every row has a cell for it.
    shortest = min(map(len, filled))
    return max(width for width in widths if width == usual or width <= shortest)


def _named_header(rows: list[list[str]], width: int, options: ReadOptions) -> int | None:
    """The last line above the data that has the usual names; it may be marked as a comment."""
    found = None
    for index, row in enumerate(rows):
        names = _unmarked(row, width)
        comment = _is_comment(row, 3)
        fits = not comment or width in (0, len(trimmed(names)))
        if fits and _are_names(names) and column_names.is_header(names, options):
            found = index
        elif not comment and len(row) >= width and _is_data(row, rows[index + 1 :], found, options):
            break
    return found


def _are_names(names: list[str]) -> bool:
    """Whether the only numbers, if any, are 0, 1, 2 ..., as pandas calls unnamed columns."""
    numbers = [name for name in names if is_value(name)]
    return len(names) - len(numbers) >= 3 and numbers == list(map(str, range(len(numbers))))


def _is_data(
    row: list[str], below: list[list[str]], found: int | None, options: ReadOptions
) -> bool:
    if sum(map(bool, row)) < 3 or not any(map(is_value, row)):
        return False
    # Export details such as "Exported on 2024-01-31" can look like a row.
    header_follows = any(
        column_names.is_header(other, options) and not any(map(is_value, other))
        for other in content_rows(below[:5])
    )
    return found is not None or not header_follows


def _unmarked(row: list[str], width: int) -> list[str]:
    if not row or not row[0].startswith(_COMMENT_MARKS):
        return row
    first = row[0].lstrip("#%/ ")
    return [first, *row[1:]] if first or len(row) == width else row[1:]


def _first_row(rows: list[list[str]], width: int) -> int:
    """The first line that is no title: an unknown header, or data."""
    usable = [index for index, row in enumerate(rows) if content_rows([row])]
    full = [i for i in usable if len(rows[i]) >= width and sum(map(bool, rows[i])) >= 3]
    data = next((index for index in full if any(map(is_value, rows[index]))), None)
    if data is None:
        return full[0]
    above = [index for index in usable if index < data]
    if above and above[-1] in full and len(trimmed(rows[above[-1]])) <= width:
        return above[-1]
    # A broken first row must be reported, not taken for a title.
    while above and _resembles(rows[above[-1]], rows[data]):
        data = above.pop()
    return data


def _resembles(row: list[str], data: list[str]) -> bool:
    kinds = zip(map(is_value, trimmed(row)), map(is_value, data), strict=False)
    return (len(trimmed(row)) > 1 or is_value(row[0])) and all(a == b for a, b in kinds)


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
        clock = next((index for index, cell in enumerate(below) if cells.is_clock(cell)), None)
        if clock:
            names.insert(clock, "time")
    elif len(names) < width <= len(rows[header]):
        names = rows[header][:width]
    return names


def read_text_table(
    stream: TextIO, head: list[str], options: ReadOptions, layout_of: LayoutFinder
) -> Table:
    """The table whose first lines, `head`, were already taken from `stream`."""
    content = 0
    while content < _HEAD_LINES and (line := stream.readline()):
        head.append(line)
        content += bool(line.strip()) and not line.startswith(("# ", "% "))
    layout = layout_of(head, options)
    separators = _SEPARATOR_NAMES.get(layout.separator, repr(layout.separator))
    description = f"text separated by {separators}, {stream.encoding}"
    blocks = _blocks(stream, "".join(head[layout.start :]), layout)
    # KONECT's files begin with their kind of graph.
    kind = re.match(
        r"\s*[%#] ?(bip|a?sym)(artite)?\b", "".join(head[: layout.start]), re.IGNORECASE
    )
    bipartite = kind[1].lower() == "bip" if kind else None
    return Table(layout.names, blocks, description, bipartite=bipartite)


def _blocks(stream: TextIO, text: str, layout: Layout) -> Iterator[Block]:
    line = layout.start + 1
    text += stream.read(BLOCK_CHARACTERS) + stream.readline()
    while True:
        block = _regular_block(text, line, layout)
        if block is None:
            lines = io.StringIO(text).readlines()
            block = _irregular_block(lines, stream, line, layout)
            line += len(lines)
        else:
            line += len(block.lines)
        yield block
        if not (text := stream.read(BLOCK_CHARACTERS) + stream.readline()):
            return


def _regular_block(text: str, first_line: int, layout: Layout) -> Block | None:
    separator = _delimiter(layout.separator)
    text = text.replace(layout.separator, separator)
    quoted = '"' in text
    if quoted and (text.count('"') % 2 or f'{separator} "' in text):
        return None
    if separator == " " and ("\t" in text or "  " in text or "\n " in text or text[:1] == " "):
        return None
    names = list(map(str, range(layout.width)))
    data = text.encode()
    # Arrow's threads would cut a quoted cell at a line end.
    piece = len(data) + 1 if quoted else _PIECE_BYTES
    try:
        table = arrow_csv.read_csv(
            pa.py_buffer(data),
            arrow_csv.ReadOptions(column_names=names, block_size=piece),
            arrow_csv.ParseOptions(
                delimiter=separator, quote_char=quoted and '"', ignore_empty_lines=False
            ),
            arrow_csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.string()), check_utf8=False
            ),
        )
    except pa.ArrowInvalid:
        return None
    if quoted and len(table) != text.count("\n") + (not text.endswith("\n")):
        return None
    columns = [column.combine_chunks() for column in table.columns]
    marks = [mark for mark in _COMMENT_MARKS if mark[0] in text]
    if any(pc.any(pc.starts_with(columns[0], start)).as_py() for start in marks):
        return None
    if layout.names and pc.any(pc.equal(columns[1], layout.names[1])).as_py():
        return None  # the header again, as in files joined end to end
    return Block(columns, range(first_line, first_line + len(table)))


def _irregular_block(lines: list[str], stream: TextIO, first_line: int, layout: Layout) -> Block:
    """Parse `lines`, to which more are added if a quoted cell runs past the last of them."""
    position = 0

    def feed() -> Iterator[str]:
        nonlocal position
        while True:
            if position == len(lines):
                if not (more := stream.readline()):
                    return
                lines.append(more)
            position += 1
            yield _with_delimiter(lines[position - 1], layout.separator)

    def parser() -> Iterator[list[str]]:
        between = _delimiter(layout.separator)
        return csv.reader(feed(), delimiter=between, skipinitialspace=True, strict=True)

    rows: list[list[str]] = []
    numbers: list[int] = []
    broken: list[tuple[int, str]] = []
    reader = parser()
    while position < len(lines):
        start = position
        if lines[start].startswith(("# ", "% ")):
            position += 1  # unparsed, since a quote in a comment opens no cell
            continue
        try:
            row = [cell.strip() for cell in next(reader)]
        except csv.Error as error:
            broken.append((first_line + start, f"its quotes or cells are malformed ({error})"))
            position = start + 1
            reader = parser()
            continue
        if not any(row) or _is_comment(row, layout.width) or trimmed(row) == layout.names:
            continue
        if len(row) < layout.width or any(row[layout.width :]):
            fault = f"it has {len(row)} cells where {layout.width} are expected"
            broken.append((first_line + start, fault))
        else:
            rows.append(row)
            numbers.append(first_line + start)
    columns = [pa.array([row[index] for row in rows], pa.string()) for index in range(layout.width)]
    return Block(columns, numbers, broken)
