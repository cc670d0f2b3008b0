"""Everything that reads what earlier releases stored. The rest of the package knows today's form.

A migration is never deleted, and each has a fixture that its release wrote.
"""

import shutil
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import make_dataclass
from itertools import product
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from tgplug._defaults import EPOCHS, KEEP
from tgplug.storage.files import MANIFEST, TENSOR_FILES, tensor_file, utc_text

FIRST_WITH_A_SPARE = 3
"""Earlier formats keep no second copy of the manifest."""


def upgraded_manifest(folder: Path, body: dict[str, Any]) -> dict[str, Any]:
    """`body` with the fields of the newest format. Its `format` still says what is on the disk."""
    body = _manifest_from_format_1(folder, body) if body["format"] == 1 else body
    if body["format"] < 3:
        metas = [version["meta"] for version in body["versions"]]
        metas = [meta for meta in metas if "read_options" in meta.get("notes", {})]
        if body["kind"] == "OnlineMetaWrapper":
            _upgrade_link_deployment(metas)
        elif body["kind"] == "ClassifierDeployment":
            for notes in (meta["notes"] for meta in metas):  # It took every table whole.
                notes["learned"] = dict.fromkeys(notes.get("learned", ()), sys.maxsize)
    return body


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


def was_discarded(log_entry: Mapping[str, Any]) -> bool:
    """Formats 1 and 2 threw away all weights that they did not serve."""
    return bool(log_entry.get("discarded", log_entry.get("reason")))


def upgraded_classifier(meta: dict[str, Any]) -> dict[str, Any]:
    """A `ContinualClassifier` of format 1 had no frozen weights and no callbacks."""
    return {"freeze": [], "callbacks": []} | meta


def _upgrade_link_deployment(metas: list[dict[str, Any]]) -> None:
    """Formats 1 and 2 stored their defaults as if they had been chosen.

    So "refuse" counts as a choice only after another value of `late`, and shared ids as a guess.
    """
    has_chosen = False
    for meta in (meta for meta in metas if "recipe" in meta["notes"]):
        meta.update(upgraded_wrapper(meta))
        has_chosen = has_chosen or meta["settings"]["late"] != "refuse"
        if not has_chosen:
            meta["settings"]["late"] = "merge"
        notes = meta["notes"]
        notes["read_options"]["bipartite"] = notes["read_options"].get("bipartite") or None
        notes |= {"retired": [], "training": {"periods": None, "epochs": EPOCHS}}
        # They listed each table's fingerprint beside its entry in the log, which counts its rows.
        taken = (entry["new_events"] + entry["known"] for entry in notes["log"])
        notes["learned"] = dict(zip(notes["learned"], (sys.maxsize, *taken), strict=False))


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


def upgraded_wrapper(meta: Mapping[str, Any]) -> Mapping[str, Any]:
    """An `OnlineMetaWrapper`'s entries. Formats 1 and 2 knew no contest, and stored every default.

    Their weights become the reference. Those that restarted as the default did join the contest,
    and the others, which are the papers' presets and their like, go on as they were.
    """
    if "standings" in meta:
        return meta
    settings = dict(meta["settings"])
    if settings.get("guard") == "holdout":
        settings["guard"] = True
    settings["serve"] = "leader" if settings.get("restart") == "meta" else "newest"
    added = {"objects": {}, "callbacks": [], "standings": {}, "is_fitted": True}
    return added | dict(meta) | {"settings": settings}


def with_older_periods(sizes: list[int], events: int, most: int) -> list[int]:
    """Formats 1 and 2 kept the sizes of three periods. The older ones are taken to be like them."""
    if len(sizes) < 3:
        return sizes
    usual = sum(sizes) // len(sizes)
    return [usual] * min((events - sum(sizes)) // usual, most - len(sizes)) + sizes


def upgraded_model_settings(saved: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    """The built-in models of formats 1 and 2 read all events, and their features as they came."""
    unchanged = {"feature_scale": None, "hides_dislikes": False}
    return (unchanged if "feature_scale" in own else {}) | dict(saved)


def model_settings_of_a_fit(meta: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    """An unfinished fit of formats 1 and 2 stored none, and it too read features as they came."""
    return dict(meta["model"] if "model" in meta else {**own, **upgraded_model_settings({}, own)})


def format_1_fit_settings(settings: Mapping[str, Any]) -> Iterator[object]:
    """Format 1 keyed an unfinished fit on the `repr` of all settings, whose defaults have moved."""
    names = (
        "lr steps sigma restart support optimizer loss negatives advance batch_size fit_lr "
        "meta_steps meta_tasks second_order guard late max_history seed"
    )
    kind = make_dataclass("Settings", names.split())
    values = {name: settings[name] for name in names.split()}
    values["negatives"] = values["negatives"] or 1024
    for pace, meta_steps, guard, late in product(
        ({}, {"lr": 1e-3, "steps": 20}),
        (values["meta_steps"], 8),
        (values["guard"], "holdout"),
        ("refuse", "drop", "clamp"),
    ):
        yield kind(**values | pace | {"meta_steps": meta_steps, "guard": guard, "late": late})
