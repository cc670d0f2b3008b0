"""Learning new node classes without forgetting the old ones."""

from tgplug.continual.classifier import ContinualClassifier
from tgplug.continual.losses.ltdo import LTDOLoss, linear_mmd, quadratic_mmd
from tgplug.continual.losses.ticr import TICRRegularizer, boundary_loss, connectivity_loss
from tgplug.continual.strategies.analytic import Analytic
from tgplug.continual.strategies.evidence import Evidence
from tgplug.continual.strategies.finetune import Finetune
from tgplug.continual.strategies.nforgot import ERGNN, EWC, TWP, Joint, LwF, NForgot, Rebalanced
from tgplug.continual.strategies.otgnet import OTGNet
from tgplug.continual.strategies.rules import Majority, TaskReport, Vote, WeakClassifierWarning
from tgplug.continual.strategy import Strategy, Task

__all__ = [
    "ERGNN",
    "EWC",
    "TWP",
    "Analytic",
    "ContinualClassifier",
    "Evidence",
    "Finetune",
    "Joint",
    "LTDOLoss",
    "LwF",
    "Majority",
    "NForgot",
    "OTGNet",
    "Rebalanced",
    "Strategy",
    "TICRRegularizer",
    "Task",
    "TaskReport",
    "Vote",
    "WeakClassifierWarning",
    "boundary_loss",
    "connectivity_loss",
    "linear_mmd",
    "quadratic_mmd",
]
