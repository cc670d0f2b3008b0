"""The adapters that bring a user's own modules under the model contract."""

from tgplug.adapters.check import check_model
from tgplug.adapters.encoder import from_dyglib, from_encoder, from_tgm
from tgplug.adapters.gnn import from_gnn
from tgplug.adapters.step.model import from_step
from tgplug.adapters.tgn import from_tgn

__all__ = [
    "check_model",
    "from_dyglib",
    "from_encoder",
    "from_gnn",
    "from_step",
    "from_tgm",
    "from_tgn",
]
