from .classes.deployment import ClassifierDeployment
from .links.deployment import Deployment

__all__ = ["ClassifierDeployment", "Deployment"]
