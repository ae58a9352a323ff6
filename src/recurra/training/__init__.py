"""The one training loop, for every task."""

from recurra.training.checkpoint import Checkpoints, Stateful
from recurra.training.hardware import pick_device
from recurra.training.loop import Diverged, Interrupted, fit
from recurra.training.run import History
from recurra.training.settings import Settings

__all__ = ["Checkpoints", "Diverged", "History", "Interrupted", "Settings", "Stateful", "fit", "pick_device"]
