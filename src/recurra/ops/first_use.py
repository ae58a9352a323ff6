"""Hold a GPU kernel to the float64 reference, on a small input with a real call's widths and dtypes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from recurra.kernels import reference
from recurra.kernels.arguments import ScanInputs, scan_arguments
from recurra.kernels.gpu.launching import allows_tf32
from recurra.kernels.reference.sequences import fill_padding, without_autocast
from recurra.kernels.traced import REGISTRY

# Bounds on the relative error of outputs and of gradients, for float32 and for 16-bit or TF32 operands. They tell a
# broken kernel from a sound one, which may round to the other side of a corner.
_EXACT, _ROUNDED = (1e-4, 1e-4), (3e-2, 1e-1)


class Layout(NamedTuple):
    """An operation takes `sequences` (B, T, ...), then `weights`, lengths, resets and a state (B, ...)."""

    sequences: int
    weights: int
    batch: int  # A trial of this size spans several of the kernel's tiles and ends in a ragged one.
    steps: int
    differentiable: int | None = None  # How many outputs carry a gradient, if not all.


LAYOUTS = {"scan": Layout(3, 6, batch=19, steps=9), "mlstm": Layout(5, 0, batch=2, steps=150, differentiable=3)}


class Signature(NamedTuple):
    """All that decides which binaries a call runs. `tensors` has None, or a dtype and the axes besides B and T."""

    operation: str
    cell: str
    options: tuple
    tensors: tuple
    single_step: bool
    training: bool
    device: torch.device


def _arguments(call: Signature, options: tuple, tensors: Sequence[Any]) -> tuple:
    return scan_arguments(options, tensors) if call.operation == "scan" else (*options, *tensors)


class Mismatch(Exception):
    """A kernel ran, and its result is not the reference's."""


def check(kernels: Any, call: Signature) -> None:
    """Raise `Mismatch`, or whatever the kernels raise, unless they agree with the reference."""
    # The caller's modes stay out: its checkpointing, say, would count the tensors that the trial saves.
    hooks = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)
    with torch.inference_mode(False), torch.no_grad(), torch.device("cpu"), without_autocast(torch.empty(0)), hooks:
        try:
            _trial(kernels, call, seed=0)
        except Mismatch:
            # Rarely, a value lands within rounding of a corner, where the gradient jumps. Two of three decide.
            _trial(kernels, call, seed=1)
            _trial(kernels, call, seed=2)


def _trial(kernels: Any, call: Signature, seed: int) -> None:
    generator = torch.Generator().manual_seed(seed)
    options = (REGISTRY[call.cell], *call.options) if call.cell else call.options
    tensors = _draw(call, options, generator)
    needed = [call.training and x is not None and x.is_floating_point() for x in tensors]
    if call.operation == "scan":
        needed = list(ScanInputs.from_flat(needed)._replace(masks=False, feedback_mask=False).flat())
    pairs = list(zip(tensors, needed, strict=True))
    on_device = [x if x is None else x.to(call.device, copy=True).requires_grad_(wanted) for x, wanted in pairs]
    if hasattr(kernels, "accepts") and not kernels.accepts(*_arguments(call, options, on_device)):
        return
    outputs, tape = kernels.forward(call.training, *_arguments(call, options, on_device))
    exact = [x.double().requires_grad_(wanted) if x is not None and x.is_floating_point() else x for x, wanted in pairs]
    with torch.enable_grad():
        expected = getattr(reference, call.operation)(*_arguments(call, options, exact))
    rounds = tensors[0].dtype != torch.float32 or (call.operation == "scan" and allows_tf32())
    tolerances = _ROUNDED if rounds else _EXACT
    _compare("output", outputs, expected, tolerances[0])
    if not call.training:
        return

    used = [index for index, y in enumerate(expected[: LAYOUTS[call.operation].differentiable]) if y.requires_grad]
    incoming = {index: torch.randn(expected[index].shape, generator=generator).to(outputs[index]) for index in used}
    found = kernels.backward(
        [incoming.get(index) for index in range(len(outputs))], tape, needed, *_arguments(call, options, on_device)
    )
    gradients = torch.autograd.grad(
        [expected[index] for index in used],
        [x for x, wanted in zip(exact, needed, strict=True) if wanted],
        [incoming[index].to(expected[index]) for index in used],
        materialize_grads=True,
    )
    _compare("gradient", [x for x, wanted in zip(found, needed, strict=True) if wanted], gradients, tolerances[1])


def _draw(call: Signature, options: tuple, generator: torch.Generator) -> list[Any]:
    layout = LAYOUTS[call.operation]
    batch, steps, end = layout.batch, 1 if call.single_step else layout.steps, layout.sequences + layout.weights

    def normal(index: int) -> Tensor:
        dtype, axes = call.tensors[index]
        if index < layout.sequences:
            values = torch.randn(batch, steps, *axes, generator=generator)
        else:
            values = torch.randn(axes, generator=generator) * 0.5 * (axes[-1] ** -0.5 if len(axes) > 1 else 1)
        return values.to(dtype)

    tensors: list[Any] = [*(call.tensors[index] and normal(index) for index in range(end)), None, None]
    if call.operation == "mlstm":  # Forget slowly, so that the chunks depend on each other.
        tensors[4] = tensors[4] * 0.02 - 0.02 if options[0] else tensors[4] + 4
    elif (inputs := ScanInputs.from_flat(tensors)).unit_params is not None:
        # A cell may be defined only near the values that these start from.
        units, initial = inputs.unit_params, torch.tensor(list(options[0].cell.unit_params.values()))[:, None]
        tensors = list(inputs._replace(unit_params=(initial + 0.1 * units.abs()).to(units.dtype)).flat())

    # Likewise for its state, so that is one which it has reached by itself.
    from_nothing = _arguments(call, options, tensors)
    state = getattr(reference, call.operation)(*from_nothing)[1:] if call.tensors[end + 2 :] else ()
    lengths = resets = None
    if call.tensors[end]:
        lengths = steps - torch.arange(batch) * (steps // 3 + 1) % (steps + 1)
        tensors[: layout.sequences] = [
            x if x is None else fill_padding(x, lengths, torch.nan) for x in tensors[: layout.sequences]
        ]
    if call.tensors[end + 1]:
        resets = torch.rand(batch, steps, generator=generator) < min(0.5, 1 / steps)
    state = [field.to(dtype) for field, (dtype, _) in zip(state, call.tensors[end + 2 :], strict=True)]
    return [*tensors[:end], lengths, resets, *state]


def _compare(kind: str, found: Sequence[Tensor], expected: Sequence[Tensor], tolerance: float) -> None:
    for index, (ours, exact) in enumerate(zip(found, expected, strict=True)):
        # The floor is for results that are 0 but for rounding; the trial's others are of order 1.
        error = float((ours.to(exact) - exact).norm() / exact.norm().clamp(min=1e-2 * exact.numel() ** 0.5))
        if not error <= tolerance:
            raise Mismatch(f"{kind} {index} differs from the reference by {error:.1e}")
