"""A learned score from the history of a pair and of its ends, on top of any model's own."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tgplug._common import full_precision, mode, require_choice, seeded
from tgplug.core import ModelWrapper, ParameterGroup, TemporalModel, TrainingStage
from tgplug.core.contract import FAST
from tgplug.core.history_model import Ranking, shared_row
from tgplug.errors import SettingError
from tgplug.graph import Events
from tgplug.graph.grid import Grid
from tgplug.models.attributes import NodeAttributes
from tgplug.models.prior.first import FirstScorer
from tgplug.models.prior.scorer import Candidates, Scorer
from tgplug.models.prior.signals import INDEXES, Moment

_STEP_SHARE, _FIT_STEPS, _BATCH_SIZE = 0.5, 60, 128
_FIRST_STEP_SHARE = 0.25
# On validation periods, a higher rate loses more on CollegeMsg than it gains on other data.
_HIGHEST_RATE = 1e-3


class RecencyPrior(ModelWrapper):
    """Adds to `model`'s logits a learned score from the history of each pair and of its ends.

    Every destination gets a term from its recent rates of visits. A pair that has met gets a term
    from its age and count, and any other from the short walks that join its ends, which measure
    how similar two items are and what follows what. With attributes, a destination gains by what
    it shares with the source's latest ones. All terms start at zero and are learned, as is how far
    to trust the model. The prior reads the model's own history and keeps no table of pairs.

    Args:
        model: Any `TemporalModel`. The result is one too.
        attributes: What is known about the nodes. By default, the attributes of `model`, if any.
        version: 1 gives the scorer of the first release. Loading takes the stored version.

    Raises:
        SettingError: If `model` already has other attributes.

    Example:
        >>> import tgplug
        >>> events = tgplug.datasets.load("collegemsg").events[:600]
        >>> model = RecencyPrior(tgplug.models.build_model("attentive", events, dim=8))
        >>> online = tgplug.OnlineMetaWrapper(model, meta_steps=0).fit(events, periods=3, epochs=1)
        >>> online.recommend([0], 5)[0].shape
        torch.Size([1, 5])
    """

    scorer: Scorer | FirstScorer

    def __init__(
        self, model: TemporalModel, *, attributes: NodeAttributes | None = None, version: int = 2
    ) -> None:
        require_choice("version", version, (1, 2))
        super().__init__(model)
        if self.default_settings.get("lr", 0) > _HIGHEST_RATE:
            self.default_settings = {**self.default_settings, "lr": _HIGHEST_RATE}
        if attributes is not None and attributes is not self.node_attributes:
            if self.node_attributes is not None:
                raise SettingError("The model has its own attributes. Leave out `attributes`.")
            attributes.attach(self)
        for name, selector in INDEXES.items():
            self.history.add_index(name, selector)
        self._build_scorer(version)
        self._register_load_state_dict_pre_hook(_before_loading, with_module=True)

    @property
    def version(self) -> int:
        return 1 if isinstance(self.scorer, FirstScorer) else 2

    def score_rows(self, src: Tensor, dst: Tensor, t: Tensor, **query: Tensor) -> Tensor:
        return self._on_top_of(self.model.score_rows(src, dst, t, **query), src, dst, t)

    def prepare_ranking(self, dst: Tensor, t: Tensor) -> Ranking:
        if type(self).score_rows is not RecencyPrior.score_rows:
            return super().prepare_ranking(dst, t)
        own, grid = (
            self.model.prepare_ranking(dst, t),
            Grid(dst[None], self.num_nodes, distinct=True),
        )
        added = self._prepare(grid, t)
        return lambda src, **query: added(own(src, **query), src)

    def parameter_groups(self) -> list[ParameterGroup]:
        own = ParameterGroup(list(self.scorer.parameters()), lr_scale=FAST)
        return [*self.model.parameter_groups(), own]

    def training_stages(self) -> list[TrainingStage]:
        """The prior first, so that it sees how well the model does on events it has not learned.

        The model then learns on its own scores, so that it cannot lean on the prior.
        """
        own = TrainingStage(
            self.scorer,
            self._score_over_fixed_model,
            step_share=_FIRST_STEP_SHARE,
            select=self._known,
        )
        if self.version > 1:
            size = None if self.scores_pairs else _BATCH_SIZE
            own = replace(own, step_share=_STEP_SHARE, fit_steps=_FIT_STEPS, batch_size=size)
        return [own, *self.model.training_stages()]

    def prepare_for(self, weights: Mapping[str, Tensor]) -> None:
        super().prepare_for(weights)
        _before_loading(self, weights, "")

    def _build_scorer(self, version: int) -> None:
        cpu, described = torch.device("cpu"), self.node_attributes is not None
        with seeded(cpu, "prior"), cpu:
            scorer = FirstScorer() if version == 1 else Scorer(with_attributes=described)
        self.scorer = scorer.to(self.device, self.dtype).train(self.training)

    def _on_top_of(self, own: Tensor, src: Tensor, dst: Tensor, t: Tensor) -> Tensor:
        return self._prepare(Grid(dst, self.num_nodes), t)(own, src)

    def _prepare(self, grid: Grid, t: Tensor) -> Ranking:
        """A function from the model's own logits and the sources to the logits with the prior."""
        scorer = self.scorer
        if isinstance(scorer, FirstScorer):
            return partial(scorer, self.history, grid=grid, t=t)
        with full_precision(self.device):
            moment = Moment.at(self.history, t)
            candidates = scorer.candidates(moment, grid, self.node_attributes)
        return partial(self._add, candidates)

    def _add(self, candidates: Candidates, own: Tensor, src: Tensor) -> Tensor:
        with full_precision(self.device):  # Masses and ages overflow half precision.
            return self.scorer(own.to(self.dtype), src, candidates)

    def _score_over_fixed_model(
        self, src: Tensor, dst: Tensor, t: Tensor, **query: Tensor
    ) -> Tensor:
        dst, t = shared_row(dst), shared_row(t)
        with torch.no_grad(), mode(self.model, training=False):
            own = self.model.score_rows(src, dst, t, **query)
        return self._on_top_of(own, src, dst, t)

    def _known(self, period: Events) -> Tensor:
        """The whole period, repeats included, except links to nodes that nothing is known about.

        Every such node among the negatives is sure to appear before training ends, and a prior
        that learned this would overrate unseen nodes once deployed.
        """
        met, attributes = self.history.index().before(period.dst, None)[1] > 0, self.node_attributes
        return met if attributes is None else met | attributes.is_destination(period.dst)


def _before_loading(prior: RecencyPrior, weights: Mapping[str, Any], prefix: str, *_: Any) -> None:
    """Give `prior` the scorer that `weights` were stored with."""
    version = 1 if f"{prefix}scorer.walk.0.weight" in weights else 2
    if f"{prefix}scorer.trust" in weights and version != prior.version:
        prior._build_scorer(version)
