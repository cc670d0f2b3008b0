"""What an `OnlineMetaWrapper` puts in a checkpoint. The names here are format 1's."""

from __future__ import annotations

import json
import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from tgplug._common import describe
from tgplug.core import HistoryModel, State, pack_model
from tgplug.errors import CheckpointError
from tgplug.online.reducer import EdgeReducer
from tgplug.online.settings import Settings
from tgplug.online.update.window import Window
from tgplug.online.weights.parameters import GlobalWeights
from tgplug.storage import prefixed, section

if TYPE_CHECKING:
    from tgplug.io import IdMap

KIND = "OnlineMetaWrapper"
_OWN_REDUCER = "custom"


class LearnerState(NamedTuple):
    """What a wrapper knows beyond its model, replaced in one assignment.

    There is no optimiser state, since each update starts afresh, and no random state, since each
    draws from a stream named by the seed and the length of the history.
    """

    window: Window
    global_weights: GlobalWeights


def pack(
    model: HistoryModel,
    settings: Settings,
    learner: LearnerState,
    ids: IdMap | None,
    notes: dict[str, Any],
) -> tuple[dict[str, Any], State]:
    try:
        json.dumps(notes)
    except (TypeError, ValueError) as error:
        raise CheckpointError(f"notes must hold only values that JSON can: {error}.") from error
    model_meta, model_tensors = pack_model(model)
    given = settings.given()
    reducer, callbacks = given.pop("reducer"), given.pop("callbacks")
    meta = {
        "settings": {name: value for name, value in given.items() if not callable(value)},
        "objects": {name: describe(value) for name, value in given.items() if callable(value)},
        "callbacks": [describe(callback) for callback in callbacks],
        "reducer": _stored(reducer),
        "model": model_meta,
        "notes": notes,
    }
    tensors = (
        prefixed("model", model_tensors)
        | prefixed("window", learner.window.to_state())
        | prefixed("global", learner.global_weights.to_state())
        | prefixed("ids", {} if ids is None else ids.to_tensors())
    )
    return meta, tensors


def _stored(reducer: object) -> dict[str, Any] | str | None:
    if type(reducer) is EdgeReducer:
        return reducer.__getstate__()
    return None if reducer is None else _OWN_REDUCER


def saved_options(meta: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """The saved options under the `given` ones, which must include every saved object."""
    options, objects = dict(meta["settings"]), dict(meta.get("objects", {}))
    if meta["reducer"] == _OWN_REDUCER:
        objects["reducer"] = "a reducer"
    elif meta["reducer"] is not None:
        options["reducer"] = EdgeReducer(**meta["reducer"])
    if missing := [name for name in objects if name not in given]:
        raise CheckpointError(
            f"The checkpoint was saved with {', '.join(objects[name] for name in missing)} of your "
            f"own, and code is not stored. Pass {', '.join(f'{name}=' for name in missing)} again."
        )
    if meta.get("callbacks") and "callbacks" not in given:
        warnings.warn(
            f"The checkpoint was saved with the callbacks {', '.join(meta['callbacks'])}. "
            "Pass callbacks= again, or callbacks=[] to go on without them.",
            stacklevel=4,
        )
    return options | dict(given)


def saved_learner(tensors: State) -> LearnerState:
    window = Window.from_state(section("window", tensors))
    return LearnerState(window, GlobalWeights.from_state(section("global", tensors)))


def saved_ids(tensors: State) -> IdMap | None:
    if not section("ids", tensors):
        return None
    from tgplug.io import IdMap  # Here, since it brings in pandas.

    return IdMap.from_tensors(section("ids", tensors))
