"""Your own tables, the named data sets, graph builders and the bridge to TGB."""

from tgplug.datasets.catalog import load
from tgplug.datasets.co_interaction import build_from_interactions, co_interaction_graph
from tgplug.datasets.id_map import IdMap
from tgplug.datasets.links import LinkDataset
from tgplug.datasets.newsgroups import load_newsgroups
from tgplug.datasets.open_graph import OpenTemporalGraph, build_open_graph
from tgplug.datasets.otgnet import load_otgnet
from tgplug.datasets.reader import read_events
from tgplug.datasets.synthetic import synthetic_open_graph
from tgplug.datasets.tgb_export import export_tgb, register_tgb
from tgplug.datasets.tgb_import import load_tgb

__all__ = [
    "IdMap",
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
    "read_events",
    "register_tgb",
    "synthetic_open_graph",
]
