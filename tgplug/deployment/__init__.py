"""A model in a folder of versions, spoken to in the user's own ids."""

from typing import TYPE_CHECKING

from tgplug._lazy import lazy_names

if TYPE_CHECKING:
    from tgplug.deployment.classes.deployment import ClassifierDeployment
    from tgplug.deployment.links.deployment import Deployment

__all__ = ["ClassifierDeployment", "Deployment"]

__getattr__, __dir__ = lazy_names(
    __name__, {"ClassifierDeployment": "classes.deployment", "Deployment": "links.deployment"}
)
