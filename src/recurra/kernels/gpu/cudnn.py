"""The scan of a dense LSTM, GRU or tanh RNN by PyTorch's own layer, which on a GPU is cuDNN's.

Called as a kernel, it gains what the contract asks and that layer lacks: true float32, backward in evaluation mode and
second derivatives. The tape is the two ends of a private autograd graph, so `torch.compile` cannot take this route.
"""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from recurra.equations import cells
from recurra.kernels.arguments import ScanInputs, ScanOptions
from recurra.kernels.gpu.launching import allows_tf32
from recurra.kernels.reference.sequences import without_autocast
from recurra.kernels.traced import TracedCell

# ReLU is left out: whether cuDNN's passes NaN on is not documented.
_LAYERS: dict[type, Any] = {cells.LSTM: torch.lstm, cells.GRU: torch.gru, cells.TanhRNN: torch.rnn_tanh}
_precision_lock = threading.RLock()


def has_layer(cell: TracedCell, x: Tensor) -> bool:
    return cell.cell in _LAYERS and torch.backends.cudnn.is_acceptable(x)


def accepts(options: ScanOptions, inputs: ScanInputs[Tensor]) -> bool:
    plain = options.heads == 1 and not (options.clip or options.every_field) and inputs.input_weight is not None
    dense = all(extra is None for extra in (inputs.lengths, inputs.resets, inputs.masks, inputs.feedback_mask))
    return plain and dense and has_layer(options.cell, inputs.x)


@contextmanager
def _matmul_precision(x: Tensor) -> Iterator[None]:
    """Make cuDNN follow the setting for matrix products. Its own defaults to TF32, and is process-wide."""
    settings: Any = torch.backends.cudnn.rnn
    with _precision_lock, without_autocast(x):
        previous, settings.fp32_precision = settings.fp32_precision, "tf32" if allows_tf32() else "ieee"
        try:
            yield
        finally:
            settings.fp32_precision = previous


def _run(training: bool, options: ScanOptions, inputs: ScanInputs[Any]) -> list[Tensor]:
    x, projection = inputs.x, inputs.projection
    input_weight, recurrent_weight = inputs.input_weight, inputs.recurrent_weight
    cell, reverse = options.cell, options.reverse
    assert input_weight is not None and recurrent_weight is not None
    matrices = [input_weight, recurrent_weight[0], *([] if projection is None else [projection])]
    biases = [
        x.new_zeros(len(input_weight)) if bias is None else bias for bias in (inputs.input_bias, inputs.recurrent_bias)
    ]
    # cuDNN wants one buffer with the matrices first; given anything else, PyTorch copies it and warns.
    parts = [part.to(x.dtype) for part in matrices + biases]
    pieces = torch.cat([part.flatten() for part in parts]).split([part.numel() for part in parts])
    views = [piece.view(part.shape) for piece, part in zip(pieces, parts, strict=True)]
    weights = [*views[:2], *views[-2:], *views[2:-2]]

    widths = [recurrent_weight.shape[2], len(input_weight) // cell.input_terms][: len(cell.initial)]
    fields = [
        field.to(x.dtype)[None].contiguous() for field in inputs.state or [x.new_zeros(len(x), n) for n in widths]
    ]
    settings = {"has_biases": True, "num_layers": 1, "dropout": 0.0, "bidirectional": False, "batch_first": True}
    y, *final = _LAYERS[cell.cell](
        x.flip(1) if reverse else x, fields if len(fields) > 1 else fields[0], weights, train=training, **settings
    )
    return [y.flip(1) if reverse else y, *(field[0].float() for field in final)]


def forward(training: bool, options: ScanOptions, inputs: ScanInputs[Tensor]) -> tuple[Sequence[Tensor], Sequence[Any]]:
    leaves = [x if x is None else x.detach().requires_grad_(training and x.requires_grad) for x in inputs.flat()]
    with torch.set_grad_enabled(training), _matmul_precision(inputs.x):
        outputs = _run(training, options, ScanInputs.from_flat(leaves))
    return ([output.detach().clone() for output in outputs], (*leaves, *outputs)) if training else (outputs, ())


def backward(gradients: Sequence[Any], tape: Sequence[Any], needed: Sequence[bool], *_: Any) -> list[Any]:
    inputs = [x for x, wanted in zip(tape, needed, strict=False) if wanted]
    pairs = [(y, gradient) for y, gradient in zip(tape[len(needed) :], gradients, strict=True) if gradient is not None]
    outputs, incoming = zip(*pairs, strict=True)
    with _matmul_precision(tape[0]):
        # The graph lives as long as the tape, which the caller's own `retain_graph` decides.
        found = iter(torch.autograd.grad(outputs, inputs, incoming, retain_graph=True, allow_unused=True))
    return [next(found) if wanted else None for wanted in needed]
