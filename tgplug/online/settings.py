"""The settings of `OnlineMetaWrapper` as checked, plain data, and the presets that name some."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from tgplug._common import (
    describe,
    refuse_class,
    require_choice,
    require_count,
    require_name,
    require_number,
)
from tgplug.core import HistoryModel
from tgplug.core.callbacks import Callbacks
from tgplug.errors import SettingError
from tgplug.online.reducer import EdgeReducer, Reducer

LATE_POLICIES = ("refuse", "drop", "clamp")
# For each option that takes a name or an object: the names, and what the object is.
_CHOICES: dict[str, tuple[tuple[Any, ...], str]] = {
    "restart": (("meta", "global", "previous", "average"), "a Restart"),
    "loss": (("softmax", "bce"), "a function (logits, target)"),
    "replay": ((None, "reservoir"), "a ReservoirReplay"),
    "guard": ((True, False, None), "a Guard"),
    "optimizer": (("normalized", "sgd"), "torch.optim's"),
}
USUAL = {"lr": 1e-3, "steps": 20, "loss": "softmax", "advance": "period"}
_BATCH_SIZE, _UPDATE_SOURCES = 256, 512
_PAIR_BATCH_SIZE = 100  # For a model whose cost is by the pair and not by the node.


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The options as they were given."""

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
            require_name("negatives", self.negatives, ["historical"], "a count, or a sampler")
        elif self.negatives is not None and not callable(self.negatives):
            require_count("negatives", self.negatives)
        require_choice("advance", self.advance, ("period", "event"))
        require_choice("late", self.late, LATE_POLICIES)
        self._check_objects()

    def _check_objects(self) -> None:
        for name in ("restart", "loss", "negatives", "guard", "reducer", "replay"):
            refuse_class(name, getattr(self, name))
        for name, (names, what) in _CHOICES.items():
            require_name(name, getattr(self, name), names, what)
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

    def rows_per_step(self, model: HistoryModel, *, few_steps: bool) -> int:
        """`batch_size`, whose default is larger where a few steps cannot average noise out."""
        usual = _UPDATE_SOURCES if few_steps and self.advance == "period" else _BATCH_SIZE
        return self.batch_size or (_PAIR_BATCH_SIZE if model.scores_pairs else usual)


def with_defaults(
    options: Mapping[str, Any], model: HistoryModel, sampler: object
) -> dict[str, Any]:
    """`options`, with the sampler's, the model's or the usual default where they are `None`."""
    own = {**model.default_settings, **getattr(sampler, "default_settings", {})}
    if options["loss"] not in (None, own.get("loss")):
        own.pop("advance", None)  # Shared negatives are affordable only at a shared time.
    users_own = options["lr"], options["steps"], options["optimizer"]
    if "steps" in own and users_own != (None, None, "normalized"):  # The three suit each other.
        own = {name: value for name, value in own.items() if name not in ("lr", "steps")}
    given = {name: value for name, value in options.items() if value is not None}
    return {**options, **USUAL, **own, **given}


NAMES: Mapping[str, Any] = Settings.__annotations__


@dataclass(frozen=True)
class Preset:
    """A strategy for updates: settings of `OnlineMetaWrapper` under a name.

    Attributes:
        name: What results call it.
        settings: Options of `OnlineMetaWrapper`, names or objects.
        refits: Whether `evaluate_online` fits a new model after each period instead of updating.

    Example:
        >>> import tgplug
        >>> gentle = Preset("gentle", {"lr": 1e-4, "restart": "previous"})
        >>> events = tgplug.datasets.load("collegemsg").events
        >>> model = tgplug.models.build_model("attentive", events)
        >>> tgplug.OnlineMetaWrapper.from_preset(gentle, model).lr
        0.0001
    """

    name: str
    settings: Mapping[str, Any] = field(default_factory=dict)
    refits: bool = field(default=False, kw_only=True)


_PLAIN: dict[str, Any] = {"meta_steps": 0, "sigma": None}
_PAPER = {"restart": "global", "optimizer": "sgd", "lr": 0.3, "sigma": 1.0}
PRESETS = {
    preset.name: preset
    for preset in (
        Preset("frozen", _PLAIN | {"steps": 0}),
        Preset("finetune", _PLAIN | {"restart": "previous", "support": 1, "lr": 3e-4}),
        Preset("retrain", _PLAIN, refits=True),
        Preset("roland", _PLAIN | {"restart": "average", "support": 1, "lr": 3e-4}),
        Preset("spmf", _PLAIN | {"restart": "previous", "support": 1, "replay": "reservoir"}),
        Preset("tgonline"),
        Preset("tgonline-paper", _PAPER | {"reducer": EdgeReducer()}),
    )
}


def as_preset(strategy: str | Preset | Mapping[str, Any]) -> Preset:
    if isinstance(strategy, Preset):
        return strategy
    if isinstance(strategy, Mapping):
        return Preset("custom", strategy)
    require_choice("strategy", strategy, PRESETS)
    return PRESETS[strategy]
