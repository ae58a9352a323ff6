"""Padding, reversal and the loop over batch-first sequences, and the precision that recurrences run in."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from recurra.torch_internals import constant_to_dynamo, scan_operators, tree_leaves, tree_map_only

# Takes the state's fields, one step of each sequence, and the constants. Returns the output and the new fields.
type Step = Callable[..., Sequence[Tensor]]


def real_steps(x: Tensor, lengths: Tensor) -> Tensor:
    """(B, T), true where `x` (B, T, ...) is not padding."""
    return torch.arange(x.shape[1], device=x.device) < lengths[:, None]


def choose(mask: Tensor, x: Tensor, other: Tensor | float) -> Tensor:
    """`torch.where` for a mask over the leading axes of `x`."""
    return torch.where(mask.reshape(*mask.shape, *[1] * (x.ndim - mask.ndim)), x, other)


def fill_padding(x: Tensor, lengths: Tensor | None, value: float = 0) -> Tensor:
    return x if lengths is None else choose(real_steps(x, lengths), x, value)


def real_resets(resets: Tensor | None, lengths: Tensor | None) -> Tensor | None:
    return resets if resets is None or lengths is None else resets & real_steps(resets, lengths)


def reverse(x: Tensor, lengths: Tensor | None) -> Tensor:
    """Reverse each row's real steps, leaving its padding where it is."""
    if lengths is None:
        return x.flip(1)
    steps = torch.arange(x.shape[1], device=x.device)
    order = torch.where(steps < lengths[:, None], lengths[:, None] - 1 - steps, steps)
    return x[torch.arange(x.shape[0], device=x.device)[:, None], order]


def reverse_resets(resets: Tensor | None, lengths: Tensor | None) -> Tensor | None:
    """The flags that cut the reversed rows between the same pairs of steps."""
    if resets is None:
        return None
    return real_resets(torch.cat([torch.zeros_like(resets[:, :1]), reverse(resets, lengths)[:, :-1]], 1), lengths)


@constant_to_dynamo
def is_exporting() -> bool:
    """Dynamo must call this and not trace it: in PyTorch 2.11 it would answer yes under `torch.compile` too."""
    return torch.compiler.is_exporting()


def keeps_loop(steps: int) -> bool:
    """Whether an exporter gets the loop over time as one operator. Unrolled, it suits more of PyTorch's backends."""
    if not is_exporting():
        return False
    from torch.fx.experimental.symbolic_shapes import has_static_value

    return steps > 1 and (not has_static_value(steps) or torch.onnx.is_in_onnx_export())


def pin_length(x: Tensor) -> Tensor:
    """`x`. If a traced graph is unrolled over its length, this step fails at any other."""
    if not (torch.jit.is_tracing() or is_exporting()) or keeps_loop(x.shape[1]):
        return x
    return torch.cat([x, x.new_zeros(1, int(x.shape[1]), *x.shape[2:])])[:-1]


def over_time(
    step: Step,
    state: Sequence[Tensor],
    sequences: Sequence[Tensor | None],
    constants: Sequence[Tensor | None] = (),
    *,
    users_code: bool = False,
) -> tuple[Tensor, ...]:
    """Run `step` along `sequences` (B, T, ...), with T at least 1. Return its outputs (B, T, ...) and the last state.

    An exported step is traced apart from its caller, so it must take the batch size and every tensor from its
    arguments. If it runs `users_code`, its other tensors are found and made arguments.
    """
    steps = next(x.shape[1] for x in sequences if x is not None)
    if keeps_loop(steps):
        if users_code and not torch.compiler.is_dynamo_compiling():
            step, outside = _with_outside_tensors(
                step, state, [x if x is None else x[:, 0] for x in sequences], constants
            )
            constants = [*constants, *outside]
        return _as_one_operator(step, state, sequences, constants)
    outputs = []
    for inputs in zip(*[[None] * steps if x is None else x.unbind(1) for x in sequences], strict=True):
        y, *state = step(state, *inputs, *constants)
        outputs.append(y[:, None])
    return torch.cat(outputs, 1), *state


