"""The classic layers on a GPU, where PyTorch's own operator is cuDNN's and takes most calls.

That operator has no backward pass in evaluation mode and no second derivatives. `with_every_derivative` adds both.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from recurra.nn.classic.drop_in import KERNEL_DTYPES
from recurra.ops.autograd import gradients_through
from recurra.ops.backends import backend_for
from recurra.ops.modes import PLAIN, is_traced
from recurra.ops.stack import TORCH_OPERATORS, stack
from recurra.torch_internals import tree_map_only

MOST_CUDNN_STEPS = 65535  # It fails beyond this.


def is_ordinary(input: Any) -> bool:
    """Whether both the Triton scan and PyTorch's operator could take this input, with no tracer looking on."""
    if type(input) not in PLAIN or input.ndim not in (2, 3) or input.dtype not in KERNEL_DTYPES:
        return False
    return not is_traced() and backend_for(input) == "triton"


def triton_leads(layer: Any, x: Tensor) -> bool:
    """Whether the Triton scan should take a call that PyTorch's operator could be given."""
    steps = x.shape[int(layer.batch_first and x.ndim == 3)]
    return steps > MOST_CUDNN_STEPS


def with_every_derivative(layer: Any, options: tuple, weights: Sequence[Tensor], x: Tensor, hx: Any) -> Any:
    """What torch.nn's `forward` returns when there is no dropout between layers."""
    batch_axis = 0 if layer.batch_first else 1
    if x.ndim == 2:
        hx = tree_map_only(Tensor, lambda field: field.unsqueeze(1), hx)
        y, final = with_every_derivative(layer, options, weights, x.unsqueeze(batch_axis), hx)
        return y.squeeze(batch_axis), tree_map_only(Tensor, lambda field: field.squeeze(1).clone(), final)
    state = _zero_state(layer, x) if hx is None else hx
    layer.check_forward_args(x, state, None)
    fields, incoming = [state] if isinstance(state, Tensor) else state, _Incoming()
    x, *rest = _Entry.apply(options, incoming, x, *fields, *weights)
    state = rest[0] if len(fields) == 1 else rest[: len(fields)]
    settings = layer.bias, layer.num_layers, 0.0, True, layer.bidirectional, layer.batch_first
    y, *final = _Exit.apply(incoming, *TORCH_OPERATORS[options[0].cell](x, state, rest[len(fields) :], *settings))
    return y, final[0] if len(final) == 1 else tuple(final)


def _zero_state(layer: Any, x: Tensor) -> Any:
    h = x.new_zeros(layer.get_expected_hidden_size(x, None))
    return (h, x.new_zeros(layer.get_expected_cell_size(x, None))) if layer.mode == "LSTM" else h


class _Incoming:
    """The outputs' gradients, on their way from `_Exit` to `_Entry` in a backward pass that builds a graph."""

    gradients: Sequence[Tensor | None] = ()


class _Entry(torch.autograd.Function):
    """Passes the operator's gradients on, unless they are to be differentiated. Then it works them out anew."""

    @staticmethod
    def forward(ctx: Any, options: tuple, incoming: _Incoming, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.options, ctx.incoming = options, incoming
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors)
        aliases = [tensor.detach() for tensor in tensors]  # They stay in cuDNN's flat buffer.
        ctx.mark_non_differentiable(
            *[x for x, needed in zip(aliases, ctx.needs_input_grad[2:], strict=True) if not needed]
        )
        return tuple(aliases)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Any, ...]:
        if not torch.is_grad_enabled():
            return None, None, *gradients
        (x, *rest), (needs_x, *needed) = ctx.saved_tensors, ctx.needs_input_grad[2:]
        incoming, ctx.incoming.gradients = ctx.incoming.gradients, ()
        tensors, wanted = (x, None, None, *rest), (needs_x, False, False, *needed)  # No lengths and no resets.
        d_x, _, _, *found = gradients_through(stack.twice_differentiable, ctx.options, tensors, incoming, wanted)
        return None, None, d_x, *found


class _Exit(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, incoming: _Incoming, y: Tensor, *final: Tensor) -> tuple[Tensor, ...]:
        ctx.incoming = incoming
        ctx.set_materialize_grads(False)
        # cuDNN's backward pass reads its output, which the caller is free to change.
        return y.clone(), *[field.detach() for field in final]

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Any, ...]:
        if torch.is_grad_enabled():
            ctx.incoming.gradients = gradients
        return None, *gradients
