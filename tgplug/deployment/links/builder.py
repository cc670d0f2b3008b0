"""Makes a deployment's wrappers: the first, and an independent one for each loaded version.

Their models come from a recipe or from the user, and their attributes from tables.
"""

from __future__ import annotations

import inspect
import uuid
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import pandas as pd
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from tgplug._common import copied, require_choice, require_count, seeded
from tgplug.core import TemporalModel
from tgplug.datasets import LinkDataset
from tgplug.deployment.base import ids_of
from tgplug.errors import CheckpointError, EventError, ModelError, SettingError
from tgplug.graph import Events, as_events
from tgplug.io import IdMap, read_attributes
from tgplug.io.id_map import Role
from tgplug.io.parse.keyed import beside
from tgplug.models import NodeAttributes, RecencyPrior, build_model
from tgplug.models.catalog import HEURISTICS, LEARNED
from tgplug.online import EdgeReducer, OnlineMetaWrapper
from tgplug.online.node_updates import fixed_features
from tgplug.online.settings import NAMES, PRESETS
from tgplug.storage.manifest import Version

Device = str | torch.device | None
Factory = Callable[[], TemporalModel]
_DEFAULT = "attentive"
_OWN = "your own model"
_CURE = "Pass as model= a function without arguments that builds it anew, modules and all."


@dataclass(frozen=True)
class Recipe:
    """The built-in model that a command's or a deployment's options ask for."""

    model: str
    prior: bool

    @staticmethod
    def of(model: str | None, prior: bool | None) -> Recipe:
        """The default model has the prior; one that is asked for by name has it on request."""
        name = model or _DEFAULT
        require_choice("model (--model)", name, [*LEARNED, *HEURISTICS])
        if prior and name in HEURISTICS:
            raise SettingError(f"--prior needs a learned model, and {name} is a fixed rule.")
        return Recipe(name, model is None if prior is None else prior)

    @property
    def learns(self) -> bool:
        return self.model in LEARNED

    def __str__(self) -> str:
        return self.model + (" + prior" if self.prior else "")

    def build(self, events: Events, **options: Any) -> TemporalModel:
        model = build_model(self.model, events, **options)
        return RecencyPrior(model) if self.prior else model