def _as_one_operator(
    step: Step, state: Sequence[Tensor], sequences: Sequence[Tensor | None], constants: Sequence[Tensor | None]
) -> tuple[Tensor, ...]:
    """PyTorch's scan operator. It takes no None, and no tensors that share memory or change their strides."""
    scan, scan_op = scan_operators()
    count, absent = len(state), [x is None for x in (*sequences, *constants)]

    def fresh(tensors: Sequence[Tensor]) -> list[Tensor]:
        return [x.clone(memory_format=torch.contiguous_format) for x in tensors]

    def body(*tensors: Tensor) -> list[Tensor]:
        given = iter(tensors[count:])
        y, *new = step(tensors[:count], *[None if missing else next(given) for missing in absent])
        return fresh([*new, y])

    def closed_body(fields: list[Tensor], inputs: list[Tensor]) -> tuple[list[Tensor], Tensor]:
        *new, y = body(*fields, *inputs, *shared)
        return new, y

    time_first = fresh([x.transpose(0, 1) for x in sequences if x is not None])
    shared = fresh([x for x in constants if x is not None])
    if torch.onnx.is_in_onnx_export():  # ONNX has no gradients, and the operator's own fail on a dynamic batch.
        state, time_first, shared = ([x.detach() for x in tensors] for tensors in (state, time_first, shared))
    if torch.compiler.is_dynamo_compiling():  # Dynamo knows only the wrapper. Elsewhere that would start Dynamo.
        final, y = scan(closed_body, fresh(state), time_first)
    else:
        *final, y = scan_op(body, fresh(state), time_first, shared)
    return y.transpose(0, 1), *final


class _OutsideTensors(TorchFunctionMode):
    """Lists the tensors that code writes out or reads from elsewhere, in order, and swaps in any `stand_ins`."""

    def __init__(self, arguments: Any, stand_ins: Sequence[Tensor] | None = None) -> None:
        super().__init__()
        self.found: list[Tensor] = []
        self._stand_ins, self._known = stand_ins, {id(x): (x, x) for x in tree_leaves(arguments)}

    def _swap(self, x: Tensor) -> Tensor:
        if id(x) not in self._known:
            self._known[id(x)] = x, x if self._stand_ins is None else self._stand_ins[len(self.found)]
            self.found.append(x)
        return self._known[id(x)][1]

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        literal = function in (torch.tensor, torch.as_tensor, Tensor.new_tensor) and not isinstance(args[-1], Tensor)
        if literal and self._stand_ins is not None:
            self.found.append(self._stand_ins[len(self.found)])
            result = self.found[-1].clone()
        else:
            args, kwargs = tree_map_only(Tensor, self._swap, (args, kwargs or {}))
            result = function(*args, **kwargs)
            if literal:
                self.found.append(result.clone())
        self._known |= {id(x): (x, x) for x in tree_leaves(result) if isinstance(x, Tensor)}
        return result


def _with_outside_tensors(
    step: Step, state: Sequence[Tensor], inputs: Sequence[Tensor | None], constants: Sequence[Tensor | None]
) -> tuple[Step, list[Tensor]]:
    """A step that takes its outside tensors as further arguments, and those. The scan operator cannot hold any."""
    count = len(inputs) + len(constants)
    with _OutsideTensors((state, inputs, constants)) as trial:
        step(state, *inputs, *constants)

    def closed_step(fields: Sequence[Tensor], *tensors: Any) -> Sequence[Tensor]:
        with _OutsideTensors((fields, tensors), tensors[count:]):
            return step(fields, *tensors[:count])

    return closed_step, trial.found


def state_dtype(x: Tensor) -> torch.dtype:
    return torch.float64 if x.dtype == torch.float64 else torch.float32


def without_autocast(x: Tensor) -> AbstractContextManager:
    return nullcontext() if x.is_meta else torch.autocast(x.device.type, enabled=False)
