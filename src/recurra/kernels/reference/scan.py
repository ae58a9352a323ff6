"""Any cell, one step after another."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from recurra.kernels.arguments import ScanInputs, ScanOptions, output_width, state_widths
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
    cell, x, lengths = options.cell, inputs.x, inputs.lengths
    dtype, (batch, steps, _) = sequences.state_dtype(x), x.shape
    resets = sequences.real_resets(inputs.resets, lengths)
    with sequences.without_autocast(x):
        given = sequences.pin_length(x), inputs.masks, inputs.feedback_mask
        terms, *masks = [_in_order(sequence, lengths, options.reverse, dtype) for sequence in given]
        resets = sequences.reverse_resets(resets, lengths) if options.reverse else resets
        if inputs.input_weight is not None:
            terms = functional.linear(terms, inputs.input_weight.to(dtype))
        terms = terms if inputs.input_bias is None else terms + inputs.input_bias.to(dtype)
        widths = state_widths(options, inputs)
        initial = [terms.new_full((batch, width), value) for width, value in zip(widths, cell.initial, strict=True)]
        fields = [field.to(dtype) for field in inputs.state] or initial
        if steps == 0:
            return terms[..., :1].expand(batch, 0, output_width(options, inputs)).to(x.dtype), *fields
        real = None if lengths is None else sequences.real_steps(terms, lengths)
        weights = inputs.recurrent_weight, inputs.recurrent_bias, inputs.projection, inputs.unit_params
        y, *fields = sequences.over_time(
            partial(_step, options),
            fields,
            (terms, *masks, real, resets),
            [weight if weight is None else weight.to(dtype) for weight in weights],
            users_code=not cell.built_in,
        )
        y = fill_padding(y, lengths)
    return (sequences.reverse(y, lengths) if options.reverse else y).to(x.dtype), *fields


def _in_order(sequence: Tensor | None, lengths: Tensor | None, reverse: bool, dtype: torch.dtype) -> Any:
    """A sequence with its padding cleared, in the order in which the scan reads it."""
    if sequence is None:
        return None
    sequence = fill_padding(sequence, lengths).to(dtype)
    return sequences.reverse(sequence, lengths) if reverse else sequence


def _step(
    options: ScanOptions,
    fields: Sequence[Tensor],
    terms: Tensor,
    masks: Tensor | None,
    feedback_mask: Tensor | None,
    real: Tensor | None,
    reset: Tensor | None,
    recurrent_weight: Tensor | None,
    recurrent_bias: Tensor | None,
    projection: Tensor | None,
    unit_params: Tensor | None,
) -> tuple[Tensor, ...]:
    cell, heads, _, clip, every_field = options

    def by_head(x: Tensor, count: int) -> Tensor:
        return x.reshape(x.shape[0], heads, count, x.shape[1] // (heads * count))

    def split(stacked: Tensor, count: int) -> list[Tensor]:
        return [term.flatten(1) for term in by_head(stacked, count).unbind(2)]

    if reset is not None:
        fields = [choose(~reset, *pair) for pair in zip(fields, cell.initial, strict=True)]
    values = split(terms, cell.input_terms)
    if recurrent_weight is not None:
        h = _ClipGradient.apply(fields[0], clip) if clip else fields[0]
        h = h if feedback_mask is None else h * feedback_mask
        product = by_head(h, 1).flatten(2).transpose(0, 1) @ recurrent_weight.transpose(1, 2)
        stacked = product.transpose(0, 1).flatten(1)
        values += split(stacked if recurrent_bias is None else stacked + recurrent_bias, cell.recurrent_terms)
    values += [*fields, *(() if unit_params is None else unit_params.unbind())]
    values += [] if masks is None else split(masks, cell.masks)
    if cell.built_in or heads == 1:
        new = list(cell.apply(values))
    else:  # A user's cell may sum over its last axis, which is one head's units.
        results = [cell.apply(own) for own in zip(*[value.chunk(heads, -1) for value in values], strict=True)]
        new = [torch.cat(parts, -1) for parts in zip(*results, strict=True)]
    if projection is not None:
        new[0] = functional.linear(new[0], projection)
    if real is not None:
        new = [choose(real, *pair) for pair in zip(new, fields, strict=True)]
    if every_field:
        return torch.cat([by_head(field, 1).flatten(2) for field in new], 2).flatten(1), *new
    return new[0], *new
