"""The errors that tgplug raises on purpose. Each message names the cause and the cure."""


class TgplugError(Exception):
    """Base of every error below. The call that raised it changed nothing."""


class EventError(TgplugError, ValueError):
    """Events, node ids, times, features or labels that cannot be used as given."""


class LateEventError(EventError):
    """An event, or a query to a memory model, from before the newest observed time."""


class SettingError(TgplugError, ValueError):
    """An option outside its range, or options that contradict each other."""


class ModelError(TgplugError, ValueError):
    """A model that does not fit the adapter or breaks the model contract."""


class DataError(TgplugError, ValueError):
    """A file or a data set that is missing, broken or ambiguous."""


class CheckpointError(TgplugError, ValueError):
    """A checkpoint that is missing, damaged, too new, or made for another model."""
