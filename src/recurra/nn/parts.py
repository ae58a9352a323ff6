"""The small modules that blocks are made of."""

import torch
from torch import Tensor, nn

from recurra.ops import layers as ops
from recurra.ops.operation import needs_plain_pytorch


class Linear(nn.Linear):
    """`torch.nn.Linear` on recurra's matrix kernel. Given `lengths`, it skips the padding of a (B, T, I) input."""

    def forward(self, input: Tensor, lengths: Tensor | None = None) -> Tensor:
        return ops.linear(input, self.weight, self.bias, lengths=lengths)


def normal_linear(input_size: int, output_size: int, bias: bool, deviation: float) -> Linear:
    """A linear map with normal weights and a zero bias."""
    layer = Linear(input_size, output_size, bias)
    nn.init.normal_(layer.weight, std=deviation)
    if bias:
        nn.init.zeros_(layer.bias)
    return layer


class Dropout(nn.Dropout):
    """`torch.nn.Dropout`, drawing 16 bits an element on a CPU, where PyTorch's draws take longer than a linear map."""

    def forward(self, input: Tensor) -> Tensor:
        if not (self.training and self.p):
            return input
        dropped = round(self.p * 2**16)
        if not input.is_cpu or not 0 < dropped < 2**16 or torch.compiler.is_compiling() or needs_plain_pytorch(False):
            return super().forward(input)
        bits = input.new_empty(input.numel() // 4 + 1, dtype=torch.int64).random_(-(2**63), None)
        draws = bits.view(torch.int16)[: input.numel()].view(input.shape)
        kept = draws.clamp_(dropped - 2**15 - 1, dropped - 2**15).sub_(dropped - 2**15 - 1)  # Faster than comparing.
        return input * kept.to(input.dtype).mul_(2**16 / (2**16 - dropped))


class BlockLinear(nn.Module):
    """A block-diagonal linear map; `weight` is (blocks, out, in)."""

    def __init__(self, blocks: int, input_size: int, output_size: int, bias: bool, deviation: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(blocks, output_size, input_size).normal_(std=deviation))
        self.bias = nn.Parameter(torch.zeros(blocks * output_size)) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        return ops.block_linear(x, self.weight, self.bias)


class Norm(nn.Module):
    """Layer norm, or RMS norm if not `centre`, taken over each of `groups` equal slices of the last axis."""

    def __init__(self, dim: int, *, groups: int = 1, centre: bool = True, bias: bool = False, eps: float = 1e-5):
        super().__init__()
        if groups < 1 or dim % groups:
            raise ValueError(f"dim must be a multiple of groups, got {dim} and {groups}")
        self.groups, self.centre, self.eps = groups, centre, eps
        self.weight = nn.Parameter(torch.ones(dim))
        self.bias = nn.Parameter(torch.zeros(dim)) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        return ops.norm(x, self.weight, self.bias, self.groups, self.centre, self.eps)


class CausalConv(nn.Module):
    """A depthwise convolution over the last `width` steps, followed by SiLU; `weight` is (dim, width)."""

    def __init__(self, dim: int, width: int) -> None:
        super().__init__()
        bound = width**-0.5
        self.weight = nn.Parameter(torch.empty(dim, width).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(dim).uniform_(-bound, bound))

    def forward(
        self, x: Tensor, history: Tensor | None, lengths: Tensor | None, resets: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        return ops.causal_conv(x, self.weight, self.bias, history, lengths, resets)


def is_plain(module: nn.Module) -> bool:
    """Whether a linear map is one of ours with no hooks, so that reading its weights stands for calling it."""
    hooked = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks
    return type(module) in (Linear, BlockLinear) and not hooked


def forget_bias(count: int, forget_gate: str) -> Tensor:
    """Biases that spread the forget gates from σ(3) to σ(6), whichever function the gate applies."""
    return for_gate(torch.linspace(3, 6, count), forget_gate)


def for_gate(sigmoid_bias: Tensor, forget_gate: str) -> Tensor:
    return sigmoid_bias if forget_gate == "sigmoid" else nn.functional.logsigmoid(sigmoid_bias)
