"""A state at every step."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from recurra.equations.cells import LSTMState
from recurra.kernels.arguments import Axes, ScanInputs, ScanOptions, state_widths
from recurra.kernels.reference.sequences import choose
from recurra.nn.classic import GRU, LSTM, RNN
from recurra.nn.classic.layers import run_layers
from recurra.nn.language_model import refuse_bidirectional
from recurra.nn.layers import Recurrent
from recurra.nn.stack import call_layer
from recurra.nn.state import map_rows
from recurra.ops.checks import Lengths, check_lengths, check_resets, describe
from recurra.ops.recurrences import scan
from recurra.torch_internals import tree_map


def states_over_time(
    module: nn.Module, x: Tensor, state: Any = None, *, lengths: Lengths = None, resets: Tensor | None = None
) -> Any:
    """The state after each step of `module(x, state, ...)`, with gradients.

    It has the structure of the module's state, and each tensor gains time as its first axis: an LSTM gives (h, c), each
    (T, layers·directions, B, width). Padding gives 0. A reverse direction's state at a step is that after reading it.
    Layers of a cell find this in one fused pass. mLSTM layers and networks, in one direction only, are called for each
    step.
    """
    if not isinstance(x, Tensor):
        raise TypeError(f"the input must be a tensor, got {describe(x)}; pass padded rows with lengths")
    if not isinstance(module, RNN | GRU | LSTM | Recurrent):
        return _step_by_step(module, x, state, lengths, resets)
    histories: list[list[Tensor]] = []

    def run_scan(options: ScanOptions, inputs: ScanInputs[Tensor]) -> Sequence[Tensor]:
        shown, *final = scan(options._replace(every_field=True), inputs)
        by_head = torch.unflatten(shown, 2, (options.heads, shown.shape[2] // options.heads))
        widths = [width // options.heads for width in state_widths(options, inputs)]
        histories.append([field.flatten(2) for field in by_head.split(widths, 3)])
        return histories[-1][0], *final

    run = Recurrent._run if isinstance(module, Recurrent) else run_layers
    call_layer(module, lambda *arguments: run(*arguments, run_scan), x, state, lengths, resets)  # type: ignore[call-arg]
    fields = [torch.stack([history.transpose(0, 1) for history in field], 1) for field in zip(*histories, strict=True)]
    if Axes.of(module.batch_first, x.ndim).batch is None:
        fields = [field[:, :, 0] for field in fields]
    if isinstance(module, Recurrent):
        return module.State(*fields)
    return tuple(fields) if len(fields) == len(LSTMState._fields) else fields[0]


def _step_by_step(module: Any, x: Tensor, state: Any, lengths: Lengths, resets: Tensor | None) -> Any:
    refuse_bidirectional(module, "states_over_time")
    axis = int(module.batch_first)
    if x.ndim < 2 + x.is_floating_point() or not x.shape[axis]:
        raise ValueError(f"the input must have a batch axis and at least one step, got {describe(x)}")
    lengths, resets = check_lengths(lengths, x.transpose(0, 1 - axis)), check_resets(resets, x.shape[:2], x.device)
    states = []
    for t, step in enumerate(x.split(1, axis)):
        real = None if lengths is None else lengths > t
        cut = None if resets is None else resets.narrow(axis, t, 1)
        state = module(step, state, lengths=None if real is None else real.long(), resets=cut)[1]
        states.append(state if real is None else _cleared(state, real))
    return tree_map(lambda *fields: torch.stack(fields), *states)


def _cleared(state: Any, real: Tensor) -> Any:
    return map_rows(lambda field, axis: choose(real, field.movedim(axis, 0), 0).movedim(0, axis), state)
