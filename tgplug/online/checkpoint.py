"""What an `OnlineMetaWrapper` puts in a checkpoint."""

from collections.abc import Mapping
from typing import Any

from tgplug._common import describe
from tgplug.core import HistoryModel, State, pack_model
from tgplug.core.callbacks import refuse_missing_callbacks
from tgplug.errors import CheckpointError
from tgplug.online.learner import LearnerState
from tgplug.online.reducer import EdgeReducer
from tgplug.online.update.arrival import Window
from tgplug.online.update.contest import OVERLAYS, Contest, Lead, Standings
from tgplug.online.weights.parameters import Overlay, Values
from tgplug.storage import prefixed, section

KIND = "OnlineMetaWrapper"
_OWN_REDUCER = "custom"
_PREFIXES = {name: name for name in OVERLAYS} | {"global_weights": "global"}


def pack(
    model: HistoryModel, options: Mapping[str, Any], learner: LearnerState
) -> tuple[dict[str, Any], State]:
    model_meta, model_tensors = pack_model(model)
    given = dict(options)
    reducer = given.pop("reducer")
    own = None if reducer is None else _OWN_REDUCER
    callbacks = given.pop("callbacks")
    window, contest = learner
    meta = {
        "settings": {name: value for name, value in given.items() if not callable(value)},
        "objects": {name: describe(value) for name, value in given.items() if callable(value)},
        "callbacks": [describe(callback) for callback in callbacks or ()],
        "reducer": reducer.__getstate__() if type(reducer) is EdgeReducer else own,
        "model": model_meta,
        "standings": vars(contest.standings),
    }
    tensors = (
        prefixed("model", model_tensors)
        | prefixed("window", window.to_state())
        | prefixed("moments", contest.moments)
        | {"global/fitted": contest.fitted}
    )
    for name, prefix in _PREFIXES.items():
        overlay: Overlay = getattr(contest, name)
        rows = {key: at.rows for key, at in overlay.items() if at.rows is not None}
        tensors |= prefixed(f"{prefix}/rows", rows)
        tensors |= prefixed(f"{prefix}/values", {key: at.data for key, at in overlay.items()})
    return meta, tensors


def unpack(meta: Mapping[str, Any], tensors: State) -> LearnerState:
    leads = {name: Lead(*meta["standings"].get(name, ())) for name in ("lead", "challenge")}
    contest = Contest(
        fitted=tensors["global/fitted"],
        moments=section("moments", tensors),
        standings=Standings(**meta["standings"] | leads),
        **{name: _overlay(prefix, tensors) for name, prefix in _PREFIXES.items()},
    )
    return LearnerState(Window.from_state(section("window", tensors)), contest)


def _overlay(prefix: str, tensors: State) -> Overlay:
    rows = section(f"{prefix}/rows", tensors)
    data = section(f"{prefix}/values", tensors)
    return {name: Values(rows.get(name), values) for name, values in data.items()}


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
