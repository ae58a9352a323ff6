"""The same few operations in PyTorch (`reference`), Numba (`cpu`) and Triton (`gpu`).

The reference defines each operation as a function of its options, then its tensors. A fused backend offers a
module of the same name, taking the same `arguments`:

    forward(training, *arguments) -> (outputs, tape)
    backward(output_gradients, tape, needed, *arguments) -> a gradient or None for each tensor
    empty_tape(*arguments) -> tensors shaped like the tape      (only if it keeps one)
    accepts(*arguments) -> bool                                 (only if it leaves some calls to the reference)

Outputs have the first tensor's dtype, except for states, which are in float32. An output gradient is None where
the output was not used. Axes are B batch, T time, H heads and D width.
"""
