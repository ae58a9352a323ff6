"""Any cell, one step after another."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from recurra.equations.cell import apply_cell
from recurra.kernels.reference import sequences
from recurra.kernels.reference.sequences import choose, fill_padding
from recurra.kernels.traced import TracedCell


class _ClipGradient(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, limit: float) -> Tensor:
        return x.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.limit = inputs[1]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient.clamp(-ctx.limit, ctx.limit), None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: None) -> Tensor:
        return tangent


def scan(
    cell: TracedCell,
    heads: int,
    reverse: bool,
    clip: float,
    x: Tensor,
    input_weight: Tensor | None,
    input_bias: Tensor | None,
    recurrent_weight: Tensor | None,
    recurrent_bias: Tensor | None,
    projection: Tensor | None,
    unit_params: Tensor | None,
    lengths: Tensor | None,
    resets: Tensor | None,
    *state: Tensor,
) -> tuple[Tensor, ...]:
    """Return the outputs (B, T, H·P) and the final state's fields. P is D, unless there is a projection.

    Args:
        clip: If not 0, the bound on each element of the gradient that flows back through the recurrent weight.
        x: (B, T, I), or the input terms (B, T, H·terms·D) if there is no `input_weight`.
        input_weight: (terms·D, I); one head only.
        input_bias: (H·terms·D,), and `recurrent_bias` likewise.
        recurrent_weight: (H, terms·D, P).
        projection: (P, D), applied to the output; one head only.
        unit_params: (count, H·D).
        state: (B, H·P) for the output and (B, H·D) for the other fields, or nothing for the initial values.
    """
    dtype = sequences.state_dtype(x)
    batch, steps = x.shape[:2]
    resets = sequences.real_resets(resets, lengths)
    with sequences.without_autocast(x):
        terms = fill_padding(sequences.pin_length(x), lengths).to(dtype)
        if reverse:
            terms, resets = sequences.reverse(terms, lengths), sequences.reverse_resets(resets, lengths)
        if input_weight is not None:
            terms = functional.linear(terms, input_weight.to(dtype))
        terms = terms if input_bias is None else terms + input_bias.to(dtype)
        width = terms.shape[2] // (heads * cell.input_terms)
        widths = [width if projection is None else projection.shape[0]] + [width] * (len(cell.initial) - 1)
        initial = [terms.new_full((batch, heads * n), value) for n, value in zip(widths, cell.initial, strict=True)]
        fields = [field.to(dtype) for field in state] or initial
        units = () if unit_params is None else unit_params.to(dtype).unbind()
        recurrent_weight = None if recurrent_weight is None else recurrent_weight.to(dtype)

        def split(stacked: Tensor, count: int) -> list[Tensor]:
            return [term.flatten(1) for term in stacked.reshape(batch, heads, count, width).unbind(2)]

        def recurrent_terms(h: Tensor) -> list[Tensor]:
            if recurrent_weight is None:
                return []
            h = _ClipGradient.apply(h, clip) if clip else h
            product = (h.reshape(batch, heads, widths[0]).transpose(0, 1) @ recurrent_weight.mT).transpose(0, 1)
            stacked = product.flatten(1) if recurrent_bias is None else product.flatten(1) + recurrent_bias.to(dtype)
            return split(stacked, cell.recurrent_terms)

        outputs = []
        for t, step_terms in enumerate(terms.unbind(1)):
            if resets is not None:
                fields = [choose(resets[:, t], *pair) for pair in zip(initial, fields, strict=True)]
            values = [*split(step_terms, cell.input_terms), *recurrent_terms(fields[0]), *fields, *units]
            new = list(apply_cell(cell.cell, values))
            if projection is not None:
                new[0] = functional.linear(new[0], projection.to(dtype))
            fields = new if lengths is None else [choose(t < lengths, *pair) for pair in zip(new, fields, strict=True)]
            outputs.append(fields[0][:, None])
        y = fill_padding(torch.cat(outputs, 1) if steps else terms[..., : heads * widths[0]], lengths)
    return (sequences.reverse(y, lengths) if reverse else y).to(x.dtype), *fields


def step(cell: TracedCell, x: Tensor, *tensors: Any) -> tuple[Tensor, ...]:
    """The state after `x` (..., I), from torch.nn's two weights, its two biases or None, and the state's fields."""
    input_weight, recurrent_weight, input_bias, recurrent_bias, *state = tensors
    terms = functional.linear(x, input_weight, input_bias).chunk(cell.input_terms, -1)
    state = state or [torch.full_like(terms[0], value) for value in cell.initial]
    recurrent = functional.linear(state[0], recurrent_weight, recurrent_bias).chunk(cell.recurrent_terms, -1)
    return apply_cell(cell.cell, [*terms, *recurrent, *state])
