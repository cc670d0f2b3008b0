"""The built-in strategies by name, and what a checkpoint holds of a strategy."""

from collections.abc import Mapping
from dataclasses import fields, is_dataclass, replace
from inspect import signature
from itertools import takewhile
from typing import Any

from torch import Tensor

from tgplug._common import require_choice
from tgplug.continual.strategies.analytic import Analytic
from tgplug.continual.strategies.evidence import Evidence
from tgplug.continual.strategies.finetune import Finetune
from tgplug.continual.strategies.nforgot import ERGNN, EWC, TWP, Joint, LwF, NForgot, Rebalanced
from tgplug.continual.strategies.otgnet import OTGNet
from tgplug.continual.strategies.rules import Majority, Vote
from tgplug.continual.strategy import Strategy
from tgplug.core import State
from tgplug.errors import CheckpointError, SettingError

STRATEGIES: dict[str, type[Strategy]] = {
    "joint": Joint,
    "finetune": Finetune,
    "ewc": EWC,
    "twp": TWP,
    "lwf": LwF,
    "er-gnn": ERGNN,
    "otgnet": OTGNet,
    "nforgot": NForgot,
    "rebalanced": Rebalanced,
    "analytic": Analytic,
    "evidence": Evidence,
    "majority": Majority,
    "vote": Vote,
}
DEFAULT_STRATEGY = "evidence"
RULES = ("majority", "vote")


def setting_names(strategy: str) -> list[str]:
    return list(_settings_of(build_strategy(strategy, {})))


def build_strategy(strategy: str | Strategy, settings: Mapping[str, Any]) -> Strategy:
    """The object that `strategy` is or names, with `settings` in place of its own."""
    if isinstance(strategy, str):
        require_choice("strategy", strategy, STRATEGIES)
        strategy = STRATEGIES[strategy]()
    if isinstance(strategy, type) or not all(hasattr(strategy, m) for m in ("learn", "logits")):
        raise SettingError(
            f"strategy must be a name or an object with `learn` and `logits`, such as "
            f"tgplug.continual.EWC(), not {strategy!r}."
        )
    known = _settings_of(strategy)
    if unknown := sorted(settings.keys() - known):
        raise SettingError(
            f"The strategy {name_of(strategy)!r} has no setting `{unknown[0]}`. "
            f"It has: {', '.join(known) or 'none'}."
        )
    return replace(strategy, **settings) if settings else strategy


def _settings_of(strategy: Strategy) -> dict[str, Any]:
    named = fields(strategy) if is_dataclass(strategy) else ()
    return {field.name: getattr(strategy, field.name) for field in named}


def pack_strategy(strategy: Strategy) -> dict[str, Any]:
    """What a checkpoint holds of a strategy. A user's own has no `settings` there."""
    built_in = type(strategy) in STRATEGIES.values()
    return {"strategy": name_of(strategy), "settings": _settings_of(strategy) if built_in else None}


def unpack_strategy(meta: Mapping[str, Any], given: str | Strategy | None) -> Strategy:
    """The strategy that `pack_strategy` wrote of, or the `given` one if it is of that kind."""
    name = meta["strategy"]
    settings = meta["settings"]
    if given is None or given == name:
        if settings is None:
            raise CheckpointError(
                f"The checkpoint was saved with a strategy of your own, {name}, and code is not "
                "stored. Pass strategy= again."
            )
        return build_strategy(name, settings)
    strategy = build_strategy(given, {})
    if name_of(strategy) != name:
        raise CheckpointError(
            f"The checkpoint holds the state of the strategy {name}, which {name_of(strategy)} "
            "cannot use. Pass the same strategy as before."
        )
    return strategy


def without_nodes(strategy: Any, nodes: Tensor, state: State) -> Any:
    """`strategy.forget`, which is refused unless it was written for the code that fills `state`."""
    kinds: tuple[Any, ...] = type(strategy).__mro__
    own = takewhile(lambda kind: kind not in STRATEGIES.values(), kinds)
    newest = next((k for k in own if vars(k).keys() & {"forget", "learn", "remember"}), None)
    if newest is not None and "forget" not in vars(newest):
        return Strategy.forget(strategy, nodes, state)
    if "state" in signature(strategy.forget).parameters:
        return strategy.forget(nodes=nodes, state=state)
    strategy.forget(nodes)
    built_in = next((kind for kind in kinds if kind in STRATEGIES.values()), None)
    return state if built_in is None else built_in.forget(strategy, nodes, state)


def name_of(strategy: Strategy) -> str:
    names = {kind: name for name, kind in STRATEGIES.items()}
    return names.get(type(strategy), type(strategy).__name__)
