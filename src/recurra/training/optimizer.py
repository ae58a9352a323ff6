"""The optimisers of a run: AdamW and Muon over one model, or the caller's own from torch.optim."""

import math
import re
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from recurra.errors import InputError
from recurra.ops.layers import block_linear
from recurra.torch_internals import foreach_add_, foreach_lerp_, foreach_mul_, foreach_norm
from recurra.training.checkpoint import Groups
from recurra.training.hardware import local, rank, total, whole, world_size
from recurra.training.settings import Settings

_DECAYED = re.compile("weight|^recurrent$")  # Learned tokens and tables of biases have two axes too.
NORM_PIECE = 2**20  # Over many more elements, the CPU's float32 norm loses the small terms.
MUON_MOMENTUM = 0.9
MUON_MIN_SIDE = 16  # Thinner matrices (gates, convolutions, tiny blocks) have too few directions to balance.
ADAMW_UPDATE_RMS = 0.2  # Muon's updates are scaled to this, so both optimisers take the same rate and decay.
# Each quintic ax + bx³ + cx⁵ is the minimax fit to 1 over what the one before leaves, as in Polar Express (Amsel et
# al. 2025). Together they take singular values from [0.02, 1] to within 0.1 of 1.
QUINTICS = ((7.6418, -21.491, 15.4816), (3.211, -2.3859, 0.4907), (2.2218, -1.5875, 0.4046))


def orthogonalize(matrices: Tensor) -> Tensor:
    """Move the larger singular values of each matrix in (N, rows, columns) near 1, by Newton-Schulz iteration.

    The iteration runs on the small Gram matrix, and its factors are applied to the matrix once, at the end.
    """
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize(matrices.mT).mT
    gram = _times_transpose(matrices, matrices)
    bound = torch.linalg.matrix_norm(gram, keepdim=True) + 1e-30  # On the largest squared singular value.
    gram, product = gram / bound, None
    for a, b, c in QUINTICS:  # Every matrix in here is symmetric.
        factor = _times_transpose(gram, gram).mul_(c).add_(gram, alpha=b)
        factor.diagonal(0, 1, 2).add_(a)
        product = factor * bound.rsqrt() if product is None else _times_transpose(factor, product)
        if (a, b, c) != QUINTICS[-1]:
            gram = _times_transpose(_times_transpose(factor, gram), factor)
    return _times_transpose(product, matrices.mT)  # type: ignore[arg-type]


