"""Writes a data set in TGB's layout, and hands it to py-tgb's own data set classes."""

import io
import json
import os
import re
import shutil
from contextlib import redirect_stderr
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from tgb.linkproppred.negative_generator import NegativeEdgeGenerator
from tgb.utils import info
from torch_geometric.data import TemporalData

from tgplug._common import other_generators_seeded, require_choice, require_count, seeded
from tgplug.datasets.files import drafted
from tgplug.datasets.kinds import LinkDataset, OpenTemporalGraph
from tgplug.datasets.tgb import MANIFEST, NODE_FEATURES, PARSERS, TgbFolder, load_tgb, split_masks
from tgplug.errors import DataError, SettingError
from tgplug.io.id_map import IdMap

# TGB's parser for this name keeps any node numbers, times and features as they are written.
_STAND_IN = "tgbl-uci"


def export_tgb(
    dataset: LinkDataset | OpenTemporalGraph,
    root: str | os.PathLike[str],
    *,
    name: str | None = None,
    num_negatives: int = 100,
    strategy: str = "hist_rnd",
    seed: int = 0,
) -> Path:
    """Write `dataset` as a TGB link data set under `root`.

    An earlier export of the same name is replaced.

    Args:
        dataset: What to export. Of an open graph, the events and node features are written.
        root: The folder in which `tgbl_NAME/` is made.
        name: The name in TGB, with or without `tgbl-`. By default, `tgbl-my-` and the data set's.
        num_negatives: The most negatives that an event gets.
        strategy: TGB's `"hist_rnd"` (up to half are the source's earlier destinations) or `"rnd"`.
        seed: Seed of TGB's generator.

    Returns:
        The folder, for `load_tgb` and `tgb_arguments`.

    Raises:
        DataError: The events are not in time order, or have too few distinct times to be split.
        SettingError: TGB cannot take the name.

    Example:
        >>> import tempfile
        >>> from tgplug.datasets import synthetic_open_graph
        >>> graph = synthetic_open_graph(num_tasks=2, nodes_per_class=4)
        >>> with tempfile.TemporaryDirectory() as root:
        ...     export_tgb(graph, root, name="toy").name
        'tgbl_toy'
    """
    require_count("num_negatives", num_negatives)
    require_count("seed", seed, least=0)
    require_choice("strategy", strategy, ("hist_rnd", "rnd"))
    if not isinstance(dataset, LinkDataset | OpenTemporalGraph):
        raise DataError("Wrap the events first: LinkDataset(name=..., events=events, ids=ids).")
    name = _tgb_name(name or f"my-{dataset.name.removeprefix('tgbl-')}")
    ids = dataset.ids if isinstance(dataset, LinkDataset) else None
    events, nodes, manifest = _as_tgb_wants(dataset.events, ids)
    masks = split_masks(events.t)
    if not (masks["val"].any() and masks["test"].any()):
        raise DataError(
            "TGB's split at the 70% and 85% time quantiles leaves no validation or no test event. "
            "Export more events, with more distinct times."
        )
    folder = Path(root).expanduser() / name.replace("-", "_")
    how = {"num_neg_e": num_negatives, "strategy": strategy, "rnd_seed": seed % 2**32}
    # A fresh folder, since TGB's generator keeps any negatives that it finds.
    with drafted(folder) as draft:
        _write_negatives(draft, name, events, **how)
        _edge_list(events).to_csv(draft / f"{name}_edgelist.csv", index=False)
        (draft / MANIFEST).write_text(json.dumps(manifest), "utf-8")
        if dataset.x is not None:
            np.save(draft / NODE_FEATURES, dataset.x.detach().cpu().numpy()[nodes])
        # The edge list goes first and comes last, so that half an export never loads.
        for stale in (f"{name}_edgelist.csv", NODE_FEATURES, f"ml_{name}.pkl"):
            (folder / stale).unlink(missing_ok=True)
        shutil.rmtree(folder / _STAND_IN.replace("-", "_"), ignore_errors=True)
    return folder


def _tgb_name(wanted: str) -> str:
    name = "tgbl-" + re.sub(r"[^\w]+", "-", wanted.lower().removeprefix("tgbl-")).strip("-")
    if name == "tgbl-" or name in PARSERS:
        raise SettingError(f"TGB cannot take the name {name!r}. Give a name= that it does not use.")
    return name


def _as_tgb_wants(events: TemporalData, ids: IdMap | None) -> tuple[TemporalData, NDArray, Any]:
    """Events with whole times and gapless nodes; their old numbers; their ids and time scale."""
    src, dst, t = (events[key].cpu().numpy() for key in ("src", "dst", "t"))
    if not len(t) or not np.isfinite(t).all() or (t[1:] < t[:-1]).any():
        raise DataError("Only events with finite times, in time order, can be exported. Sort them.")
    # TGB draws negatives from the whole range of destination numbers, so no source may lie in it.
    bipartite = ids is not None and ids.bipartite
    spaces = [np.unique(src), np.unique(dst)] if bipartite else [np.union1d(src, dst)]
    nodes = np.concatenate(spaces)
    number = np.zeros(nodes.max() + 1, dtype=np.int64)
    number[nodes] = np.arange(len(nodes))
    names = [ids.decode(part) if ids else list(map(str, part)) for part in spaces]
    ticks, ticks_per_unit = _whole_times(t)
    fields = {"src": number[src], "dst": number[dst], "t": ticks}
    if "msg" in events:
        fields["msg"] = events.msg.detach().cpu().float().reshape(len(t), -1).numpy()
    tensors = {key: torch.from_numpy(value) for key, value in fields.items()}
    return TemporalData(**tensors), nodes, {"ticks_per_time_unit": ticks_per_unit, "ids": names}


