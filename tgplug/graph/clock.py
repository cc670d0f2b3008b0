"""Turns exact times into the small numbers that a network can use."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from tgplug._common import require_number
from tgplug.errors import SettingError


def just_after(t: Tensor) -> Tensor:
    """The next time that the type of `t` can hold."""
    return t.nextafter(torch.full_like(t, torch.inf)) if t.is_floating_point() else t + 1


@dataclass(frozen=True)
class Clock:
    """Subtracts in the times' own type, which is exact, and only then divides by `unit`."""

    origin: int | float = 0
    unit: int | float = 1

    def __post_init__(self) -> None:
        require_number("time_unit", self.unit)
        if not isinstance(self.origin, int | float) or not math.isfinite(self.origin):
            raise SettingError(f"time_origin must be a finite number, not {self.origin!r}.")

    @staticmethod
    def of(origin: object, unit: object) -> Clock:
        """From numbers, or from one-element tensors such as `data.t[0]`."""
        return Clock(*(v.item() if hasattr(v, "item") else v for v in (origin, unit)))  # type: ignore[arg-type]

    @staticmethod
    def fitted(t: Tensor) -> Clock:
        """Starts at the first of the sorted times `t`, and counts in mean gaps between them."""
        if not len(t):
            return Clock()
        return Clock(t[0].item(), (t[-1] - t[0]).item() / len(t) or 1)

    def origin_like(self, t: Tensor) -> int | float:
        """The origin as a number that does not turn integer times `t` into floats."""
        return self.origin if t.is_floating_point() else math.floor(self.origin)

    def gap(self, later: Tensor, earlier: Tensor | int | float) -> Tensor:
        """`(later - earlier) / unit` in float64."""
        return (later - earlier).double() / self.unit

    def elapsed(self, t: Tensor) -> Tensor:
        """Time since the origin. Integers stay integers if the unit is 1."""
        origin = self.origin_like(t)
        return t - origin if self.unit == 1 else self.gap(t, origin)
