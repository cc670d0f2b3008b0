"""The papers' main figures. Each function returns a matplotlib `Figure`, readable in greyscale."""

from tgplug.plots.papers import (
    accuracy_against_time,
    accuracy_per_period,
    degree_quartiles,
    forgetting_matrix,
    online_overview,
)
from tgplug.plots.status import lead_over_time

__all__ = [
    "accuracy_against_time",
    "accuracy_per_period",
    "degree_quartiles",
    "forgetting_matrix",
    "lead_over_time",
    "online_overview",
]
