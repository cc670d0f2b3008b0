"""The built-in model that a command's or a deployment's options ask for."""

from dataclasses import dataclass

from torch import Tensor

from tgplug._common import require_choice
from tgplug.core import TemporalModel
from tgplug.errors import SettingError
from tgplug.graph import Events
from tgplug.models import NodeAttributes, RecencyPrior, build_model
from tgplug.models.catalog import HEURISTICS, LEARNED

BASELINES = ("recency", "popularity")


@dataclass(frozen=True)
class Recipe:
    model: str
    prior: bool

    @staticmethod
    def of(model: str | None, prior: bool | None) -> "Recipe":
        """The default model has the prior; one that is asked for by name has it on request."""
        name = model or "attentive"
        require_choice("model (--model)", name, [*LEARNED, *HEURISTICS])
        if prior and name in HEURISTICS:
            raise SettingError(f"--prior needs a learned model, and {name} is a fixed rule.")
        return Recipe(name, model is None if prior is None else prior)

    @property
    def learns(self) -> bool:
        return self.model in LEARNED

    def __str__(self) -> str:
        return self.model + (" + prior" if self.prior else "")

    def build(
        self,
        events: Events,
        num_nodes: int,
        x: Tensor | None,
        seed: int,
        attributes: NodeAttributes | None = None,
    ) -> TemporalModel:
        model = build_model(
            self.model, events, num_nodes=num_nodes, x=x, attributes=attributes, seed=seed
        )
        return RecencyPrior(model) if self.prior else model