class Builder:
    """Holds what a folder cannot store: the user's `model` and `objects`, and the `device`."""

    def __init__(self, model: Factory | None, device: Device, objects: Mapping[str, Any]) -> None:
        _require_settings(objects)
        self.model = model
        self.device = device
        # `freeze` is stored by name. The modules given here are not those of the model's copies.
        self._objects = {name: value for name, value in objects.items() if name != "freeze"}
        # The objects after each `configure` that changed them, by the key in its versions' notes.
        self._configured: dict[str, Mapping[str, Any]] = {}

    def first(
        self,
        data: LinkDataset,
        described: NewAttributes,
        model: str | TemporalModel | Factory | None,
        prior: bool | None,
        preset: str | None,
        settings: Mapping[str, Any],
        earlier: Version,
    ) -> OnlineMetaWrapper:
        """The untrained wrapper of a new fit. Later ones get the same model and objects.

        It takes the settings that are not given from the `earlier` version.
        """
        _require_settings(settings)
        settings = _settings_after(earlier, model, preset) | dict(settings)
        events = as_events(data.events)
        seed = settings.get("seed", 0)
        require_count("seed", seed, least=0)
        self._objects = _code_among(settings)
        attributes = NodeAttributes() if described.frames else None
        if model is None or isinstance(model, str):
            recipe = Recipe.of(model, prior)
            built = recipe.build(
                events, num_nodes=len(described.ids), x=data.x, attributes=attributes, seed=seed
            )
        else:
            recipe = Recipe(_OWN, bool(prior))
            self.model = factory_of(model, sample=events[:2])
            with seeded(torch.device("cpu"), seed, "build"):
                built = model if isinstance(model, TemporalModel) else self.model()
            built = _with_prior(built, attributes) if prior else built
        online = OnlineMetaWrapper.from_preset(preset or {}, self._placed(built), **settings)
        online.ids = data.ids
        online.notes = {
            "recipe": asdict(recipe),
            "edge_features": events.msg.size(1),
            "node_features": None if data.x is None else data.x.size(1),
            "read_options": data.read_options,
            "learned": {events.fingerprint(attributes=True): len(events)},
            "log": [],
        }
        described.give_to(online)
        return online

    def anew(self, old: OnlineMetaWrapper) -> OnlineMetaWrapper:
        """An untrained wrapper with the nodes, settings and notes of `old`."""
        before = old.history_model
        events = before.history.events.to(torch.device("cpu"))
        features = fixed_features(before)
        x = None if features is None else features.weight.detach().cpu()
        with seeded(torch.device("cpu"), old.seed, "build"):
            model = self._model(old.notes, events, x=x, num_nodes=before.num_nodes, seed=old.seed)
        online = OnlineMetaWrapper(model, **old.options)
        hand_over(old, online)
        # The user's model is built with the rows of nodes that have been forgotten since.
        names = ids_of(old).decode(range(len(ids_of(old))))
        online.forget([node for node, name in enumerate(names) if name is None])
        return online

    def load(self, meta: dict[str, Any], tensors: dict[str, Tensor]) -> OnlineMetaWrapper:
        notes = meta["notes"]
        if "recipe" not in notes:
            raise CheckpointError(
                "The folder was not made by `tgplug fit` or Deployment.fit, so its model is "
                "unknown here. Open it in Python with OnlineMetaWrapper.load."
            )
        none = torch.zeros(0, dtype=torch.long)
        blank = Events(none, none, none, torch.zeros(0, notes["edge_features"]))
        x = None if notes["node_features"] is None else torch.zeros(1, notes["node_features"])
        model = self._model(notes, blank, x=x)
        return OnlineMetaWrapper._from_state(meta, tensors, model, **self._objects_of(notes))

    def configure(self, online: OnlineMetaWrapper, settings: Mapping[str, Any]) -> None:
        """Change the `settings` of `online`, and of the copies of this version and later ones."""
        _require_settings(settings)
        for name, value in settings.items():
            setattr(online, name, value)
        before = self._objects_of(online.notes)
        new = _code_among(settings)
        if new or before.keys() & settings.keys():
            key = online.notes["configured"] = uuid.uuid4().hex
            self._configured[key] = {k: v for k, v in before.items() if k not in settings} | new

    def refuse_needless_model(self, notes: Mapping[str, Any]) -> None:
        if self.model is not None and (recipe := Recipe(**notes["recipe"])).model != _OWN:
            raise CheckpointError(f"The folder holds the built-in {recipe}, so leave out model=.")

    def _placed(self, model: TemporalModel) -> TemporalModel:
        return model if self.device is None else model.to(self.device)

    def _objects_of(self, notes: Mapping[str, Any]) -> Mapping[str, Any]:
        return self._configured.get(notes.get("configured", ""), self._objects)

    def _model(self, notes: Mapping[str, Any], events: Events, **options: Any) -> TemporalModel:
        """An untrained model. A built-in one is made for `events`, with `options`."""
        recipe = Recipe(**notes["recipe"])
        attributes = NodeAttributes() if "attributes" in notes else None
        if recipe.model != _OWN:
            return self._placed(recipe.build(events, attributes=attributes, **options))
        if self.model is None:
            raise CheckpointError(
                "The folder holds a model that was built in Python, and code is not stored. Build "
                "it again, and open the folder with tgplug.Deployment.open(folder, model=...)."
            )
        return self._placed(_with_prior(self.model(), attributes) if recipe.prior else self.model())


def hand_over(old: OnlineMetaWrapper, new: OnlineMetaWrapper) -> None:
    """Give `new` the ids, the attributes and the notes of `old`."""
    new.ids = old.ids
    new.notes = old.notes
    if (attributes := old.history_model.node_attributes) is not None:
        new.history_model.node_attributes.restore(attributes.snapshot())
        new.history_model.grow(attributes.num_nodes)


def factory_of(model: TemporalModel | Factory, sample: Events | None = None) -> Factory:
    """A function whose every call gives a model that shares no weight with any other.

    So one model can be served while another is trained. A copy is tried on the `sample`.
    """
    if isinstance(model, nn.Module) or not callable(model):
        template = _copy(_checked(model))
        # A function that the model holds is not copied, and may reach for the original's modules.
        trial = OnlineMetaWrapper(_copy(template))
        with seeded(torch.device("cpu"), "trial", wait=False), _RefuseWeightsOf(model):
            trial.history_model.reset()
            if sample is not None:
                trial.observe(sample)
            with suppress(EventError):  # A decoder may ask for more, such as an edge type.
                trial.score([1], [1])  # Not 0, with which DyGLib pads.
        return partial(_copy, template)
    try:
        inspect.signature(model).bind()
    except TypeError as error:
        raise ModelError(f"The function given as model= fails: {error}. {_CURE}") from None
    with seeded(torch.device("cpu"), "trial", wait=False):
        first, second = (_checked(model()) for _ in range(2))
    wraps_the_same = first is second or set(first.parameters()) & set(second.parameters())
    return factory_of(first, sample) if wraps_the_same else model


