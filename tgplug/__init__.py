"""Drop-in plug-ins that keep a PyG temporal graph model accurate after deployment."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tgplug import (
        continual,
        core,
        datasets,
        deployment,
        errors,
        evaluation,
        io,
        models,
        online,
        plots,
    )
    from tgplug.adapters import check_model, from_dyglib, from_encoder, from_gnn, from_tgm, from_tgn
    from tgplug.continual import ContinualClassifier, LTDOLoss, TICRRegularizer
    from tgplug.core import ModelWrapper, TemporalModel, TemporalState
    from tgplug.deployment import ClassifierDeployment, Deployment
    from tgplug.graph import NodeDedup
    from tgplug.models import RecencyPrior
    from tgplug.online import EdgeReducer, OnlineMetaWrapper

__version__ = "0.2.0"

__all__ = [
    "ClassifierDeployment",
    "ContinualClassifier",
    "Deployment",
    "EdgeReducer",
    "LTDOLoss",
    "ModelWrapper",
    "NodeDedup",
    "OnlineMetaWrapper",
    "RecencyPrior",
    "TICRRegularizer",
    "TemporalModel",
    "TemporalState",
    "check_model",
    "continual",
    "core",
    "datasets",
    "deployment",
    "errors",
    "evaluation",
    "from_dyglib",
    "from_encoder",
    "from_gnn",
    "from_tgm",
    "from_tgn",
    "io",
    "models",
    "online",
    "plots",
]

# Names load on first use, so that `tgplug --help` does not wait for torch.
_HOMES = {
    "ClassifierDeployment": "deployment",
    "ContinualClassifier": "continual",
    "Deployment": "deployment",
    "EdgeReducer": "online",
    "LTDOLoss": "continual",
    "ModelWrapper": "core",
    "NodeDedup": "graph",
    "OnlineMetaWrapper": "online",
    "RecencyPrior": "models",
    "TICRRegularizer": "continual",
    "TemporalModel": "core",
    "TemporalState": "core",
    "check_model": "adapters",
    "from_dyglib": "adapters",
    "from_encoder": "adapters",
    "from_gnn": "adapters",
    "from_tgm": "adapters",
    "from_tgn": "adapters",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"tgplug.{_HOMES[name]}"), name)
    if name in __all__:
        return import_module(f"tgplug.{name}")
    raise AttributeError(f"module 'tgplug' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)
