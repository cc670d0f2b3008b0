"""What an `OnlineMetaWrapper` puts in a checkpoint. The names here are format 1's."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING, Any, NamedTuple

from tgplug.adapters import HistoryModel, pack_model, unpack_model
from tgplug.errors import CheckpointError
from tgplug.online.anchor import Anchor
from tgplug.online.reducer import EdgeReducer
from tgplug.online.settings import Settings
from tgplug.online.update import Reducer
from tgplug.online.window import Window
from tgplug.storage import StrPath, prefixed, read_checkpoint, section, write_checkpoint

if TYPE_CHECKING:
    from tgplug.datasets import IdMap

KIND = "OnlineMetaWrapper"
_OWN_REDUCER = "custom"


class Live(NamedTuple):
    """What a wrapper knows beyond its model, replaced in one assignment.

    There is no optimiser state, since each update starts afresh, and no random state, since each
    draws from a stream named by the seed and the length of the history.
    """

    window: Window
    anchor: Anchor


class Saved(NamedTuple):
    settings: Settings
    reducer: Reducer | None
    live: Live
    ids: IdMap | None
    notes: dict[str, Any]


def write(path: StrPath, model: HistoryModel, saved: Saved) -> None:
    try:
        json.dumps(saved.notes)
    except (TypeError, ValueError) as error:
        raise CheckpointError(f"notes must hold only values that JSON can: {error}.") from error
    model_meta, model_tensors = pack_model(model)
    reducer = saved.reducer
    meta = {
        "settings": vars(saved.settings),
        "reducer": vars(reducer) if type(reducer) is EdgeReducer else reducer and _OWN_REDUCER,
        "model": model_meta,
        "notes": saved.notes,
    }
    tensors = (
        prefixed("model", model_tensors)
        | prefixed("window", saved.live.window.to_state())
        | prefixed("global", saved.live.anchor.to_state())
        | prefixed("ids", {} if saved.ids is None else saved.ids.to_tensors())
    )
    write_checkpoint(path, KIND, meta, tensors)


def read(path: StrPath, model: HistoryModel, reducer: Reducer | None) -> Saved:
    """Load the checkpoint's model into `model`, and return the rest."""
    meta, tensors = read_checkpoint(path, KIND)
    if reducer is None and meta["reducer"] == _OWN_REDUCER:
        raise CheckpointError(f"{path} was saved with a reducer of your own. Pass it as reducer=.")
    if reducer is None and meta["reducer"] is not None:
        reducer = EdgeReducer(**meta["reducer"])
    settings, ids = Settings(**meta["settings"]), None
    if section("ids", tensors):
        from tgplug.datasets import IdMap  # Here, since it brings in pandas.

        ids = IdMap.from_tensors(section("ids", tensors))
    window = Window.from_state(settings.support, section("window", tensors))
    live = Live(window, Anchor.from_state(section("global", tensors)))
    unpack_model(model, meta["model"], section("model", tensors))
    return Saved(settings, reducer, live, ids, meta["notes"])
