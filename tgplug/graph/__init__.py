"""Events, their history and its indexes. Tensors only: nothing here has weights."""

from tgplug.graph.dedup import NodeDedup
from tgplug.graph.events import Clock as Clock
from tgplug.graph.events import Events
from tgplug.graph.events import as_events as as_events
from tgplug.graph.history import History

__all__ = ["Events", "History", "NodeDedup"]
