"""What every layer uses: progress, checks of options, and the modes that a model runs in."""

import copy
import math
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import is_dataclass
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from tgplug._random import seeded as seeded
from tgplug.errors import ModelError, SettingError

_PRODUCTS = ("linear", "matmul", "__matmul__", "mm", "bmm")

Progress = Callable[[str, int, int], None]
"""Told `(stage, done, total)` as long work advances."""


def silent(stage: str, done: int, total: int) -> None:
    """The default `Progress`: says nothing."""


def require_choice(name: str, value: object, choices: Collection[object], other: str = "") -> None:
    """Require one of `choices`, or else something that can be called, if `other` says what."""
    if not (other and callable(value)) and value not in tuple(choices):
        listed = ", ".join(map(repr, choices)) + (other and f", or {other}")
        raise SettingError(f"{name} must be one of {listed}, not {value!r}.")


def require_count(name: str, value: object, *, least: int = 1) -> None:
    if not isinstance(value, Integral) or int(value) < least:
        raise SettingError(f"{name} must be a whole number of at least {least}, not {value!r}.")


def require_number(name: str, value: object, *, zero: bool = False) -> None:
    """Require a finite number above zero, or at zero too."""
    number = float(value) if isinstance(value, Real) else math.nan
    if not math.isfinite(number) or number < 0 or (number == 0 and not zero):
        bound = "0 or more" if zero else "above 0"
        raise SettingError(f"{name} must be a finite number, {bound}, not {value!r}.")


def refuse_class(option: str, value: object) -> None:
    if isinstance(value, type):
        raise SettingError(f"{option} must be an object, not a class. Pass {value.__name__}().")


def describe(value: object) -> str:
    """A name for an object that is the same in every process."""
    if is_dataclass(value) and " at 0x" not in repr(value):
        return repr(value)
    return getattr(value, "__qualname__", type(value).__qualname__)


def require_float64(device: torch.device) -> None:
    if device.type == "mps":
        raise ModelError(
            "tgplug needs float64 for times, which Apple's MPS device lacks. "
            'Keep the model on the CPU: model.to("cpu").'
        )


def copied(value: Any, memo: dict[int, Any] | None = None) -> Any:
    """`deepcopy`, without the random draws that PyG 2.6's `Linear` makes when it is copied."""
    with seeded(torch.device("cpu"), "copy", wait=False):
        return copy.deepcopy(value, memo)


def update_device_attributes(model: nn.Module, device: torch.device) -> None:
    """Finish a move for modules that keep a `device` of their own, which `.to` does not change."""
    for module in model.modules():
        own = vars(module)
        if isinstance(own.get("device"), str | torch.device):
            own["device"] = device


@contextmanager
def mode(module: nn.Module, *, training: bool) -> Iterator[None]:
    """Put `module` in train or eval mode, then give each submodule its own mode back.

    A submodule's attribute `keep_modes` is a set of modules that are left alone.
    """
    parts = list(module.modules())
    kept = {other for part in parts for other in vars(part).get("keep_modes", ())}
    flipped = [part for part in parts if part.training != training and part not in kept]
    try:
        for part in flipped:
            part.training = training
        yield
    finally:
        for part in flipped:
            part.training = not training


@contextmanager
def making_state() -> Iterator[None]:
    """For tensors that outlive the call. Made in inference mode, they would break training."""
    with torch.inference_mode(False), torch.no_grad():
        yield


@contextmanager
def without_cudnn() -> Iterator[None]:
    """cuDNN cannot differentiate a recurrent layer in eval mode, or twice."""
    # `cudnn.flags` would also set the precision flags, which raises once a user has chosen those.
    was_enabled = torch.backends.cudnn.enabled
    try:
        torch.backends.cudnn.enabled = False
        yield
    finally:
        torch.backends.cudnn.enabled = was_enabled


def full_precision(device: torch.device) -> AbstractContextManager[object]:
    """Autocast off. Times overflow float16, and what is stored outlives the caller's autocast."""
    is_on = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    return torch.autocast(device.type, enabled=False) if is_on else nullcontext()


def safe_for_times(device: torch.device) -> AbstractContextManager[object]:
    """The caller's autocast, as far as a model that reads times can bear it.

    float16 ends at 65,504, which is 18 hours in seconds, so it is turned off. bfloat16 has the
    range, but its three digits would turn a time encoder's waves into noise.
    """
    kind = device.type
    if not torch.amp.is_autocast_available(kind) or not torch.is_autocast_enabled(kind):
        return nullcontext()
    is_half = torch.get_autocast_dtype(kind) == torch.float16
    return full_precision(device) if is_half else _ExactOuterProducts()


class _ExactOuterProducts(TorchFunctionMode):
    """Keeps autocast off a layer that reads a single number, as a time encoder does."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_exact = (
            getattr(func, "__name__", "") in _PRODUCTS
            and len(args) > 1
            and args[0].shape[-1:] == (1,)
            and all(each.dtype == torch.float32 for each in args if isinstance(each, Tensor))
        )
        with full_precision(args[0].device) if is_exact else nullcontext():
            return func(*args, **(kwargs or {}))
