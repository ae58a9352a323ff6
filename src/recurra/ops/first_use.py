"""Hold a GPU kernel to the float64 reference, on a small input with a real call's widths and dtypes.

A race may show only when the card is full. So many copies of that input then run as one batch, twice.
"""

from collections.abc import Iterable, Sequence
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
# The large batch has as many copies as these limits allow, which makes some hundreds of programs.
MOST_COPIES, _LARGE_BYTES = 256, 128 << 20


class Operands(NamedTuple):
    """An operation takes `sequences` (B, T, ...) and `weights`. If `recurrent`, lengths, resets and a state follow."""

    sequences: int
    weights: int
    recurrent: bool = False
    batch: int = 3  # A trial of this size spans several of the kernel's tiles and ends in a ragged one.
    steps: int = 23
    differentiable: int | None = None  # How many outputs carry a gradient, if not all.

    def free_axes(self, count: int) -> list[int]:
        """For each of `count` tensors, where its fixed axes begin."""
        if not self.recurrent:
            return [-1] * self.sequences + [0] * self.weights
        return [2] * self.sequences + [0] * self.weights + [2, 2] + [1] * (count - self.sequences - self.weights - 2)

    def is_weight(self, index: int) -> bool:
        return self.sequences <= index < self.sequences + self.weights


_OPERANDS = {
    "scan": Operands(3, 6, recurrent=True, batch=19, steps=9),
    "mlstm": Operands(5, 0, recurrent=True, batch=2, steps=270, differentiable=3),
    "causal_conv": Operands(1, 2, recurrent=True),
    "norm": Operands(1, 2),
    "query_key_value": Operands(2, 5),
}
OPERATIONS = (*_OPERANDS, "pointwise")


def operands_of(operation: str, options: tuple) -> Operands:
    return Operands(options[0].inputs, options[0].unit_params) if operation == "pointwise" else _OPERANDS[operation]


class Signature(NamedTuple):
    """All that decides which binaries a call runs. `tensors` has None, or a dtype and the axes besides B and T."""

    operation: str
    program: str
    options: tuple
    tensors: tuple
    single_step: bool
    training: bool
    device: torch.device


class Mismatch(Exception):
    """A kernel ran, and its result is not the reference's."""


def check(kernels: Any, call: Signature) -> None:
    """Raise `Mismatch`, or whatever the kernels raise, unless they agree with the reference."""
    # The caller's modes stay out: its checkpointing, say, would count the tensors that the trial saves.
    hooks = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)
    with torch.inference_mode(False), torch.no_grad(), torch.device("cpu"), without_autocast(torch.empty(0)), hooks:
        trial = _Trial(kernels, call, seed=0)
        if hasattr(kernels, "accepts") and not kernels.accepts(*trial.arguments(trial.on_card(trial.tensors))):
            return
        try:
            trial.compare_with_reference()
        except Mismatch:
            # Rarely, a value lands within rounding of a corner, where the gradient jumps. Two of three decide.
            _Trial(kernels, call, seed=1).compare_with_reference()
            trial = _Trial(kernels, call, seed=2)
            trial.compare_with_reference()
        trial.compare_with_copies()