def _whole_times(t: np.ndarray) -> tuple[np.ndarray, int | None]:
    """Times in the coarsest decimal unit that loses nothing, or else that keeps their order."""
    if t.dtype.kind != "f":
        return t.astype(np.int64), 1
    t = t.astype(np.float64)
    rises = np.diff(t) > 0
    ordered = None
    for scale in (10**digits for digits in range(19)):
        ticks = np.rint(t * scale)
        if np.abs(ticks).max() > 2.0**53:
            break
        if np.array_equal(np.diff(ticks) > 0, rises):
            ordered = ticks.astype(np.int64), scale
            if np.array_equal(ticks / scale, t):
                break
    # Ranks keep the order when no unit does.
    return ordered or (np.concatenate([[0], np.cumsum(rises)]), None)


def _edge_list(events: TemporalData) -> pd.DataFrame:
    table = pd.DataFrame({"u": events.src.numpy(), "i": events.dst.numpy(), "ts": events.t.numpy()})
    msg = events.msg.numpy() if "msg" in events else np.zeros((len(table), 0), np.float32)
    return table.join(pd.DataFrame(msg).add_prefix("feature_"))


def _write_negatives(folder: Path, name: str, events: TemporalData, **how: Any) -> None:
    masks = split_masks(events.t)
    how |= {"first_dst_id": int(events.dst.min()), "last_dst_id": int(events.dst.max())}
    # The generator reseeds NumPy's global stream and draws progress bars.
    with seeded(events.t.device), other_generators_seeded(), redirect_stderr(io.StringIO()):
        generator = NegativeEdgeGenerator(name, historical_data=events[masks["train"]], **how)
        for split in ("val", "test"):
            generator.generate_negative_samples(events[masks[split]], split, str(folder))


def tgb_arguments(folder: str | os.PathLike[str]) -> dict[str, str]:
    """The `name` and `root` with which py-tgb's classes open `folder`. py-tgb is left as it is.

    py-tgb takes only the names that it knows, so an export is copied into the layout of
    `tgbl-uci`, inside its own folder, and goes by that name there.

    Args:
        folder: A folder that `export_tgb` wrote, or one of TGB's own. py-tgb unpickles its files
            without restriction, so it must be one that you trust.

    Returns:
        Keyword arguments, as in `PyGLinkPropPredDataset(**tgb_arguments(folder))`.

    Raises:
        DataError: The folder is not in TGB's layout, or py-tgb cannot reach it.

    Example:
        >>> import tempfile
        >>> from tgb.linkproppred.dataset_pyg import PyGLinkPropPredDataset
        >>> from tgplug.datasets import export_tgb, synthetic_open_graph
        >>> graph = synthetic_open_graph(num_tasks=2, nodes_per_class=4)
        >>> with tempfile.TemporaryDirectory() as root:
        ...     arguments = tgb_arguments(export_tgb(graph, root))
        ...     PyGLinkPropPredDataset(**arguments, download=False).eval_metric
        'mrr'
    """
    files = TgbFolder(folder)
    if files.name in PARSERS:
        return _arguments(files.name, files.path)
    copy = files.path / _STAND_IN.replace("-", "_")
    if not (copy / f"{_STAND_IN}_edgelist.csv").is_file():
        events = load_tgb(files.path).events
        table = _edge_list(events)
        # The parser adds this number to the destinations, and passes over a column of labels.
        table["i"] -= table["u"].max() + 1
        table.insert(3, "label", 0)
        if "msg" not in events:
            table["feature_0"] = 0.0  # TGB's models need at least one.
        with drafted(copy) as draft:
            table.to_csv(draft / f"{_STAND_IN}_edgelist.csv", index=False)
            for split in ("val", "test"):
                shutil.copyfile(files.negatives(split), draft / f"{_STAND_IN}_{split}_ns.pkl")
    return _arguments(_STAND_IN, copy)


def _arguments(name: str, folder: Path) -> dict[str, str]:
    path = folder.resolve()
    if path.name != name.replace("-", "_"):
        raise DataError(f"TGB looks for a folder called {name.replace('-', '_')}. Rename {path}.")
    try:
        # TGB appends `root` to its own folder, so the way out of it has to be spelled.
        return {"name": name, "root": os.path.relpath(path.parent, Path(info.PROJ_DIR).resolve())}
    except ValueError:
        raise DataError(f"TGB can only read from its own drive. Move {path} there.") from None
