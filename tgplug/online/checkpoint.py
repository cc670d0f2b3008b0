"""What an `OnlineMetaWrapper` puts in a checkpoint."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from tgplug._common import describe
from tgplug.core import HistoryModel, State, pack_model
from tgplug.core.callbacks import refuse_missing_callbacks
from tgplug.errors import CheckpointError
from tgplug.online.reducer import EdgeReducer
from tgplug.online.update.contest import OVERLAYS, Contest, Lead, Standings
from tgplug.online.update.update import LearnerState
from tgplug.online.update.window import Window
from tgplug.online.weights.parameters import GlobalWeights, Overlay, Values
from tgplug.storage import prefixed, section

if TYPE_CHECKING:
    from tgplug.io import IdMap

KIND = "OnlineMetaWrapper"
_OWN_REDUCER = "custom"


class Stored(NamedTuple):
    """What a wrapper holds beside its model and its options."""

    learner: LearnerState
    ids: IdMap | None
    notes: dict[str, Any]
    is_fitted: bool


def pack(
    model: HistoryModel, options: Mapping[str, Any], stored: Stored
) -> tuple[dict[str, Any], State]:
    try:
        json.dumps(stored.notes)
    except (TypeError, ValueError) as error:
        raise CheckpointError(f"notes must hold only values that JSON can: {error}.") from error
    model_meta, model_tensors = pack_model(model)
    given = dict(options)
    reducer = given.pop("reducer")
    callbacks = given.pop("callbacks")
    window, contest = stored.learner
    meta = {
        "settings": {name: value for name, value in given.items() if not callable(value)},
        "objects": {name: describe(value) for name, value in given.items() if callable(value)},
        "callbacks": [describe(callback) for callback in callbacks or ()],
        "reducer": _stored(reducer),
        "model": model_meta,
        "notes": stored.notes,
        "is_fitted": stored.is_fitted,
        "standings": vars(contest.standings),
    }
    tensors = (
        prefixed("model", model_tensors)
        | prefixed("window", window.to_state())
        | prefixed("moments", contest.moments)
        | prefixed("ids", {} if stored.ids is None else stored.ids.to_tensors())
        | {"global/fitted": contest.global_weights.fitted}
        | _overlay_tensors("global", contest.global_weights.values)
    )
    for name in OVERLAYS:
        tensors |= _overlay_tensors(name, getattr(contest, name))
    return meta, tensors


def unpack(meta: Mapping[str, Any], tensors: State) -> Stored:
    leads = {name: Lead(*meta["standings"].get(name, ())) for name in ("lead", "challenge")}
    contest = Contest(
        global_weights=GlobalWeights(tensors["global/fitted"], _overlay("global", tensors)),
        moments=section("moments", tensors),
        standings=Standings(**meta["standings"] | leads),
        **{name: _overlay(name, tensors) for name in OVERLAYS},
    )
    learner = LearnerState(Window.from_state(section("window", tensors)), contest)
    return Stored(learner, _ids(section("ids", tensors)), meta["notes"], meta["is_fitted"])


def _overlay_tensors(prefix: str, overlay: Overlay) -> State:
    rows = {name: at.rows for name, at in overlay.items() if at.rows is not None}
    data = {name: at.data for name, at in overlay.items()}
    return prefixed(f"{prefix}/rows", rows) | prefixed(f"{prefix}/values", data)


def _overlay(prefix: str, tensors: State) -> Overlay:
    rows = section(f"{prefix}/rows", tensors)
    data = section(f"{prefix}/values", tensors)
    return {name: Values(rows.get(name), values) for name, values in data.items()}


def _ids(tensors: State) -> IdMap | None:
    if not tensors:
        return None
    from tgplug.io import IdMap  # Here, since it brings in pandas.

    return IdMap.from_tensors(tensors)


def _stored(reducer: object) -> dict[str, Any] | str | None:
    if type(reducer) is EdgeReducer:
        return reducer.__getstate__()
    return None if reducer is None else _OWN_REDUCER


def saved_options(meta: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """The saved options under the `given` ones, which must include every saved object."""
    options = dict(meta["settings"])
    objects = dict(meta["objects"])
    if meta["reducer"] == _OWN_REDUCER:
        objects["reducer"] = "a reducer"
    elif meta["reducer"] is not None:
        options["reducer"] = EdgeReducer(**meta["reducer"])
    if missing := [name for name in objects if name not in given]:
        raise CheckpointError(
            f"The checkpoint was saved with {', '.join(objects[name] for name in missing)} of your "
            f"own, and code is not stored. Pass {', '.join(f'{name}=' for name in missing)} again."
        )
    if "callbacks" not in given:
        refuse_missing_callbacks(meta["callbacks"])
    return options | dict(given)
