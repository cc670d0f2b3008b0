"""The notes of a deployment that grow with every update, and so stay out of the manifest.

The log is appended to `log.spare` before a version is committed, and to `log.jsonl` after. A
version names its part by length and checksum, and `notes["log"]` holds only entries yet to be
stored. The learned tables are listed in a tensor, of which a patch holds only the new end.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import xxhash

from tgplug.storage.files import LOG, SPARE_LOG
from tgplug.storage.manifest import Version

if TYPE_CHECKING:
    from torch import Tensor

Checkpoint = tuple[dict[str, Any], dict[str, "Tensor"]]
"""JSON-able metadata, and tensors by name."""

_LEARNED = "notes/learned"


def as_text(log: Iterable[Mapping[str, Any]]) -> bytes:
    """In strict JSON, which has null for a figure that does not exist."""
    strict = json.loads(json.dumps(list(log)), parse_constant=lambda _: None)
    return "".join(f"{json.dumps(entry)}\n" for entry in strict).encode()


def mark(text: bytes) -> list[Any]:
    return [len(text), xxhash.xxh3_128_hexdigest(text)]


def text_of(version: Version, folder: Path) -> bytes | None:
    """Its log, or None if both files are damaged. Formats 1 and 2 kept it in the notes."""
    if version.log is None:
        return as_text(version.notes.get("log", ()))
    for name in (SPARE_LOG, LOG):
        with suppress(OSError):
            if mark(text := (folder / name).read_bytes()[: version.log[0]]) == version.log:
                return text
    return None if version.log[0] else b""


def moved_out(meta: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Checkpoint:
    """With the learned tables in a tensor. Notes that are no deployment's are the user's own."""
    import torch

    notes = dict(meta.get("notes", {}))
    if not notes.keys() >= {"read_options", "learned"}:
        return dict(meta), dict(tensors)
    text = bytearray(json.dumps(notes.pop("learned")).encode())
    return {**meta, "notes": notes}, {
        **tensors,
        _LEARNED: torch.frombuffer(text, dtype=torch.uint8),
    }


def moved_in(meta: dict[str, Any], tensors: dict[str, Tensor]) -> Checkpoint:
    if _LEARNED not in tensors:
        return meta, tensors
    learned = json.loads(tensors.pop(_LEARNED).numpy().tobytes())
    return meta | {"notes": meta["notes"] | {"learned": learned}}, tensors
