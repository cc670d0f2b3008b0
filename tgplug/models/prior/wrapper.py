"""A learned score from the history of a pair and of its ends, on top of any model's own."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tgplug._common import mode, seeded
from tgplug.core import ModelWrapper, ParameterGroup, TemporalModel, TrainingStage
from tgplug.core.contract import FAST
from tgplug.core.history_model import Ranking, shared_row
from tgplug.errors import SettingError
from tgplug.graph import Events
from tgplug.graph.history import as_kinds
from tgplug.graph.ragged import Grid
from tgplug.models.attributes import NodeAttributes
from tgplug.models.prior.earlier import EARLIER_INDEXES, FirstScorer, SecondScorer
from tgplug.models.prior.meanings import ANY
from tgplug.models.prior.scorer import Prepared, Scorer
from tgplug.models.prior.signals import INDEXES

# On validation periods, a higher rate loses more on CollegeMsg than it gains on other data.
_HIGHEST_RATE = 1e-3
_UNTYPED = 0.1
_TYPED_FIT_STEPS = 150
_TELLING: dict[str, Any] = {"walk.0.weight": FirstScorer, "heed_weights": SecondScorer}
"""A weight that only an earlier scorer has."""


class RecencyPrior(ModelWrapper):
    """Adds to `model`'s logits a learned score from the history of each pair and of its ends.

    Every destination gets a term from its recent rates of visits. A pair that has met gets a term
    from its age, its counts and their types, and any other from what joins its ends: short walks,
    and items that go with the source's whole past. With attributes, a destination gains by what it
    shares with the source's latest ones. The terms start at zero and are learned, as is how far to
    trust the model. The prior reads the model's own history and keeps no table of pairs. If the
    events have an `edge_type`, `score` and `recommend` take one too.

    Args:
        model: Any `TemporalModel`. The result is one too.
        attributes: What is known about the nodes. By default, the attributes of `model`, if any.

    Raises:
        SettingError: If `model` already has other attributes.

    Example:
        >>> import tgplug
        >>> events = tgplug.datasets.load("collegemsg").events[:600]
        >>> model = RecencyPrior(tgplug.models.build_model("attentive", events, dim=8))
        >>> online = tgplug.OnlineMetaWrapper(model).fit(events, periods=3, epochs=1)
        >>> online.recommend([0], 5)[0].shape
        torch.Size([1, 5])
    """

    scorer: Scorer | SecondScorer | FirstScorer

    def __init__(self, model: TemporalModel, *, attributes: NodeAttributes | None = None) -> None:
        super().__init__(model)
        self.is_built_in = self.model.is_built_in and type(self) is RecencyPrior
        if self.default_settings.get("lr", 0) > _HIGHEST_RATE:
            self.default_settings = {**self.default_settings, "lr": _HIGHEST_RATE}
        if attributes is not None and attributes is not self.node_attributes:
            if self.node_attributes is not None:
                raise SettingError("The model has its own attributes. Leave out `attributes`.")
            attributes.attach(self)
        self._build_scorer(Scorer)

    @property
    def version(self) -> int:
        """3, or 1 or 2 after loading weights that an earlier release stored."""
        return self.scorer.version

    def score_rows(self, src: Tensor, dst: Tensor, t: Tensor, **query: Tensor) -> Tensor:
        own = self._ask_model(self.model.score_rows, src, dst, t, **query)
        return self._prepare(Grid(dst, self.num_nodes), t)(own, src, *self._typed(query))

    def prepare_ranking(self, dst: Tensor, t: Tensor) -> Ranking:
        if type(self).score_rows is not RecencyPrior.score_rows:
            return super().prepare_ranking(dst, t)
        own = partial(self._ask_model, self.model.prepare_ranking(dst, t))
        added = self._prepare(Grid(dst[None], self.num_nodes, distinct=True), t)
        if isinstance(added, Prepared) and self.suits_arrays(self.scorer, t):
            added = added.on_arrays(in_place=self.is_built_in)  # A user's model may keep its own.
        return lambda src, **query: added(own(src, **query), src, *self._typed(query))

    def read_attributes(self, given: Mapping[str, Any], rows: int) -> dict[str, Tensor]:
        if not self.history.has_types:
            return self.model.read_attributes(given, rows)
        return super().read_attributes(given, rows)

    def parameter_groups(self) -> list[ParameterGroup]:
        own = ParameterGroup(list(self.scorer.parameters()), lr_scale=FAST)
        return [*self.model.parameter_groups(), own]

    def _stages(self) -> list[TrainingStage]:
        """The prior first, so that it sees how well the model does on events it has not learned.

        The model then learns on its own scores, so that it cannot lean on the prior.
        """
        pace = {**self.scorer.pace, "batch_size": None} if self.scores_pairs else self.scorer.pace
        if self.version > 2 and self.history.has_types:
            pace = {**pace, "fit_steps": _TYPED_FIT_STEPS}
        own = TrainingStage(self.scorer, self._score_over_fixed_model, select=self._known, **pace)
        others = self.model.training_stages()
        return [own, *(replace(one, score=partial(self._ask_model, one.score)) for one in others)]

    def prepare_for(self, weights: Mapping[str, Tensor]) -> None:
        super().prepare_for(weights)
        self._take_stored_scorer(weights, "")

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        self._take_stored_scorer(state, prefix)
        super()._load_from_state_dict(state, prefix, *rest)

    def _take_stored_scorer(self, weights: Mapping[str, Tensor], prefix: str) -> None:
        if f"{prefix}scorer.trust" in weights:
            found = (kind for name, kind in _TELLING.items() if f"{prefix}scorer.{name}" in weights)
            if (stored := next(found, Scorer)).version != self.version:
                self._build_scorer(stored)

    def _build_scorer(self, kind: type[Scorer | SecondScorer | FirstScorer]) -> None:
        for name, selector in (INDEXES if kind is Scorer else EARLIER_INDEXES).items():
            self.history.add_index(name, selector)
        with seeded(torch.device("cpu"), "prior"), torch.device("cpu"):
            scorer = kind(with_attributes=self.node_attributes is not None)
        if isinstance(scorer, Scorer) and self.is_built_in and list(self.model.parameters()):
            scorer.stranger.data[-1] = 0  # A stranger's own embedding is still random.
        self.scorer = scorer.to(self.device, self.dtype).train(self.training)
        typed = ("edge_type",) if kind is Scorer else ()
        self.history.read_by_others = typed
        self.query_attributes = tuple(dict.fromkeys((*self.model.query_attributes, *typed)))

    def _ask_model(self, ask: Callable[..., Tensor], /, *ends: Tensor, **query: Tensor) -> Tensor:
        wanted = self.model.query_attributes
        return ask(*ends, **{name: values for name, values in query.items() if name in wanted})

    def _typed(self, query: Mapping[str, Tensor]) -> list[Tensor]:
        """The kinds [B] that `query` asks for, if the scorer takes them."""
        asked = query.get("edge_type")
        is_taken = asked is not None and asked.dim() == 1 and self.version > 2
        return [as_kinds(query["edge_type"])] if is_taken else []

    def _prepare(self, grid: Grid, t: Tensor) -> Any:
        return self.scorer.prepare(self.history, grid, t, self.node_attributes)

    def _score_over_fixed_model(
        self, src: Tensor, dst: Tensor, t: Tensor, **query: Tensor
    ) -> Tensor:
        dst = shared_row(dst)
        t = shared_row(t)
        with torch.no_grad(), mode(self.model, training=False):
            own = self._ask_model(self.model.score_rows, src, dst, t, **query)
        # Some queries lose their type, so that the prior also learns to answer without one.
        typed = [
            kind.where(torch.rand(len(src), device=src.device) > _UNTYPED, ANY)
            for kind in self._typed(query)
        ]
        return self._prepare(Grid(dst, self.num_nodes), t)(own, src, *typed)

    def _known(self, period: Events) -> Tensor:
        """The whole period, repeats included, except links to nodes that nothing is known about.

        Every such node among the negatives is sure to appear before training ends, and a prior
        that learned this would overrate unseen nodes once deployed.
        """
        met = self.history.index().before(period.dst, None)[1] > 0
        attributes = self.node_attributes
        return met if attributes is None else met | attributes.is_destination(period.dst)
