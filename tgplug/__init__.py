"""Drop-in plug-ins that keep a PyG temporal graph model accurate after deployment."""

import lazy_loader

__version__ = "0.2.0"

# The names in `__init__.pyi` load on first use, so that `tgplug --help` does not wait for torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
