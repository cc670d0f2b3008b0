"""The settings of `OnlineMetaWrapper`, checked in one place. Its docstring explains them."""

from dataclasses import dataclass

from tgplug._common import require_choice, require_count, require_number
from tgplug.online.late import LATE_POLICIES


@dataclass(frozen=True, kw_only=True)
class Settings:
    lr: float
    steps: int
    sigma: float | None
    restart: str
    support: int
    optimizer: str
    loss: str
    negatives: int
    advance: str
    batch_size: int | None
    fit_lr: float
    meta_steps: int
    meta_tasks: int
    second_order: bool
    guard: bool
    late: str
    max_history: int | None
    seed: int

    def __post_init__(self) -> None:
        for name in ("lr", "fit_lr"):
            require_number(name, getattr(self, name), zero=True)
        for name in ("steps", "meta_steps", "seed"):
            require_count(name, getattr(self, name), least=0)
        for name in ("support", "negatives", "meta_tasks"):
            require_count(name, getattr(self, name))
        if self.sigma is not None:
            require_number("sigma", self.sigma)
        for name in ("batch_size", "max_history"):
            if getattr(self, name) is not None:
                require_count(name, getattr(self, name))
        require_choice("restart", self.restart, ("meta", "global", "previous", "average"))
        require_choice("optimizer", self.optimizer, ("normalized", "sgd"))
        require_choice("loss", self.loss, ("softmax", "bce"))
        require_choice("advance", self.advance, ("period", "event"))
        require_choice("late", self.late, LATE_POLICIES)
        for name, value in list(vars(self).items()):  # NumPy's numbers do not go into JSON.
            object.__setattr__(self, name, value.item() if hasattr(value, "item") else value)
