"""Streams the records of JSON-lines dumps that are too large to hold in memory."""

import json
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime, timezone
from pathlib import Path
from typing import Any, TypeVar

from tgplug.errors import DataError
from tgplug.io.parse.files import open_bytes

Row = TypeVar("Row")
Record = dict[str, Any]


def stream(files: Iterable[Path], pick: Callable[[Record], Row | None]) -> Iterator[Row]:
    """What `pick` makes of each record, leaving out those for which it gives None.

    Null and empty fields are absent from a record, and a record that lacks a field that `pick`
    asks for is left out too. If every record of a file does, the file has another layout.
    """
    for file in files:
        lacking, fits = None, False
        with open_bytes(file) as lines:
            for number, line in enumerate(lines, 1):
                # Some Pushshift files are padded with NUL bytes.
                if not (text := line.strip(b"\0 \t\r\n")):
                    continue
                try:
                    record = json.loads(text)
                    row = pick({key: v for key, v in record.items() if v not in (None, "")})
                except KeyError as error:
                    lacking = error.args[0]
                    continue
                except (ValueError, TypeError, AttributeError, OverflowError) as error:
                    raise DataError(
                        f"{file}: line {number} is not a record of this data set ({error}). "
                        "Remove the line, or download the file again."
                    ) from error
                fits = True
                if row is not None:
                    yield row
        if lacking and not fits:
            raise DataError(f"No record in {file} has the field {lacking!r}. Is it the right file?")


def unix_seconds(date: str) -> int:
    """An ISO date as Unix seconds; one without a zone counts as UTC."""
    moment = datetime.fromisoformat(date)
    return int(moment.replace(tzinfo=moment.tzinfo or timezone.utc).timestamp())
