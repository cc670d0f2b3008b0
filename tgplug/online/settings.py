"""The settings of `OnlineMetaWrapper` as checked, plain data, and the presets that name some."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from tgplug._common import describe, require_choice, require_count, require_number
from tgplug.adapters.step.model import StepModel
from tgplug.core import HistoryModel
from tgplug.core.callbacks import Callbacks
from tgplug.errors import SettingError
from tgplug.online.reducer import EdgeReducer, Reducer

LATE_POLICIES = ("merge", "refuse", "drop", "clamp")
_PERIODS_FOR_LATE_EVENTS = 4
# For each option that takes a name or an object: the names, and what the object is.
_CHOICES: dict[str, tuple[tuple[Any, ...], str]] = {
    "restart": (("meta", "global", "previous", "average"), "a Restart"),
    "loss": (("softmax", "bce"), "a function (logits, target)"),
    "replay": ((None, "reservoir"), "a ReservoirReplay"),
    "reducer": ((None,), "an object such as EdgeReducer()"),
    "guard": ((True, False, None), "a Guard"),
    "optimizer": (("rmsprop", "normalized", "sgd"), "torch.optim's"),
}
USUAL = {"lr": 1e-3, "steps": 20, "restart": "meta", "support": 2, "optimizer": "normalized"}
_LOOP = {"lr": 3e-3, "steps": None, "restart": "previous", "support": 1, "optimizer": "rmsprop"}
_BATCH_SIZE = 256
_LOOP_BATCH_SIZE = 200
_UPDATE_SOURCES = 512
_PAIR_BATCH_SIZE = 100  # For a model whose cost is by the pair and not by the node.


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The options, checked. `OnlineMetaWrapper` explains them."""

    lr: float
    steps: int | None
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
    serve: str
    guard: Any
    late: str
    label_delay: int
    max_history: int | None
    seed: int
    reducer: Reducer | None
    freeze: tuple[str, ...] | None
    callbacks: Callbacks
    replay: Any = None

    def __post_init__(self) -> None:
        for name, value in dict(vars(self)).items():  # NumPy's numbers do not go into JSON.
            object.__setattr__(self, name, value.item() if hasattr(value, "item") else value)
        object.__setattr__(self, "callbacks", Callbacks(self.callbacks))
        for name in ("lr", "fit_lr"):
            require_number(name, getattr(self, name), zero=True)
        for name in ("meta_steps", "seed", "label_delay"):
            require_count(name, getattr(self, name), least=0)
        for name in ("support", "meta_tasks"):
            require_count(name, getattr(self, name))
        for name, least in (("steps", 0), ("batch_size", 1), ("max_history", 1)):
            if getattr(self, name) is not None:
                require_count(name, getattr(self, name), least=least)
        if self.sigma is not None:
            require_number("sigma", self.sigma)
        if isinstance(self.negatives, str):
            require_choice("negatives", self.negatives, ["historical"], "a count, or a sampler")
        elif self.negatives is not None and not callable(self.negatives):
            require_count("negatives", self.negatives)
        require_choice("advance", self.advance, ("period", "event"))
        require_choice("serve", self.serve, ("leader", "newest"))
        require_choice("late", self.late, LATE_POLICIES)
        for name in ("restart", "loss", "negatives", "guard", "reducer", "replay"):
            if isinstance(cls := getattr(self, name), type):
                raise SettingError(f"{name} must be an object, not a class. Pass {cls.__name__}().")
        for name, (names, what) in _CHOICES.items():
            require_choice(name, getattr(self, name), names, what)
        if self.second_order and callable(self.optimizer):
            raise SettingError(
                f"second_order cannot differentiate through {describe(self.optimizer)}. "
                'Use optimizer="normalized" or "sgd" with it.'
            )

    @property
    def is_contested(self) -> bool:
        """Whether the learner has to earn its place, and tunes its rate."""
        return self.serve == "leader" and bool(self.guard)

    @property
    def holds_out(self) -> bool:
        """Whether a `Guard` keeps events from training. A contest has its own tests."""
        return callable(self.guard) or (bool(self.guard) and not self.is_contested)

    @property
    def continues_a_loop(self) -> bool:
        """Whether updates go on as the loops do in which such models are usually trained."""
        return _continues_a_loop(vars(self))

    @property
    def periods_kept(self) -> int:
        """The periods that an update can go back over: its support set, and one to test on."""
        for_labels = self.label_delay and self.label_delay + 1
        for_events = _PERIODS_FOR_LATE_EVENTS if self.late == "merge" else 0
        return max(self.support + 1 + for_labels, for_events)

    def rows_per_step(self, model: HistoryModel, *, few_steps: bool) -> int:
        """`batch_size`, whose default is larger where a few steps cannot average noise out."""
        usual = _UPDATE_SOURCES if few_steps and self.advance == "period" else _BATCH_SIZE
        usual = _LOOP_BATCH_SIZE if self.continues_a_loop else usual
        return self.batch_size or (_PAIR_BATCH_SIZE if model.scores_pairs else usual)


def with_defaults(
    options: Mapping[str, Any], model: HistoryModel, sampler: object, *, is_fitted: bool
) -> Settings:
    """`options`, with the sampler's, the model's or the usual default where they are `None`."""
    given = {name: value for name, value in options.items() if value is not None}
    if isinstance(model, StepModel):
        for name in filter(given.get, ("loss", "negatives", "advance", "second_order")):
            raise SettingError(f"{name} is no option for a model whose own step makes the loss.")
    own = {**model.default_settings, **getattr(sampler, "default_settings", {})}
    if options["loss"] not in (None, own.get("loss")):
        own.pop("advance", None)  # Shared negatives are affordable only at a shared time.
    if "steps" in own and given.keys() & {"lr", "steps", "optimizer"}:  # The three suit each other.
        own = {name: value for name, value in own.items() if name not in ("lr", "steps")}
    chosen = {**options, "loss": "bce", "advance": "event", **own, **given}
    if is_fitted or not _continues_a_loop(chosen):
        chosen = {**options, "loss": "softmax", "advance": "period", **own, **given}
    usual = _LOOP if _continues_a_loop(chosen) else USUAL
    return Settings(**{**chosen, **usual, **own, **given})


def _continues_a_loop(options: Mapping[str, Any]) -> bool:
    return (options["serve"], options["loss"], options["advance"]) == ("leader", "bce", "event")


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


_PLAIN: dict[str, Any] = {"serve": "newest", "sigma": None}
_TGONLINE: dict[str, Any] = {"serve": "newest", "meta_steps": 8}
_PAPER = _TGONLINE | {"restart": "global", "optimizer": "sgd", "lr": 0.3, "sigma": 1.0}
PRESETS = {
    preset.name: preset
    for preset in (
        Preset("default"),
        Preset("frozen", _PLAIN | {"steps": 0}),
        Preset("finetune", _PLAIN | {"restart": "previous", "support": 1, "lr": 3e-4}),
        Preset("retrain", _PLAIN, refits=True),
        Preset("roland", _PLAIN | {"restart": "average", "support": 1, "lr": 3e-4}),
        Preset("spmf", _PLAIN | {"restart": "previous", "support": 1, "replay": "reservoir"}),
        Preset("tgonline", _TGONLINE),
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
