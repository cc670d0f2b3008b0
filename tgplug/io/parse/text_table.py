"""Splits delimited text into blocks of cells, keeping each row's line number.

Arrow parses a block in which every line is one regular row. Any other block goes through Python's
`csv`, which is slower but can pass over comments and say which line is broken.
"""

import csv
import io
import re
from collections.abc import Iterator
from typing import TextIO

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv

from tgplug.io.parse.table import Block, ReadOptions, Table
from tgplug.io.parse.text_layout import (
    COMMENT_MARKS,
    Layout,
    LayoutFinder,
    delimiter,
    is_comment,
    tidy,
    trimmed,
)

BLOCK_CHARACTERS = 1 << 22
_PIECE_BYTES = 1 << 20
_HEAD_LINES = 100
_SEPARATOR_NAMES = {",": "commas", ";": "semicolons", "\t": "tabs", " ": "spaces"}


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
    separator = delimiter(layout.separator)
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
    marks = [mark for mark in COMMENT_MARKS if mark[0] in text]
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
            yield tidy(lines[position - 1], layout.separator)

    def parser() -> Iterator[list[str]]:
        between = delimiter(layout.separator)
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
            position, reader = start + 1, parser()
            continue
        if not any(row) or is_comment(row, layout.width) or trimmed(row) == layout.names:
            continue
        if len(row) < layout.width or any(row[layout.width :]):
            fault = f"it has {len(row)} cells where {layout.width} are expected"
            broken.append((first_line + start, fault))
        else:
            rows.append(row)
            numbers.append(first_line + start)
    columns = [pa.array([row[index] for row in rows], pa.string()) for index in range(layout.width)]
    return Block(columns, numbers, broken)
