"""Learning new node classes without forgetting the old ones."""

from tgplug.continual.classifier import ContinualClassifier
from tgplug.continual.ltdo import LTDOLoss
from tgplug.continual.mmd import linear_mmd, quadratic_mmd
from tgplug.continual.ticr import TICRRegularizer
from tgplug.continual.ticr_terms import boundary_loss, connectivity_loss

__all__ = [
    "ContinualClassifier",
    "LTDOLoss",
    "TICRRegularizer",
    "boundary_loss",
    "connectivity_loss",
    "linear_mmd",
    "quadratic_mmd",
]
