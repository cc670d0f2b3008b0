"""Built-in models, all on the model contract."""

from tgplug.models.attributes import NodeAttributes
from tgplug.models.catalog import build_model
from tgplug.models.prior.wrapper import RecencyPrior

__all__ = ["NodeAttributes", "RecencyPrior", "build_model"]
