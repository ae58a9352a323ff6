"""The operations that Triton offers."""

from recurra.kernels.gpu import causal_conv, mlstm, norm, pointwise, query_key_value, scan

__all__ = ["causal_conv", "mlstm", "norm", "pointwise", "query_key_value", "scan"]
