"""Reads a folder in TGB's layout, with its official splits, negatives and labels.

TGB's data set classes are bypassed, because they unpickle cache files that may be stale and write
beside the data.
"""

import csv
import os
from collections.abc import Iterator, Mapping
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import TemporalData

from tgplug.datasets.files import cached
from tgplug.datasets.links import Affinities, LinkDataset
from tgplug.datasets.tgb.folder import RECIPE, TgbFolder, parse
from tgplug.datasets.tgb.negatives import read_negatives
from tgplug.errors import DataError
from tgplug.io.id_map import IdMap
from tgplug.storage import section


def load_tgb(folder: str | os.PathLike[str]) -> LinkDataset:
    """The data set in `folder`: any of TGB's own, or one that `export_tgb` wrote.

    Node numbers, features and splits are TGB's. The folder is only read; what is parsed from large
    files is kept in the user's cache folder.

    Args:
        folder: The folder that holds `NAME_edgelist.csv`.

    Returns:
        The data set. The events of `tkgl-` and `thgl-` sets have an `edge_type`, and `tgbn-` sets
        have `affinities` in place of `negatives`.

    Raises:
        DataError: A file is missing, or not in the layout that its name promises.

    Warns:
        UserWarning: The folder lacks the version that the installed py-tgb uses.

    Example:
        >>> import tempfile
        >>> from tgplug.datasets import export_tgb, synthetic_open_graph
        >>> graph = synthetic_open_graph(num_tasks=2, nodes_per_class=4)
        >>> with tempfile.TemporaryDirectory() as root:
        ...     toy = load_tgb(export_tgb(graph, root, name="toy"))
        ...     len(toy.negatives("test")) == int(toy.test_mask.sum())
        True
    """
    files = TgbFolder(folder)
    if files.node_file and not files.node_file.is_file():
        raise DataError(f"{files.node_file} is missing. Take it from the same download.")
    try:
        sources = [file for file in (files.edge_list, files.node_file) if file]
        arrays = cached(sources, RECIPE, partial(parse, files))
    except DataError:
        raise
    except (ValueError, LookupError, TypeError, csv.Error) as error:
        raise DataError(
            f"{files.edge_list} is not in the layout of {files.name}: {error}. "
            "Download or export it again."
        ) from error
    tensors = {name: torch.from_numpy(values) for name, values in arrays.items()}
    events = TemporalData(**section("events", tensors))
    ids = IdMap.from_tensors(section("ids", tensors))
    masks = split_masks(events.t, held_out=0.1 if files.name == "tkgl-yago" else 0.15)
    labels = section("labels", tensors)
    return LinkDataset(
        name=files.name,
        events=events,
        ids=ids,
        x=tensors["x"].float() if "x" in tensors else None,
        node_type=tensors.get("node_type"),
        train_mask=masks["train"],
        val_mask=masks["val"],
        test_mask=masks["test"],
        _read_negatives=None if labels else partial(read_negatives, files, events, masks, len(ids)),
        _read_affinities=partial(_affinities, labels, events.t, masks) if labels else None,
    )


def split_masks(t: Tensor, held_out: float = 0.15) -> dict[str, Tensor]:
    """TGB's split, at quantiles of the times: the share `held_out` each for validation and test."""
    times = t.numpy()
    cuts = np.quantile(times, [1 - held_out - held_out, 1 - held_out])
    after = [torch.from_numpy(times > cut) for cut in cuts]
    return {"train": ~after[0], "val": after[0] & ~after[1], "test": after[1]}


def _affinities(
    labels: Mapping[str, Tensor], t: Tensor, masks: Mapping[str, Tensor], split: str
) -> Iterator[Affinities]:
    """A split's labels. As in TGB's scripts, a label is due at the first event after its time."""
    times, counts = labels["t"].unique_consecutive(return_counts=True)
    due = torch.searchsorted(t, times, right=True)
    belongs = torch.cat([masks[split], torch.tensor([False])])[due]
    stops = counts.cumsum(0)
    for time, start, stop in torch.stack([times, stops - counts, stops], 1)[belongs].tolist():
        nodes, row = labels["node"][start:stop].long().unique(return_inverse=True)
        y = torch.zeros(len(nodes), int(labels["width"]))
        y[row, labels["destination"][start:stop].long()] = labels["affinity"][start:stop]
        yield time, nodes, y
