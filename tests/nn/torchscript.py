"""TorchScript's entry points. PyTorch 2.16 no longer exports them, but users of earlier releases still call them."""

from torch.jit._script import script
from torch.jit._serialization import load, save
from torch.jit._trace import trace

__all__ = ["load", "save", "script", "trace"]
