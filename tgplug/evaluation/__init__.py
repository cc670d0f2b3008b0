"""The protocols: TGOnline's periods, DyGLib's links, TGB's stream, and class-incremental tasks."""

from tgplug.evaluation.continual import ContinualEvaluator, ContinualResult, evaluate_continual
from tgplug.evaluation.links import LinkResult, evaluate_links
from tgplug.evaluation.online import OnlineResult, PeriodResult, evaluate_online, tune_online
from tgplug.evaluation.tgb import evaluate_affinity, evaluate_tgb, tgb_split

__all__ = [
    "ContinualEvaluator",
    "ContinualResult",
    "LinkResult",
    "OnlineResult",
    "PeriodResult",
    "evaluate_affinity",
    "evaluate_continual",
    "evaluate_links",
    "evaluate_online",
    "evaluate_tgb",
    "tgb_split",
    "tune_online",
]
