"""Small helpers that every layer of the package uses."""

import hashlib
import math
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from numbers import Integral, Real

import torch
from torch import nn

from tgplug.errors import SettingError

Progress = Callable[[str, int, int], None]
"""Told `(stage, done, total)` as long work advances."""


def silent(stage: str, done: int, total: int) -> None:
    """The default `Progress`: says nothing."""


@contextmanager
def seeded(device: torch.device, *key: float | str) -> Iterator[None]:
    """Draw from a random stream named by `key`, and leave the caller's stream as it was.

    A key such as `(seed, "update", period)` makes a resumed run draw what an unbroken one would.
    """
    seed = int.from_bytes(hashlib.sha256(repr(key).encode()).digest()[:7], "big")
    on_gpu = device.type == "cuda"
    with torch.random.fork_rng(devices=[device] if on_gpu else []):
        torch.default_generator.manual_seed(seed)
        if on_gpu:
            with torch.cuda.device(device):
                torch.cuda.manual_seed(seed)
        yield


@contextmanager
def mode(module: nn.Module, *, training: bool) -> Iterator[None]:
    """Put `module` in train or eval mode, then give each submodule its own mode back."""
    flipped = [part for part in module.modules() if part.training != training]
    try:
        for part in flipped:
            part.training = training
        yield
    finally:
        for part in flipped:
            part.training = not training


def require_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in tuple(choices):
        listed = ", ".join(map(repr, choices))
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
