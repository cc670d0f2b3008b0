"""The model contract, and the adapters that bring a user's own modules under it."""

from tgplug.adapters.check import check_model
from tgplug.adapters.contract import TemporalModel
from tgplug.adapters.foreign import with_history as with_history
from tgplug.adapters.gnn import from_gnn
from tgplug.adapters.history_model import HistoryModel as HistoryModel
from tgplug.adapters.packing import pack_model as pack_model
from tgplug.adapters.packing import unpack_model as unpack_model
from tgplug.adapters.tgn import from_tgn

__all__ = ["TemporalModel", "check_model", "from_gnn", "from_tgn"]
