"""The small modules that blocks are made of.

Each draws its own weights in `reset_parameters`, and no module draws another's. So a model that was built on the meta
device can be initialised part by part, in any order.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from recurra.kernels.reference.sequences import state_dtype
from recurra.nn.masks import draws_quickly, dropout_mask
from recurra.ops import layers as ops
from recurra.ops.checks import check_sizes
from recurra.torch_internals import has_hooks


class Linear(nn.Linear):
    """`torch.nn.Linear` on recurra's matrix kernel. Given `lengths`, it skips the padding of a (B, T, I) input."""

    def forward(self, input: Tensor, lengths: Tensor | None = None) -> Tensor:
        return ops.linear(input, self.weight, self.bias, lengths=lengths)


class NormalLinear(Linear):
    """A linear map that starts with normal weights and a zero bias."""

    def __init__(self, input_size: int, output_size: int, bias: bool, deviation: float) -> None:
        self._deviation = deviation
        super().__init__(input_size, output_size, bias)

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=self._deviation)
        if self.bias is not None:
            nn.init.zeros_(self.bias)


class GateMap(Linear):
    """The map to each mLSTM head's input gate, then to each head's forget gate.

    Given the mean and deviation of the `input_bias`, the weights start at 0, as in the published blocks.
    """

    def __init__(
        self,
        input_size: int,
        heads: int,
        forget_gate: str,
        bias: bool = True,
        input_bias: tuple[float, float] | None = None,
        **factory: Any,
    ) -> None:
        self._forget_gate, self._input_bias = forget_gate, input_bias
        super().__init__(input_size, 2 * heads, bias, **factory)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        heads = self.out_features // 2
        if self._input_bias is None:
            super().reset_parameters()
        else:
            nn.init.zeros_(self.weight)
            nn.init.normal_(self.bias[:heads], *self._input_bias)
        if self.bias is not None:
            self.bias[heads:] = forget_bias(heads, self._forget_gate)


class NormalEmbedding(nn.Embedding):
    """An embedding that starts at a chosen scale."""

    def __init__(self, count: int, width: int, deviation: float) -> None:
        self._deviation = deviation
        super().__init__(count, width)

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=self._deviation)


class Dropout(nn.Dropout):
    """`torch.nn.Dropout` with faster draws on a CPU, where PyTorch's take longer than a linear map."""

    def forward(self, input: Tensor) -> Tensor:
        if not (self.training and self.p):
            return input
        if not draws_quickly(input):
            return super().forward(input)
        return input * dropout_mask(input.shape, self.p, input, input.dtype)


class BlockLinear(nn.Module):
    """A block-diagonal linear map; `weight` is (blocks, out, in). Each block's bias starts at `first_bias`, or 0."""

    def __init__(
        self,
        blocks: int,
        input_size: int,
        output_size: int,
        bias: bool,
        deviation: float,
        first_bias: Sequence[float] = (0.0,),
    ) -> None:
        super().__init__()
        self._deviation, self._first_bias = deviation, first_bias
        self.weight = nn.Parameter(torch.empty(blocks, output_size, input_size))
        self.bias = nn.Parameter(torch.empty(blocks * output_size)) if bias else None
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=self._deviation)
        if self.bias is not None:
            self.bias.view(len(self.weight), -1).copy_(torch.tensor(self._first_bias, device="cpu"))

    def forward(self, x: Tensor) -> Tensor:
        return ops.block_linear(x, self.weight, self.bias)


class Norm(nn.Module):
    """Layer norm, or RMS norm if not `centre`, taken over each of `groups` equal slices of the last axis."""

    def __init__(self, dim: int, *, groups: int = 1, centre: bool = True, bias: bool = False, eps: float = 1e-5):
        super().__init__()
        if groups < 1 or dim % groups:
            raise ValueError(f"dim must be a multiple of groups, got {dim} and {groups}")
        self.groups, self.centre, self.eps = groups, centre, eps
        self.weight = nn.Parameter(torch.empty(dim))
        self.bias = nn.Parameter(torch.empty(dim)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, x: Tensor) -> Tensor:
        return ops.norm(x, self.weight, self.bias, self.groups, self.centre, self.eps)


class CausalConv(nn.Module):
    """A depthwise convolution over the last `width` steps, followed by SiLU; `weight` is (dim, width)."""

    def __init__(self, dim: int, width: int) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.empty(dim, width)), nn.Parameter(torch.empty(dim))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = self.weight.shape[1] ** -0.5
        for weight in (self.weight, self.bias):
            nn.init.uniform_(weight, -bound, bound)

    def forward(
        self, x: Tensor, history: Tensor | None, lengths: Tensor | None, resets: Tensor | None
    ) -> Sequence[Tensor]:
        return ops.causal_conv(x, self.weight, self.bias, history, lengths, resets)


_LINEAR_FORWARDS = (Linear.forward, BlockLinear.forward)


def is_intercepted(module: nn.Module) -> bool:
    """Whether calling a module runs more than its class's `forward`: a hook, or a `forward` of its own."""
    return has_hooks(module) or "forward" in module.__dict__


def is_plain(module: nn.Module) -> bool:
    """Whether a linear map is one of ours and untouched, so that reading its weights stands for calling it."""
    return type(module).forward in _LINEAR_FORWARDS and not is_intercepted(module)


def zero_field(module: nn.Module, batch_size: int, *shape: int) -> Tensor:
    """Zeros of shape (batch_size, *shape), in the dtype and on the device in which a module keeps its state."""
    check_sizes(0, batch_size=batch_size)
    weight = next(module.parameters())
    return torch.zeros(batch_size, *shape, dtype=state_dtype(weight), device=weight.device)


def forget_bias(count: int, forget_gate: str) -> Tensor:
    """Biases that spread the forget gates from σ(3) to σ(6), whichever function the gate applies."""
    return for_gate(torch.linspace(3, 6, count), forget_gate)


def for_gate(sigmoid_bias: Tensor, forget_gate: str) -> Tensor:
    return sigmoid_bias if forget_gate == "sigmoid" else nn.functional.logsigmoid(sigmoid_bias)
