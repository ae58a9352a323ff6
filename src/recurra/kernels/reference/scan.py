"""Any cell, one step after another."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from recurra.equations.cell import apply_cell
from recurra.kernels.arguments import ScanInputs, ScanOptions
from recurra.kernels.reference import sequences
from recurra.kernels.reference.sequences import choose, fill_padding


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


def scan(options: ScanOptions, inputs: ScanInputs[Tensor]) -> tuple[Tensor, ...]:
    """Return the outputs (B, T, H·P) and the final state's fields."""
    cell, heads, reverse, _ = options
    x, input_weight, input_bias, recurrent_weight, recurrent_bias, projection, unit_params, lengths, resets, state = (
        inputs
    )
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
        if steps == 0:
            return terms[..., : heads * widths[0]].to(x.dtype), *fields
        real = None if lengths is None else sequences.real_steps(terms, lengths)
        weights = [w if w is None else w.to(dtype) for w in (recurrent_weight, recurrent_bias, projection, unit_params)]
        step = partial(_step, options)
        y, *fields = sequences.over_time(step, fields, (terms, real, resets), weights, users_code=not cell.built_in)
        y = fill_padding(y, lengths)
    return (sequences.reverse(y, lengths) if reverse else y).to(x.dtype), *fields


def _step(
    options: ScanOptions,
    fields: Sequence[Tensor],
    terms: Tensor,
    real: Tensor | None,
    reset: Tensor | None,
    recurrent_weight: Tensor | None,
    recurrent_bias: Tensor | None,
    projection: Tensor | None,
    unit_params: Tensor | None,
) -> tuple[Tensor, ...]:
    cell, heads, _, clip = options

    def by_head(x: Tensor, count: int) -> Tensor:
        return x.reshape(x.shape[0], heads, count, x.shape[1] // (heads * count))

    def split(stacked: Tensor, count: int) -> list[Tensor]:
        return [term.flatten(1) for term in by_head(stacked, count).unbind(2)]

    if reset is not None:
        fields = [choose(~reset, *pair) for pair in zip(fields, cell.initial, strict=True)]
    values = split(terms, cell.input_terms)
    if recurrent_weight is not None:
        h = _ClipGradient.apply(fields[0], clip) if clip else fields[0]
        product = by_head(h, 1).flatten(2).transpose(0, 1) @ recurrent_weight.transpose(1, 2)
        stacked = product.transpose(0, 1).flatten(1)
        values += split(stacked if recurrent_bias is None else stacked + recurrent_bias, cell.recurrent_terms)
    values += [*fields, *(() if unit_params is None else unit_params.unbind())]
    # A user's update may work in place, and must not reach the caller's state or the earlier outputs.
    new = list(apply_cell(cell.cell, values if cell.built_in else [value.clone() for value in values]))
    if projection is not None:
        new[0] = functional.linear(new[0], projection)
    if real is not None:
        new = [choose(real, *pair) for pair in zip(new, fields, strict=True)]
    return new[0], *new
