"""Every pointwise equation, written once in plain PyTorch."""

from recurra.equations.cell import Cell

__all__ = ["Cell"]
