"""TGOnline: cheap, regularised updates as new edges arrive."""

from tgplug.online.reducer import EdgeReducer
from tgplug.online.report import UpdateReport
from tgplug.online.wrapper import OnlineMetaWrapper

__all__ = ["EdgeReducer", "OnlineMetaWrapper", "UpdateReport"]
