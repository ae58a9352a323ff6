"""Copying a user's module, whatever it holds."""

import copy
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode


class _DetachingCopies(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return function(*args, **kwargs or {})


def deep_copy[T: nn.Module](module: T, shared: Iterable[Any] = ()) -> T:
    """`copy.deepcopy`, in which the `shared` objects are not copied.

    PyTorch refuses to copy a tensor that was computed with gradients, such as a pruned weight or a state that a model
    keeps. Here the copy gets its values.
    """
    kept = {id(item): item for item in shared}
    with _DetachingCopies():
        copied = copy.deepcopy(module, dict(kept))
    for part in copied.modules():
        # A copy's weights lie apart, and cuDNN would gather them at each call.
        if isinstance(part, nn.RNNBase) and kept.keys().isdisjoint(map(id, part.parameters())):
            part.flatten_parameters()
    return copied
