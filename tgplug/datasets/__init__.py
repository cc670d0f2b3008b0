"""The named data sets, graph builders and the bridge to TGB."""

from tgplug.datasets.catalog import load
from tgplug.datasets.class_sets import load_newsgroups, load_otgnet
from tgplug.datasets.interactions import build_from_interactions, co_interaction_graph
from tgplug.datasets.kinds import (
    LinkDataset,
    OpenTemporalGraph,
    build_open_graph,
    synthetic_open_graph,
)
from tgplug.datasets.tgb import load_tgb
from tgplug.datasets.tgb_export import export_tgb, tgb_arguments

__all__ = [
    "LinkDataset",
    "OpenTemporalGraph",
    "build_from_interactions",
    "build_open_graph",
    "co_interaction_graph",
    "export_tgb",
    "load",
    "load_newsgroups",
    "load_otgnet",
    "load_tgb",
    "synthetic_open_graph",
    "tgb_arguments",
]
