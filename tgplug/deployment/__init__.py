"""A model in a folder of versions, spoken to in the user's own ids."""

import lazy_loader

# On first use, so that `tgplug status` reads a folder without waiting for torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
