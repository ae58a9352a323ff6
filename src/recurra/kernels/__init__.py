"""The same few operations in PyTorch (`reference`), Numba (`cpu`) and Triton (`gpu`).

The reference defines each operation as a function of its options, then its tensors; `arguments` declares those of the
scan. A fused backend offers a module of the same name, taking the same `arguments`:

    forward(training, *arguments) -> (outputs, tape)
    backward(output_gradients, tape, needed, *arguments) -> a gradient or None for each tensor
    empty_tape(*arguments) -> tensors shaped like the tape      (only if it keeps one)
    accepts(*arguments) -> bool                                 (only if it leaves some calls to the reference)

On a CPU, `forward` and `backward` run nothing: they take a planner first, get views in place of tensors, and write a
plan. A module there lists in `NARROW_INPUTS` the tensors that it takes in bfloat16.

Outputs have the first tensor's dtype, except for states, which are in float32. An output gradient is None where
the output was not used. Axes are B batch, T time, H heads and D width.
"""


class CompileError(RuntimeError):
    """A kernel could not be compiled."""
