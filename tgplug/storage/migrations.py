"""Everything that reads what earlier releases stored. The rest of the package knows today's form.

A migration is never deleted, and each has a fixture that its release wrote.
"""

import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from tgplug._defaults import KEEP
from tgplug.storage.files import MANIFEST, TENSOR_FILES, tensor_file, utc_text


def upgraded_manifest(folder: Path, body: dict[str, Any]) -> dict[str, Any]:
    """`body` with the fields of the newest format. Its `format` still says what is on the disk."""
    return _manifest_from_format_1(folder, body) if body["format"] == 1 else body


def has_spare(stored_format: int) -> bool:
    """Whether a deployment of that format keeps a second copy of its manifest."""
    return stored_format >= 3


def leave_format(folder: Path, stored_format: int) -> None:
    """Get `folder` ready for a manifest of the newest format."""
    if stored_format == 1:
        with suppress(OSError):
            for draft in folder.glob(".tmp??????"):  # What a killed safetensors left.
                draft.unlink()
            for file in folder.glob(TENSOR_FILES):  # They were readable by their owner alone.
                shutil.copymode(folder / MANIFEST, file)


def cases_scored(log_entry: Mapping[str, Any]) -> int:
    """Format 1 logged no number of sources, so its events stand in for them."""
    return int(log_entry["scored"] if "scored" in log_entry else log_entry["new_events"])


def upgraded_classifier(meta: dict[str, Any]) -> dict[str, Any]:
    """A `ContinualClassifier` of format 1 had no frozen weights and no callbacks."""
    return {"freeze": [], "callbacks": []} | meta


def _manifest_from_format_1(folder: Path, body: Mapping[str, Any]) -> dict[str, Any]:
    """Format 1 had one whole tensor file. It becomes version 1, and stays as it is."""
    checksum = body["tensors_sha256"]
    shapes = {}
    with (
        suppress(OSError, SafetensorError),  # Reading the tensors names the damage.
        safe_open(tensor_file(folder, checksum), "numpy") as file,
    ):
        shapes = {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
    version = {
        "number": 1,
        "action": "save",
        "saved_at": utc_text((folder / MANIFEST).stat().st_mtime),
        "files": [checksum],
        "lengths": {name: shape[0] for name, shape in shapes.items() if shape},
        "meta": body["meta"],
    }
    keep = KEEP if "read_options" in body["meta"].get("notes", {}) else None  # In a deployment.
    upgraded = {"keep": keep, "last_number": 1, "versions": [version]}
    return upgraded | {"kind": body["kind"], "format": 1}
