"""The runs behind `tgplug online`, apart from the command because they import torch."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tgplug._common import Progress
from tgplug.cli.terminal import within
from tgplug.core import TemporalModel
from tgplug.datasets import LinkDataset
from tgplug.deployment.links.builder import Recipe
from tgplug.evaluation.online import OnlineResult, evaluate_online, split_for_protocol
from tgplug.graph import Events, as_events
from tgplug.io import read_attributes
from tgplug.models import NodeAttributes, build_model
from tgplug.online import OnlineMetaWrapper
from tgplug.online.settings import PRESETS

_RULES = ("recency", "popularity")


class Comparison:
    """One data set, cut into periods, on which strategies and rules are evaluated."""

    def __init__(
        self,
        dataset: LinkDataset,
        tables: Mapping[Any, Path],
        periods: int,
        epochs: int,
        device: str,
    ) -> None:
        self.events = as_events(dataset.events)
        self._epochs = epochs
        self._device = device
        self.split = {"periods": periods, "offline": periods * 3 // 4, "validation": periods // 20}
        parts = split_for_protocol(self.events, **self.split)
        self._offline = Events.cat(parts[: self.split["offline"]])
        encoding = dataset.read_options.get("encoding")
        frames = {}
        for role, file in tables.items():
            read = read_attributes(file, dataset.ids, role=role, encoding=encoding)
            # A node that no event names is never ranked.
            frames[f"{role}s"] = read.frame[read.frame.index < len(dataset.ids)]
        attributes = NodeAttributes(**frames) if frames else None
        self._nodes = {"num_nodes": self.events.num_nodes, "x": dataset.x, "attributes": attributes}

    def of_strategies(
        self, recipe: Recipe, names: Sequence[str], seed: int, progress: Progress
    ) -> list[OnlineResult]:
        """Ordinary training is the same for all the strategies that update, so it runs once."""
        if not recipe.learns:
            return []
        nodes = copy.deepcopy(self._nodes)
        blank = recipe.build(self._offline, seed=seed, **nodes).to(self._device)
        trained = copy.deepcopy(blank)
        if not all(PRESETS[name].refits for name in names):
            OnlineMetaWrapper(trained, seed=seed).fit(
                self._offline, periods=self.split["offline"], epochs=self._epochs, progress=progress
            )
        starts = {True: (blank, self._epochs), False: (trained, 0)}
        return [self._run(n, n, *starts[PRESETS[n].refits], seed, progress) for n in names]

    def of_rules(self, recipe: Recipe, progress: Progress) -> list[OnlineResult]:
        names = dict.fromkeys(_RULES if recipe.learns else (recipe.model, *_RULES))
        rules = {name: build_model(name, self.events).to(self._device) for name in names}
        return [self._run(name, "frozen", rule, 0, 0, progress) for name, rule in rules.items()]

    def _run(
        self, name: str, how: str, model: TemporalModel, epochs: int, seed: int, progress: Progress
    ) -> OnlineResult:
        options: dict[str, Any] = {"epochs": epochs, "seed": seed, **self.split}
        told = within(name, progress)
        result = evaluate_online(model, self.events, strategy=how, progress=told, **options)
        return replace(result, name=name)
