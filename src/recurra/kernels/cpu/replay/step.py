"""A recorded step: its plan, and the tensors that the plan is bound to at each launch."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from recurra.kernels.cpu.calls import own_buffers
from recurra.kernels.cpu.gathering import widened
from recurra.kernels.cpu.planner import Planner
from recurra.kernels.cpu.replay.recorder import Recorder, Unrecordable, ValueWatch
from recurra.kernels.cpu.runtime.launch import Launcher
from recurra.kernels.cpu.runtime.plan import FIRST_TENSOR, Call, Place, make_plan
from recurra.kernels.cpu.runtime.views import Buffer, View
from recurra.kernels.recording import recording
from recurra.torch_internals import empty_strided, tensor_guard

_PYTHON_WORK = 100_000  # The weights that a step could read while Python makes one of a module's kernel calls.
_MOST_STEPS_PER_CALL = 8
type Advance = Callable[[Tensor, Sequence[Tensor]], tuple[Tensor, Sequence[Tensor]]]


def _buffers(calls: Sequence[Call]) -> dict[Buffer, None]:
    return dict.fromkeys(buffer for call in calls for buffer in call.buffers())


def _launcher(calls: Sequence[Call], tensors: Sequence[Sequence[Buffer]], threads: int) -> Launcher:
    """`tensors` has, for each tensor that will be bound, the buffers that lie at its address."""
    places = {buffer: Place(FIRST_TENSOR + index) for index, buffers in enumerate(tensors) for buffer in buffers}
    return Launcher(make_plan(calls, places, len(tensors), threads))


def _layouts(tensors: Sequence[Tensor]) -> list[tuple]:
    return [(x.dtype, x.device, x.shape, x.stride(), x.is_neg()) for x in tensors]


def _guard(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    return tensor_guard(tensors, [list(x.shape) for x in tensors], [list(x.stride()) for x in tensors])


class RecordedStep:
    """What `advance` does to an input and a state, as one plan. It holds no state, and may serve several threads.

    Args:
        advance: Maps an input and the state's tensors to the output and the next state's. It is run once.
        x: An example of the input. Like those of the state it is contiguous, and its values do not matter.
        changing: The weights that may change. They are read at each step; what the rest imply is worked out now.

    Attributes:
        takes: Whether an input can be given as it is.
        steps_per_call: About how many steps take the time of one ordinary call of the module.

    Raises:
        Unrecordable: If a plan cannot do the same.
    """

    def __init__(self, advance: Advance, x: Tensor, state: Sequence[Tensor], changing: Sequence[Tensor]) -> None:
        planner = Planner(torch.get_num_threads())
        recorder = Recorder(planner)
        if not all(field.is_floating_point() for field in state):
            raise Unrecordable("a state that holds integers")
        self.input_dtype = torch.float32 if x.is_floating_point() else x.dtype
        x_view = recorder.declare(x, self.input_dtype)
        old = [recorder.declare(field, torch.float32) for field in state]
        weights = {
            recorder.declare(weight, weight.dtype).buffer: weight for weight in changing if weight.is_floating_point()
        }
        recording.current = recorder
        try:
            with ValueWatch(recorder), recorder:
                y, final = advance(x, state)
        finally:
            recording.current = None
        if not y.is_floating_point() or [field.shape for field in final] != [field.shape for field in state]:
            raise Unrecordable("an output of integers, or a state that changes its shape")

        new = [widened(planner, recorder.view(field)) for field in final]
        taken = [x_view.buffer, *weights, *(view.buffer for view in (*old, *new))]
        (output,) = own_buffers(planner, [widened(planner, recorder.view(y))], taken)
        assert output
        state_buffers = _update_state(planner, old, new)

        used, constants = _buffers(planner.calls), _fill_constants(planner, recorder.constants)
        weights = {buffer: weight for buffer, weight in weights.items() if buffer in used}
        constants = {buffer: tensor for buffer, tensor in constants.items() if buffer in used}
        self._changing, self._tensors = list(weights.values()), [*weights.values(), *constants.values()]
        bound = [[x_view.buffer], [output.buffer], *state_buffers, *([buffer] for buffer in (*weights, *constants))]
        self._launch = _launcher(planner.calls, bound, planner.threads).launch
        self._output, self._output_dtype = (output.shape, output.strides, torch.float32), y.dtype
        self._layouts, self._guard = _layouts(self._changing), _guard(self._changing) if self._changing else None
        self._id_limit, self._cells = recorder.id_limit, recorder.watched_cells
        python_work, weights_read = _PYTHON_WORK * len(planner.calls), sum(b.size for b in (*weights, *constants))
        self.steps_per_call = min(python_work // (weights_read + 1), _MOST_STEPS_PER_CALL)
        self.takes = _guard([torch.empty(x.shape, dtype=self.input_dtype, device="cpu")])

    def is_current(self) -> bool:
        """Whether the weights that may change are still laid out as they were, and the cells compute the same."""
        if self._guard and not self._guard(*self._changing):
            if _layouts(self._changing) != self._layouts:
                return False
            self._guard = _guard(self._changing)  # A guard also fails for a mere change of mode, such as autocast.
        return not (self._cells and any(cell.outside.changed() for cell in self._cells))

    def step(self, x: Tensor, state: Sequence[Tensor]) -> Tensor:
        """Take a step, if it `is_current` and `takes` x. `state` is contiguous and float32, and is updated in place."""
        if self._id_limit is not None and not x.is_floating_point():
            ids = (x if x.ndim == 1 else x.flatten()).tolist()
            if min(ids) < 0 or max(ids) >= self._id_limit:
                raise ValueError(f"ids must be between 0 and {self._id_limit - 1}, got {ids}")
        y = empty_strided(*self._output)
        self._launch([x, y, *state, *self._tensors])
        return y if self._output_dtype is torch.float32 else y.to(self._output_dtype)


def _update_state(planner: Planner, old: Sequence[View], new: Sequence[View]) -> list[list[Buffer]]:
    """Plan the move of the new state into the old one's place. Return the buffers that lie in each field."""
    state = {view.buffer for view in old}
    new = [planner.contiguous(view) if view.buffer in state else view for view in new]  # The fields may swap.
    first_use: dict[Buffer, int] = {}
    last_use: dict[Buffer, int] = {}
    for index, call in enumerate(planner.calls):
        for buffer in call.buffers():
            first_use.setdefault(buffer, index)
            last_use[buffer] = index
    places = []
    for before, after in zip(old, new, strict=True):
        permitted = after.buffer.may_overwrite == before and after.fills_buffer() and after.strides == before.strides
        if permitted and last_use[before.buffer] == first_use[after.buffer]:
            places.append([before.buffer, after.buffer])
        else:
            planner.copy(before, after)
            places.append([before.buffer])
    return places


def _fill_constants(planner: Planner, given: dict[Buffer, Tensor]) -> dict[Buffer, Tensor]:
    """Run the planner's setup, and return a tensor for each constant buffer."""
    tensors = given | {
        buffer: torch.empty(buffer.size, dtype=buffer.dtype, device="cpu")
        for buffer in _buffers(planner.setup)
        if buffer not in given
    }
    _launcher(planner.setup, [[buffer] for buffer in tensors], planner.threads).launch(list(tensors.values()))
    return tensors
