"""Any cell, one step after another."""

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
    cell, heads, reverse, clip = options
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
        units = () if unit_params is None else unit_params.to(dtype).unbind()
        recurrent_weight = None if recurrent_weight is None else recurrent_weight.to(dtype)

        def split(stacked: Tensor, count: int) -> list[Tensor]:
            return [term.flatten(1) for term in stacked.reshape(batch, heads, count, width).unbind(2)]

        def recurrent_terms(h: Tensor) -> list[Tensor]:
            if recurrent_weight is None:
                return []
            h = _ClipGradient.apply(h, clip) if clip else h
            product = (h.reshape(batch, heads, widths[0]).transpose(0, 1) @ recurrent_weight.transpose(1, 2)).transpose(
                0, 1
            )
            stacked = product.flatten(1) if recurrent_bias is None else product.flatten(1) + recurrent_bias.to(dtype)
            return split(stacked, cell.recurrent_terms)

        outputs = []
        for t, step_terms in enumerate(terms.unbind(1)):
            if resets is not None:
                fields = [choose(resets[:, t], *pair) for pair in zip(initial, fields, strict=True)]
            values = [*split(step_terms, cell.input_terms), *recurrent_terms(fields[0]), *fields, *units]
            # A user's update may work in place, and must not reach the caller's state or the earlier outputs.
            new = list(apply_cell(cell.cell, values if cell.built_in else [value.clone() for value in values]))
            if projection is not None:
                new[0] = functional.linear(new[0], projection.to(dtype))
            fields = new if lengths is None else [choose(t < lengths, *pair) for pair in zip(new, fields, strict=True)]
            outputs.append(fields[0][:, None])
        y = fill_padding(torch.cat(outputs, 1) if steps else terms[..., : heads * widths[0]], lengths)
    return (sequences.reverse(y, lengths) if reverse else y).to(x.dtype), *fields
