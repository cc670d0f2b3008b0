"""The model contract, and the base classes that keep it for you."""

from tgplug.core.callbacks import Callback, EpochReport, StepReport
from tgplug.core.contract import ParameterGroup, TemporalModel, TemporalState, TrainingStage
from tgplug.core.contract import State as State
from tgplug.core.history_model import HistoryModel
from tgplug.core.model_wrapper import ModelWrapper
from tgplug.core.model_wrapper import with_history as with_history
from tgplug.core.packing import pack_model as pack_model
from tgplug.core.packing import unpack_model as unpack_model

__all__ = [
    "Callback",
    "EpochReport",
    "HistoryModel",
    "ModelWrapper",
    "ParameterGroup",
    "StepReport",
    "TemporalModel",
    "TemporalState",
    "TrainingStage",
]
