"""TGOnline: cheap, regularised updates as new edges arrive."""

from tgplug.online.learner import UpdateReport
from tgplug.online.reducer import EdgeReducer
from tgplug.online.settings import Preset
from tgplug.online.train.loop import HistoricalNegatives, ReservoirReplay, UniformNegatives
from tgplug.online.update.contest import Guard, HoldoutMetrics
from tgplug.online.weights.parameters import Restart
from tgplug.online.wrapper import OnlineMetaWrapper

__all__ = [
    "EdgeReducer",
    "Guard",
    "HistoricalNegatives",
    "HoldoutMetrics",
    "OnlineMetaWrapper",
    "Preset",
    "ReservoirReplay",
    "Restart",
    "UniformNegatives",
    "UpdateReport",
]