def _times_transpose(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right.mT` on our matrix kernel, which in float32 is twice as quick as PyTorch's on some CPUs."""
    return block_linear(left.transpose(0, 1).flatten(1), right, None).unflatten(1, (len(left), -1)).transpose(0, 1)


def _matrix_shape(parameter: Tensor) -> tuple[int, int]:
    """A parameter with more than two axes is a stack of matrices, one for each head or diagonal block."""
    shape = parameter.shape[parameter.ndim > 2 :]
    return shape[0], math.prod(shape[1:])


def gradient_norm(grads: Iterable[Tensor]) -> float:
    """The L2 norm of all the gradients together. Sparse ones must be coalesced."""
    pieces: list[Tensor] = []
    for grad in grads:
        values = grad.values() if grad.is_sparse else grad
        pieces += values.flatten().split(NORM_PIECE) if values.is_cpu and values.numel() > NORM_PIECE else [values]
    return math.hypot(*torch.stack(foreach_norm(pieces)).tolist())


class Optimizer(ABC):
    """Clips a model's gradients and applies them. It works on this process's shards, so FSDP2 needs nothing more."""

    def __init__(self, parameters: dict[str, nn.Parameter], settings: Settings, sharded: bool) -> None:
        self.parameters, self.settings, self.sharded = parameters, settings, sharded
        self.values = {name: local(p) for name, p in parameters.items()}

    @torch.no_grad()
    def step(self, rate: float) -> float:
        """Clip, apply and clear the gradients; return their norm. Nothing is applied if it is not finite."""
        grads = {}
        for name, parameter in self.parameters.items():
            if (grad := parameter.grad) is not None:
                grads[name], parameter.grad = grad.coalesce() if grad.is_sparse else local(grad), None
        norm = gradient_norm(grads.values())
        if self.sharded:
            norm = math.sqrt(total([norm * norm])[0])
        if math.isfinite(norm):
            if norm > self.settings.clip:
                foreach_mul_(list(grads.values()), self.settings.clip / norm)
            self._apply(grads, rate)
        return norm

    @abstractmethod
    def _apply(self, grads: dict[str, Tensor], rate: float) -> None: ...

    @abstractmethod
    def describe(self) -> dict[str, object]:
        """What, beyond the settings, must be the same when the run resumes."""

    @abstractmethod
    def state(self) -> Groups:
        """The tensors that a checkpoint saves."""

    @abstractmethod
    def load_state(self, saved: Groups) -> None: ...


class BuiltInOptimizer(Optimizer):
    """AdamW, and Muon if the settings ask for it, with weight decay for matrices only.

    It calls PyTorch's fused AdamW as a function: `torch.optim`'s classes take over a second to import the compiler.
    """

    def __init__(self, model: nn.Module, settings: Settings, *, sharded: bool = False) -> None:
        super().__init__({name: p for name, p in model.named_parameters() if p.requires_grad}, settings, sharded)
        embeddings = {id(module.weight) for module in model.modules() if isinstance(module, nn.Embedding)}
        matrices = {name: p for name, p in self.parameters.items() if p.ndim >= 2 and id(p) not in embeddings}
        self.decayed = {name for name in matrices if _DECAYED.search(name.rpartition(".")[2])}
        self.orthogonal = {
            name
            for name, p in matrices.items()
            if settings.optimizer == "muon" and min(_matrix_shape(p)) >= MUON_MIN_SIDE and "head" not in name.split(".")
        }
        adaptive = {name: value for name, value in self.values.items() if name not in self.orthogonal}
        self.momenta = {name: torch.zeros_like(value) for name, value in self.values.items()}
        self.variances = {name: torch.zeros_like(value) for name, value in adaptive.items()}
        self.counts = {name: torch.zeros((), device=value.device) for name, value in adaptive.items()}

    def describe(self) -> dict[str, object]:
        return {"optimizer_class": None}

    def state(self) -> Groups:
        return {"momenta": self.momenta, "variances": self.variances, "counts": self.counts}

    def load_state(self, saved: Groups) -> None:
        for group, live in self.state().items():
            if live.keys() != saved.get(group, {}).keys():
                raise InputError("cannot resume: the run began with other parameters frozen")
            for name, tensor in live.items():
                tensor.copy_(saved[group][name])

    def _apply(self, grads: dict[str, Tensor], rate: float) -> None:
        adaptive: dict[bool, dict[str, Tensor]] = defaultdict(dict)
        orthogonal: dict[torch.Size, dict[str, Tensor]] = defaultdict(dict)
        for name, grad in grads.items():
            if name in self.orthogonal:
                orthogonal[self.parameters[name].shape][name] = grad.to_dense()
            else:
                adaptive[name in self.decayed][name] = grad.to_dense()
        for decayed, group in adaptive.items():
            self._adamw(group, rate, self.settings.weight_decay if decayed else 0.0)
        for group in orthogonal.values():
            self._muon(group, rate)

    def _adamw(self, grads: dict[str, Tensor], rate: float, decay: float) -> None:
        values, momenta, variances, counts = (
            [tensors[name] for name in grads] for tensors in (self.values, self.momenta, self.variances, self.counts)
        )
        (beta1, beta2), eps = self.settings.betas, self.settings.epsilon
        adamw(
            *(values, list(grads.values()), momenta, variances, [], counts),
            fused=True, amsgrad=False, maximize=False, beta1=beta1, beta2=beta2, lr=rate, weight_decay=decay, eps=eps,
        )  # fmt: skip

    def _muon(self, grads: dict[str, Tensor], rate: float) -> None:
        """Update matrices of one shape together."""
        values, momenta = ([tensors[name] for name in grads] for tensors in (self.values, self.momenta))
        directions = list(grads.values())
        foreach_lerp_(momenta, directions, 1 - MUON_MOMENTUM)
        foreach_lerp_(directions, momenta, MUON_MOMENTUM)  # Nesterov's look-ahead.
        like = self.parameters[next(iter(grads))]
        shape = _matrix_shape(like)

        def balanced(tensor: Tensor) -> Tensor:
            return orthogonalize(tensor.reshape(-1, *shape)).reshape(tensor.shape)

        if self.sharded:  # One whole matrix at a time, of which FSDP2 gives each process a run of rows.
            start = rank() * math.ceil(len(like) / world_size())
            updates = [balanced(whole(d, like))[start : start + len(d)].clone() for d in directions]
        else:
            updates = list(balanced(torch.stack(directions)))
        foreach_mul_(values, [1 - rate * self.settings.weight_decay * (name in self.decayed) for name in grads])
        foreach_add_(values, updates, alpha=-rate * ADAMW_UPDATE_RMS * math.sqrt(max(shape)))


class TorchOptimizer(Optimizer):
    """The caller's own optimiser. The schedule scales the rate of each of its groups."""

    def __init__(self, model: nn.Module, settings: Settings, optimizer: torch.optim.Optimizer) -> None:
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise TypeError(f"optimizer must be a torch.optim.Optimizer of the model's parameters, got {optimizer!r}")
        if settings.shard:
            raise InputError("shard trains a copy of the model, which an optimiser of your own cannot update")
        held = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        super().__init__({name: p for name, p in model.named_parameters() if id(p) in held}, settings, sharded=False)
        if len(self.parameters) < len(held):
            raise InputError("the optimiser has parameters that are not the model's, which could not be kept or saved")
        self.optimizer = optimizer
        optimizer.load_state_dict(optimizer.state_dict())  # This moves its state to where the model now is.

    def _apply(self, grads: dict[str, Tensor], rate: float) -> None:
        for name, grad in grads.items():
            self.parameters[name].grad = grad
        peaks = [(group, group["lr"]) for group in self.optimizer.param_groups]
        try:
            for group, peak in peaks:
                group["lr"] = peak * rate / self.settings.learning_rate
            self.optimizer.step()
        finally:
            self.optimizer.zero_grad()
            for group, peak in peaks:
                group["lr"] = peak

    def describe(self) -> dict[str, object]:
        groups = [group | {"params": len(group["params"])} for group in self.optimizer.param_groups]
        return {"optimizer_class": type(self.optimizer).__name__, "optimizer_groups": repr(groups)}

    def state(self) -> Groups:
        groups: Groups = {"optimizer": {}, "optimizer_numbers": {}}
        for index, entries in self.optimizer.state_dict()["state"].items():
            for key, value in entries.items():
                if isinstance(value, Tensor):
                    groups["optimizer"][f"{index}.{key}"] = value.to_dense()
                elif isinstance(value, int | float):
                    groups["optimizer_numbers"][f"{index}.{key}"] = torch.from_numpy(np.array(value))
                elif value is not None:
                    raise InputError(f"a checkpoint holds tensors and numbers, and the optimiser's {key} is neither")
        return groups

    def load_state(self, saved: Groups) -> None:
        numbers = {name: number.item() for name, number in saved.get("optimizer_numbers", {}).items()}
        state: dict[int, dict[str, Tensor | float]] = defaultdict(dict)
        for name, value in (saved.get("optimizer", {}) | numbers).items():
            index, _, key = name.partition(".")
            state[int(index)][key] = value
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": dict(state)})
