"""Makes the wrapper of a deployment: the first one, and one for each version that is loaded."""

from __future__ import annotations

import uuid
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from tgplug._common import require_count, seeded
from tgplug.core import TemporalModel
from tgplug.deployment.copies import Factory, factory_of
from tgplug.deployment.links.attributes import Described
from tgplug.deployment.links.recipe import Recipe
from tgplug.errors import CheckpointError, SettingError
from tgplug.graph import Events, as_events
from tgplug.models import NodeAttributes, RecencyPrior
from tgplug.online import OnlineMetaWrapper
from tgplug.online.settings import NAMES

if TYPE_CHECKING:
    from tgplug.datasets import LinkDataset

Device = str | torch.device | None
_OWN = "your own model"


@dataclass(frozen=True)
class Builder:
    """What a folder cannot store: the user's `model` and `objects`, and the `device`."""

    model: Factory | None = None
    device: Device = None
    objects: Mapping[str, Any] = field(default_factory=dict)
    configured: dict[str, Mapping[str, Any]] = field(default_factory=dict)
    """The objects after each `configure` that changed them, by the key in its versions' notes."""

    @staticmethod
    def first(
        data: LinkDataset,
        described: Described,
        model: str | TemporalModel | Factory | None,
        prior: bool | None,
        preset: str | None,
        device: Device,
        settings: Mapping[str, Any],
    ) -> tuple[Builder, OnlineMetaWrapper]:
        """The builder of a new deployment, and its untrained wrapper."""
        _require_settings(settings)
        events, seed = as_events(data.events), settings.get("seed", 0)
        require_count("seed", seed, least=0)
        attributes = NodeAttributes() if described.frames else None
        if model is None or isinstance(model, str):
            recipe, factory = Recipe.of(model, prior), None
            built = recipe.build(events, len(described.ids), data.x, seed, attributes)
        else:
            recipe, factory = Recipe(_OWN, bool(prior)), factory_of(model)
            with seeded(torch.device("cpu"), seed, "build"):
                built = model if isinstance(model, TemporalModel) else factory()
            built = _with_prior(built, attributes) if prior else built
        online = OnlineMetaWrapper.from_preset(preset or {}, _placed(built, device), **settings)
        online.ids = data.ids
        online.notes = {
            "recipe": asdict(recipe),
            "edge_features": events.msg.size(1),
            "node_features": None if data.x is None else data.x.size(1),
            "read_options": data.read_options,
            "learned": [events.fingerprint()],
            "log": [],
        }
        described.give_to(online)
        return Builder(factory, device, _objects(settings)), online

    @staticmethod
    def again(
        model: TemporalModel | Factory | None, device: Device, objects: Mapping[str, Any]
    ) -> Builder:
        """The builder of a deployment that exists."""
        _require_settings(objects)
        # `freeze` is stored by name. The modules given here are not those of the model's copies.
        given = {name: value for name, value in objects.items() if name != "freeze"}
        return Builder(None if model is None else factory_of(model), device, given)

    def load(
        self, folder: Path, meta: dict[str, Any], tensors: dict[str, Tensor]
    ) -> OnlineMetaWrapper:
        model = _placed(self._blank_model(folder, meta["notes"]), self.device)
        return OnlineMetaWrapper._from_state(
            meta, tensors, model, **self._objects_of(meta["notes"])
        )

    def configure(self, online: OnlineMetaWrapper, settings: Mapping[str, Any]) -> None:
        """Change the `settings` of `online`, and of the copies of this version and later ones."""
        _require_settings(settings)
        for name, value in settings.items():
            setattr(online, name, value)
        before, new = self._objects_of(online.notes), _objects(settings)
        if new or before.keys() & settings.keys():
            key = online.notes["configured"] = uuid.uuid4().hex
            self.configured[key] = {k: v for k, v in before.items() if k not in settings} | new

    def _objects_of(self, notes: Mapping[str, Any]) -> Mapping[str, Any]:
        return self.configured.get(notes.get("configured", ""), self.objects)

    def _blank_model(self, folder: Path, notes: Mapping[str, Any]) -> TemporalModel:
        if "recipe" not in notes:
            raise CheckpointError(
                f"{folder} was not made by `tgplug fit` or Deployment.fit, so its model is unknown "
                "here. Open it in Python with OnlineMetaWrapper.load."
            )
        recipe = Recipe(**notes["recipe"])
        attributes = NodeAttributes() if "attributes" in notes else None
        if recipe.model == _OWN and self.model is not None:
            return _with_prior(self.model(), attributes) if recipe.prior else self.model()
        if recipe.model == _OWN:
            raise CheckpointError(
                f"{folder} holds a model that was built in Python, and code is not stored. Build "
                "it again, and open the folder with tgplug.Deployment.open(folder, model=...)."
            )
        if self.model is not None:
            raise CheckpointError(f"{folder} holds the built-in {recipe}, so leave out model=.")
        none, width = torch.zeros(0, dtype=torch.long), notes["node_features"]
        blank = Events(none, none, none, torch.zeros(0, notes["edge_features"]))
        x = None if width is None else torch.zeros(1, width)
        return recipe.build(blank, 1, x, 0, attributes)


def _with_prior(model: TemporalModel, attributes: NodeAttributes | None) -> TemporalModel:
    has_its_own = getattr(model, "node_attributes", None) is not None
    return RecencyPrior(model, attributes=None if has_its_own else attributes)


def _placed(model: TemporalModel, device: Device) -> TemporalModel:
    return model if device is None else model.to(device)


def _objects(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that are code, which a checkpoint does not hold."""
    code = {name for name, value in settings.items() if callable(value) or name == "callbacks"}
    return {name: settings[name] for name in code - {"freeze"}}


def _require_settings(settings: Mapping[str, Any]) -> None:
    for name in settings.keys() - NAMES.keys():
        raise SettingError(f"There is no setting {name!r}. There are: {', '.join(NAMES)}.")
