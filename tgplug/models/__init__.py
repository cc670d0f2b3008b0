"""Built-in models, all on the model contract."""

from tgplug.models.catalog import build_model
from tgplug.models.prior import RecencyPrior

__all__ = ["RecencyPrior", "build_model"]
