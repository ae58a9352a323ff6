"""The classic layers on a GPU, where PyTorch's own operator is cuDNN's and takes every call that it can.

That operator has no `lengths`, no backward pass in evaluation mode and no second derivatives. They are added here.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from recurra.nn.classic.drop_in import KERNEL_DTYPES
from recurra.ops.autograd import gradients_through
from recurra.ops.backends import requested_backend
from recurra.ops.checks import known_lengths
from recurra.ops.modes import PLAIN, needs_plain_pytorch
from recurra.ops.stack import TORCH_OPERATORS, stack

MOST_CUDNN_STEPS = 65535  # It fails beyond this.


def _is_on_gpu(x: Tensor) -> bool:
    return x.is_cuda


def is_ordinary(input: Any) -> bool:
    """Whether this is a GPU's tensor for which the choice between Triton and PyTorch's operator is open."""
    if type(input) not in PLAIN or not _is_on_gpu(input):
        return False
    if input.ndim not in (2, 3) or input.dtype not in KERNEL_DTYPES or not input.numel():
        return False
    return not (torch.compiler.is_compiling() or requested_backend() or needs_plain_pytorch())


def operator_takes(layer: Any, x: Tensor, lengths: Tensor | None = None) -> bool:
    """Whether cuDNN can take an ordinary input. It has no rows of no steps, and needs the lengths on the host."""
    if lengths is not None and not min(known_lengths(lengths) or [0]):
        return False
    return x.shape[int(layer.batch_first and x.ndim == 3)] <= MOST_CUDNN_STEPS


def needs_more_than_torch(layer: Any, input: Any) -> bool:
    """Whether a plain call is on a GPU and needs derivatives, or has more steps, than torch.nn's `forward` offers."""
    return is_ordinary(input) and (torch.is_grad_enabled() or not operator_takes(layer, input))


def run_operator(
    layer: Any, options: tuple, weights: Sequence[Tensor], x: Tensor, state: Sequence[Any], lengths: Tensor | None
) -> Sequence[Tensor]:
    """The outputs and the final state's fields. Each field of `state` may be None for zeros."""
    if lengths is not None:  # As on every other device. A plain call has torch.nn's checks, and its speed.
        stack.check(*stack.arguments(options, (x, lengths, None, *state, *weights)))
        state = [field if field is None else field.to(x.dtype) for field in state]
    if x.ndim == 2:
        batch_axis = 0 if layer.batch_first else 1
        state = [field if field is None else field.unsqueeze(1) for field in state]
        y, *final = run_operator(layer, options, weights, x.unsqueeze(batch_axis), state, lengths)
        return y.squeeze(batch_axis), *[field.squeeze(1).clone() for field in final]
    if state[0] is None:
        shapes = [layer.get_expected_hidden_size(x, None)]
        shapes += [layer.get_expected_cell_size(x, None)] if len(state) > 1 else []
        state = [x.new_zeros(shape) for shape in shapes]
    layer.check_forward_args(x, _as_torch_state(state), None)
    dropout = layer.dropout if layer.training and layer.num_layers > 1 else 0.0
    if dropout or not torch.is_grad_enabled():  # cuDNN's masks could not be drawn again for a second derivative.
        return _operator(layer, options, weights, x, state, lengths, dropout)
    incoming = _Incoming()
    x, *rest = _Entry.apply(options, lengths, incoming, x, *state, *weights)
    return _Exit.apply(incoming, *_operator(layer, options, rest[len(state) :], x, rest[: len(state)], lengths, 0.0))


def _as_torch_state(fields: Sequence[Tensor]) -> Any:
    return fields[0] if len(fields) == 1 else tuple(fields)


def _operator(
    layer: Any,
    options: tuple,
    weights: Sequence[Tensor],
    x: Tensor,
    state: Sequence[Tensor],
    lengths: Tensor | None,
    dropout: float,
) -> Sequence[Tensor]:
    operator, batch_first = TORCH_OPERATORS[options[0].cell], layer.batch_first
    settings = layer.bias, layer.num_layers, dropout, torch.is_grad_enabled() or dropout > 0, layer.bidirectional
    if lengths is None:
        return operator(x, _as_torch_state(state), weights, *settings, batch_first)
    # The order is found on the card, since sending it there would wait for the card.
    order, batch_axis = lengths.argsort(descending=True, stable=True), 0 if batch_first else 1
    longest_first = torch.tensor(sorted(known_lengths(lengths) or (), reverse=True), device="cpu")
    packed = pack_padded_sequence(x.index_select(batch_axis, order), longest_first, batch_first)
    sorted_state = _as_torch_state([field.index_select(1, order) for field in state])
    data, *final = operator(packed.data, packed.batch_sizes, sorted_state, weights, *settings)
    y = pad_packed_sequence(PackedSequence(data, packed.batch_sizes), batch_first, 0, x.shape[1 - batch_axis])[0]
    places = order.argsort()
    return y.index_select(batch_axis, places), *[field.index_select(1, places) for field in final]


class _Incoming:
    """The outputs' gradients, on their way from `_Exit` to `_Entry` in a backward pass that builds a graph."""

    gradients: Sequence[Tensor | None] = ()


class _Entry(torch.autograd.Function):
    """Passes the operator's gradients on, unless they are to be differentiated. Then it works them out anew."""

    @staticmethod
    def forward(
        ctx: Any, options: tuple, lengths: Tensor | None, incoming: _Incoming, *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.options, ctx.lengths, ctx.incoming = options, lengths, incoming
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors)
        aliases = [tensor.detach() for tensor in tensors]  # They stay in cuDNN's flat buffer.
        ctx.mark_non_differentiable(
            *[x for x, needed in zip(aliases, ctx.needs_input_grad[3:], strict=True) if not needed]
        )
        return tuple(aliases)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Any, ...]:
        if not torch.is_grad_enabled():
            return None, None, None, *gradients
        (x, *rest), (needs_x, *needed) = ctx.saved_tensors, ctx.needs_input_grad[3:]
        incoming, ctx.incoming.gradients = ctx.incoming.gradients, ()
        tensors, wanted = (x, ctx.lengths, None, *rest), (needs_x, False, False, *needed)
        d_x, _, _, *found = gradients_through(stack.twice_differentiable, ctx.options, tensors, incoming, wanted)
        return None, None, None, d_x, *found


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
