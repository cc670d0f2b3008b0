"""Options that take a name or an object: looking the name up, and storing the choice."""

from collections.abc import Collection
from dataclasses import is_dataclass

from tgplug.errors import SettingError


def refuse_class(option: str, value: object) -> None:
    if isinstance(value, type):
        raise SettingError(f"{option} must be an object, not a class. Pass {value.__name__}().")


def describe(value: object) -> str:
    """A name for an object that is the same in every process."""
    if is_dataclass(value) and " at 0x" not in repr(value):
        return repr(value)
    return getattr(value, "__qualname__", type(value).__qualname__)


def require_name(option: str, value: object, names: Collection[object], what: str) -> None:
    """Require one of `names`, or else something that can be called."""
    if not callable(value) and value not in tuple(names):
        listed = ", ".join(map(repr, names))
        raise SettingError(f"{option} must be one of {listed}, or {what}, not {value!r}.")
