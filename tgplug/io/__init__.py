"""Reads your own tables, and maps your ids to node numbers."""

from tgplug.io.attributes import Attributes, read_attributes
from tgplug.io.events import read_events
from tgplug.io.id_map import IdMap
from tgplug.io.labels import Labels, read_labels

__all__ = ["Attributes", "IdMap", "Labels", "read_attributes", "read_events", "read_labels"]