class _Trial:
    """One random input for a signature."""

    def __init__(self, kernels: Any, call: Signature, seed: int) -> None:
        self.kernels, self.call, self.generator = kernels, call, torch.Generator().manual_seed(seed)
        self.options: tuple = (REGISTRY[call.program], *call.options) if call.program else call.options
        self.operands = operands_of(call.operation, self.options)
        self.tensors = self._draw()
        self.needed = [call.training and x is not None and x.is_floating_point() for x in self.tensors]
        if call.operation == "scan":
            self.needed = list(ScanInputs.from_flat(self.needed)._replace(masks=False, feedback_mask=False).flat())
        self.tolerances = _ROUNDED if self.tensors[0].dtype != torch.float32 or allows_tf32() else _EXACT

    def arguments(self, tensors: Sequence[Any]) -> tuple:
        return scan_arguments(self.options, tensors) if self.call.operation == "scan" else (*self.options, *tensors)

    def reference(self, tensors: Sequence[Any]) -> Sequence[Tensor]:
        return getattr(reference, self.call.operation)(*self.arguments(tensors))

    def on_card(self, tensors: Sequence[Any]) -> list[Any]:
        return [x if x is None else x.to(self.call.device, copy=True) for x in tensors]

    def compare_with_reference(self) -> None:
        pairs = zip(self.tensors, self.needed, strict=True)
        exact = [
            x.double().requires_grad_(wanted) if x is not None and x.is_floating_point() else x for x, wanted in pairs
        ]
        with torch.enable_grad():
            expected = self.reference(exact)
        used = [index for index, y in enumerate(expected[: self.operands.differentiable]) if y.requires_grad]
        # Every dtype holds these exactly.
        incoming = {n: (8 * torch.randn(expected[n].shape, generator=self.generator)).round() / 8 for n in used}
        self.incoming = self.on_card([incoming.get(index) for index in range(len(expected))])
        self.outputs, self.gradients, self.tape_bytes = self._run(self.on_card(self.tensors), self.incoming)
        _compare("output", self.outputs, expected, self.tolerances[0])
        if self.call.training:
            inputs = [exact[index] for index in self.gradients]
            given = [gradient.double() for gradient in incoming.values()]
            gradients = torch.autograd.grad([expected[n] for n in used], inputs, given, materialize_grads=True)
            _compare("gradient", [*self.gradients.values()], gradients, self.tolerances[1])

    def compare_with_copies(self) -> None:
        """A batch of copies must give what one gave, and the same bits twice."""
        is_weight = self.operands.is_weight
        rows = [x for n, x in enumerate(self.tensors) if x is not None and not is_weight(n)]
        size = self.tape_bytes + sum(x.nbytes for x in (*rows, *self.outputs)) * (1 + self.call.training)
        copies = max(1, min(MOST_COPIES, _LARGE_BYTES // size))

        def repeated(x: Any) -> Any:
            return x if x is None else x.repeat(copies, *[1] * (x.ndim - 1))

        tensors = [x if is_weight(n) else repeated(x) for n, x in enumerate(self.on_card(self.tensors))]
        incoming = [*map(repeated, self.incoming)]
        first = [*self.outputs, *self.gradients.values()]
        if copies > 1:
            outputs, gradients, _ = self._run(tensors, incoming)
            _compare("in a large batch, output", outputs, map(repeated, self.outputs), self.tolerances[0])
            expected = (x * copies if is_weight(n) else repeated(x) for n, x in self.gradients.items())
            found = map(_saturated, gradients.values())
            _compare("in a large batch, gradient", found, map(_saturated, expected), self.tolerances[1])
            first = [*outputs, *gradients.values()]
        outputs, gradients, _ = self._run(tensors, incoming)
        if not all(map(torch.equal, first, [*outputs, *gradients.values()])):
            raise Mismatch("two runs on the same input differ")

    def _run(self, tensors: Sequence[Any], incoming: Sequence[Any]) -> tuple[Sequence[Tensor], dict[int, Tensor], int]:
        """The kernels' outputs, their gradients by the input's position, and the size of their tape."""
        outputs, tape = self.kernels.forward(self.call.training, *self.arguments(tensors))
        if not self.call.training:
            return outputs, {}, 0
        incoming = [d if d is None else d.to(y.dtype) for d, y in zip(incoming, outputs, strict=True)]
        found = self.kernels.backward(incoming, tape, self.needed, *self.arguments(tensors))
        return outputs, {n: found[n] for n, wanted in enumerate(self.needed) if wanted}, sum(x.nbytes for x in tape)

    def _normal(self, index: int, leading: tuple[int, int]) -> Tensor:
        dtype, axes = self.call.tensors[index]
        if index < self.operands.sequences:
            return torch.randn(*leading, *axes, generator=self.generator).to(dtype)
        scale = 0.5 * (axes[-1] ** -0.5 if len(axes) > 1 else 1)
        return (torch.randn(axes, generator=self.generator) * scale).to(dtype)

    def _draw(self) -> list[Any]:
        call, operands = self.call, self.operands
        batch, steps, end = (
            operands.batch,
            1 if call.single_step else operands.steps,
            operands.sequences + operands.weights,
        )
        tensors: list[Any] = [call.tensors[index] and self._normal(index, (batch, steps)) for index in range(end)]
        if not operands.recurrent:
            return tensors
        tensors += [None, None]
        if call.operation == "mlstm":  # Forget slowly, so that the chunks depend on each other.
            tensors[4] = tensors[4] * 0.02 - 0.02 if self.options[0] else tensors[4] + 4
        elif call.operation == "scan" and (units := ScanInputs.from_flat(tensors).unit_params) is not None:
            # A cell may be defined only near the values that these start from.
            initial = torch.tensor(list(self.options[0].cell.unit_params.values()))[:, None]
            near = (initial + 0.1 * units.abs()).to(units.dtype)
            tensors = list(ScanInputs.from_flat(tensors)._replace(unit_params=near).flat())

        # Likewise for its state, so that is one which it has reached by itself.
        fields = call.tensors[end + 2 :]
        state: list[Any] = [None] * len(fields)
        if any(fields):
            reached = self.reference([*tensors, None] if call.operation == "causal_conv" else tensors)[1:]
            state = [field.to(dtype) for field, (dtype, _) in zip(reached, fields, strict=True)]
        lengths = resets = None
        if call.tensors[end]:
            lengths = steps - torch.arange(batch) * (steps // 3 + 1) % (steps + 1)
            sequences = tensors[: operands.sequences]
            tensors[: operands.sequences] = [x if x is None else fill_padding(x, lengths, torch.nan) for x in sequences]
        if call.tensors[end + 1]:
            resets = torch.rand(batch, steps, generator=self.generator) < min(0.5, 1 / steps)
        return [*tensors[:end], lengths, resets, *state]


def _saturated(x: Tensor) -> Tensor:
    """The sum over a large batch may rightly overflow float16."""
    return x.clamp(torch.finfo(x.dtype).min, torch.finfo(x.dtype).max)


def _compare(kind: str, found: Iterable[Tensor], expected: Iterable[Tensor], tolerance: float) -> None:
    for index, (ours, exact) in enumerate(zip(found, expected, strict=True)):
        exact = exact.to(torch.promote_types(exact.dtype, torch.float32))
        # The floor is for results that are 0 but for rounding; the trial's others are of order 1.
        error = float((ours.to(exact.device) - exact).norm() / exact.norm().clamp(min=1e-2 * exact.numel() ** 0.5))
        if not error <= tolerance:
            raise Mismatch(f"{kind} {index} differs from the reference by {error:.1e}")
