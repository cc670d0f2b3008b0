"""The settings of `OnlineMetaWrapper`, checked in one place. Its docstring explains them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import Any

from torch import Tensor

from tgplug._common import require_choice, require_count, require_number
from tgplug._options import describe, refuse_class, resolve
from tgplug.core import HistoryModel
from tgplug.core.callbacks import Callbacks
from tgplug.errors import SettingError
from tgplug.online.guard import GUARDS, Guard
from tgplug.online.late import LATE_POLICIES
from tgplug.online.losses import LOSSES, Scores, UsersLoss
from tgplug.online.negatives import NEGATIVES, UniformNegatives
from tgplug.online.reducer import Reducer
from tgplug.online.reservoir import REPLAYS, Replay
from tgplug.online.restarts import RESTARTS

USUAL = {"lr": 1e-3, "steps": 20, "loss": "softmax", "advance": "period"}
_BATCH_SIZE, _UPDATE_SOURCES = 256, 512
# For a model whose cost is by the pair and not by the node.
_PAIR_BATCH_SIZE, _PAIR_NEGATIVES, _FEW_DESTINATIONS = 100, 5, 32


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The options as they were given. The properties look up the objects that they name."""

    lr: float
    steps: int
    sigma: float | None
    restart: Any
    support: int
    optimizer: Any
    loss: Any
    negatives: Any
    advance: str
    batch_size: int | None
    fit_lr: float
    meta_steps: int
    meta_tasks: int
    second_order: bool
    guard: Any
    late: str
    max_history: int | None
    seed: int
    reducer: Reducer | None
    freeze: tuple[str, ...] | None
    callbacks: Callbacks
    replay: Any = None

    def __post_init__(self) -> None:
        for name, value in self.given().items():  # NumPy's numbers do not go into JSON.
            object.__setattr__(self, name, value.item() if hasattr(value, "item") else value)
        object.__setattr__(self, "callbacks", Callbacks(self.callbacks))
        for name in ("lr", "fit_lr"):
            require_number(name, getattr(self, name), zero=True)
        for name in ("steps", "meta_steps", "seed"):
            require_count(name, getattr(self, name), least=0)
        for name in ("support", "meta_tasks"):
            require_count(name, getattr(self, name))
        if self.sigma is not None:
            require_number("sigma", self.sigma)
        for name in ("batch_size", "max_history"):
            if getattr(self, name) is not None:
                require_count(name, getattr(self, name))
        if isinstance(self.negatives, str):
            resolve("negatives", self.negatives, NEGATIVES, "a count, or a sampler")
        elif self.negatives is not None and not callable(self.negatives):
            require_count("negatives", self.negatives)
        require_choice("advance", self.advance, ("period", "event"))
        require_choice("late", self.late, LATE_POLICIES)
        self._check_objects()

    def _check_objects(self) -> None:
        for name in ("restart", "loss", "negatives", "guard", "reducer", "replay"):
            refuse_class(name, getattr(self, name))
        resolve("restart", self.restart, RESTARTS, "a Restart")
        resolve("loss", self.loss, LOSSES, "a function (logits, target)")
        resolve("replay", self.replay, REPLAYS, "a ReservoirReplay")
        resolve("guard", self.guard, GUARDS, "a Guard")
        resolve("optimizer", self.optimizer, dict.fromkeys(("normalized", "sgd")), "torch.optim's")
        if self.reducer is not None and not callable(self.reducer):
            given = repr(self.reducer)
            raise SettingError(f"reducer must be an object such as EdgeReducer(), not {given}.")
        if self.second_order and callable(self.optimizer):
            raise SettingError(
                f"second_order cannot differentiate through {describe(self.optimizer)}. "
                'Use optimizer="normalized" or "sgd" with it.'
            )

    def given(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @property
    def loss_function(self) -> Callable[[Scores], Tensor]:
        return UsersLoss(self.loss) if callable(self.loss) else LOSSES[self.loss]

    @property
    def restart_rule(self) -> Callable[[Tensor, Tensor], Tensor | None]:
        return self.restart if callable(self.restart) else RESTARTS[self.restart]

    @property
    def guard_rule(self) -> Guard | None:
        return self.guard if callable(self.guard) else GUARDS[self.guard]

    @property
    def replay_rule(self) -> Replay | None:
        return self.replay if callable(self.replay) else REPLAYS[self.replay]

    def sampler(self, model: HistoryModel, *, pairwise: bool, destinations: int = 2**31) -> Any:
        """The negatives of a softmax, or of a `pairwise` loss."""
        if callable(self.negatives):
            return self.negatives
        if isinstance(self.negatives, str):
            return NEGATIVES[self.negatives]
        if pairwise:
            return UniformNegatives(count=1, shared=False)
        if self.negatives is None and destinations > _FEW_DESTINATIONS and model.scores_pairs:
            return UniformNegatives(count=_PAIR_NEGATIVES, shared=False)
        return UniformNegatives(count=self.negatives or UniformNegatives.count)

    def rows_per_step(self, model: HistoryModel, *, few_steps: bool) -> int:
        """`batch_size`, whose default is larger where a few steps cannot average noise out."""
        usual = _UPDATE_SOURCES if few_steps and self.advance == "period" else _BATCH_SIZE
        return self.batch_size or (_PAIR_BATCH_SIZE if model.scores_pairs else usual)


def with_defaults(options: Mapping[str, Any], model: HistoryModel) -> dict[str, Any]:
    """`options`, with the sampler's, the model's or the usual default where they are `None`."""
    negatives = options["negatives"]
    sampler = NEGATIVES.get(negatives) if isinstance(negatives, str) else negatives
    own = {**model.default_settings, **getattr(sampler, "default_settings", {})}
    if options["loss"] not in (None, own.get("loss")):
        own.pop("advance", None)  # Shared negatives are affordable only at a shared time.
    users_own = options["lr"], options["steps"], options["optimizer"]
    if "steps" in own and users_own != (None, None, "normalized"):  # The three suit each other.
        own = {name: value for name, value in own.items() if name not in ("lr", "steps")}
    given = {name: value for name, value in options.items() if value is not None}
    return {**options, **USUAL, **own, **given}


NAMES: Mapping[str, Any] = Settings.__annotations__
