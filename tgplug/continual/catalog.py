"""Strategies by name."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

import numpy as np

from tgplug._common import require_choice
from tgplug.continual.analytic import Analytic
from tgplug.continual.baselines import ERGNN, EWC, Joint, LwF
from tgplug.continual.nforgot import NForgot, Rebalanced
from tgplug.continual.strategy import Strategy
from tgplug.continual.training import Finetune
from tgplug.errors import SettingError

STRATEGIES: dict[str, type[Strategy]] = {
    "joint": Joint,
    "finetune": Finetune,
    "ewc": EWC,
    "lwf": LwF,
    "er-gnn": ERGNN,
    "nforgot": NForgot,
    "rebalanced": Rebalanced,
    "analytic": Analytic,
}
DEFAULT_STRATEGY = "analytic"


def setting_names(strategy: str) -> list[str]:
    require_choice("strategy", strategy, STRATEGIES)
    return [field.name for field in fields(STRATEGIES[strategy])]


def build_strategy(name: str, settings: Mapping[str, Any]) -> Strategy:
    known = setting_names(name)
    if unknown := sorted(settings.keys() - set(known)):
        raise SettingError(
            f"The strategy {name!r} has no setting `{unknown[0]}`. It has: {', '.join(known)}."
        )
    # NumPy's numbers, as a parameter sweep makes them, could not be saved as JSON.
    plain = {k: v.item() if isinstance(v, np.generic) else v for k, v in settings.items()}
    return STRATEGIES[name](**plain)
