"""The specification: every operation in plain PyTorch, for any device and dtype."""

from recurra.kernels.reference.layers import block_linear, causal_conv, linear, norm, pointwise, query_key_value
from recurra.kernels.reference.mlstm import mlstm
from recurra.kernels.reference.scan import scan

__all__ = ["block_linear", "causal_conv", "linear", "mlstm", "norm", "pointwise", "query_key_value", "scan"]
