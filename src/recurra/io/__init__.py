"""Saving, loading, importing and exporting every kind of model."""

from recurra.io.official import from_xlstm
from recurra.io.onnx import export_onnx
from recurra.io.saving import load, save
from recurra.io.transformers import to_transformers

__all__ = ["export_onnx", "from_xlstm", "load", "save", "to_transformers"]
