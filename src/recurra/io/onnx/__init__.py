"""Export to ONNX: one step with explicit state, or whole sequences of any length."""

from recurra.io.onnx.export import export_onnx

__all__ = ["export_onnx"]