class _RefuseWeightsOf(TorchFunctionMode):
    """Raises as soon as this thread computes with a weight of `model`."""

    def __init__(self, model: nn.Module) -> None:
        self.names = {id(weight): name for name, weight in model.named_parameters()}

    def __torch_function__(self, call: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for value in tree_leaves((args, kwargs)):
            if name := self.names.get(id(value)):
                raise ModelError(
                    f"The model cannot be copied, since a copy still uses the original's `{name}`, "
                    f"as a function does that reaches for a module from outside. {_CURE}"
                )
        return call(*args, **kwargs or {})


def _checked(model: Any) -> TemporalModel:
    if not isinstance(model, TemporalModel):
        raise ModelError(
            f"model must be a TemporalModel, not {type(model).__name__}. "
            "Wrap your modules with tgplug.from_tgn or tgplug.from_gnn first."
        )
    return model


def _copy(model: TemporalModel) -> TemporalModel:
    held = [value for part in model.modules() for value in (*vars(part).values(), *part.buffers())]
    # torch refuses to copy tensors that autograd computed, which a model may keep as its state.
    detached = {id(t): t.detach().clone() for t in held if isinstance(t, Tensor) and t.grad_fn}
    try:
        return copied(model, detached)
    except (TypeError, RuntimeError) as error:
        raise ModelError(f"The model cannot be copied: {error}. {_CURE}") from error


def _with_prior(model: TemporalModel, attributes: NodeAttributes | None) -> TemporalModel:
    has_its_own = getattr(model, "node_attributes", None) is not None
    return RecencyPrior(model, attributes=None if has_its_own else attributes)


def _settings_after(earlier: Version, model: Any, preset: str | None) -> dict[str, Any]:
    """The settings that a new fit starts from. Code is not stored, so none is among them."""
    if "recipe" not in earlier.notes:
        return {"late": "merge"}
    settings = dict(earlier.meta["settings"])
    if isinstance(earlier.meta["reducer"], dict):
        settings["reducer"] = EdgeReducer(**earlier.meta["reducer"])
    name = (model or _DEFAULT) if isinstance(model, str | None) else _OWN
    if name != earlier.notes["recipe"]["model"]:
        settings.pop("freeze", None)  # It names the other model's weights.
    of_presets = {key for one in PRESETS.values() for key in one.settings} if preset else set()
    return {key: value for key, value in settings.items() if key not in of_presets}


def _code_among(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that are code, which a checkpoint does not hold."""
    code = {name for name, value in settings.items() if callable(value) or name == "callbacks"}
    return {name: settings[name] for name in code - {"freeze"}}


def _require_settings(settings: Mapping[str, Any]) -> None:
    for name in settings.keys() - NAMES.keys():
        raise SettingError(f"There is no setting {name!r}. There are: {', '.join(NAMES)}.")


class NewAttributes:
    """The `frames` that have rows, by role; the map with their `ids`; and what to note."""

    def __init__(
        self, tables: Mapping[Role, Any], ids: IdMap, earlier: Mapping[str, Any], layout: Any
    ) -> None:
        """Read each table as the `earlier` one of its role was read, beside events of `layout`."""
        self.frames: dict[Role, pd.DataFrame] = {}
        self.ids = ids
        self.notes = dict(earlier)
        self.forgotten = 0
        """How many rows were left out, since they are about a forgotten id."""
        for role, table in tables.items():
            if table is None:
                continue
            schema = earlier.get(role, {}).get("schema")
            found = beside(layout, read_attributes, table, self.ids, role=role, schema=schema)
            self.forgotten += found.forgotten
            if len(found.frame):
                self.ids = found.ids
                self.frames[role] = found.frame
                self.notes[role] = {"schema": list(map(_anonymous, found.schema))}

    def give_to(self, online: OnlineMetaWrapper) -> int:
        """Set the attributes, and say of how many nodes; of none, if the model had them all."""
        name = online.notes["recipe"]["model"]
        if self.frames and name in HEURISTICS:
            warnings.warn(f"{name} is a fixed rule, and ignores attributes.", stacklevel=3)
        if not self.frames or name in HEURISTICS:
            return 0
        if (held := online.history_model.node_attributes) is None:
            raise SettingError(
                "This model has no place for attributes. Fit it with source_features= "
                "(--source-features) or destination_features= (--destination-features), and, if "
                "it is your own, with prior=True."
            )
        online.ids = self.ids
        online.notes["attributes"] = self.notes
        before = held.snapshot()
        online.set_attributes(**{f"{role}s": frame for role, frame in self.frames.items()})
        is_repeat = all(before[key].equal(now) for key, now in held.snapshot().items())
        return 0 if is_repeat else sum(map(len, self.frames.values()))


def _anonymous(column: dict[str, Any]) -> dict[str, Any]:
    """The schema without its list of values, which no model needs and `forget` would miss."""
    if "values" not in column:
        return column
    return column | {"values": [], "shared": column["shared"] + len(column["values"])}
