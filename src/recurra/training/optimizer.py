"""AdamW and Muon over one model, with weight-decay groups and clipping."""

import math
import re
from collections import defaultdict

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from recurra.ops.layers import block_linear
from recurra.training.hardware import local, rank, total, whole, world_size
from recurra.training.settings import Settings

_DECAYED = re.compile("weight|^recurrent$")  # Learned tokens and tables of biases have two axes too.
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


class Optimizer:
    """Updates a model's trainable parameters. It works on this process's shards, so FSDP2 needs nothing more.

    It calls PyTorch's fused AdamW as a function: `torch.optim`'s classes take over a second to import the compiler.
    """

    def __init__(self, model: nn.Module, settings: Settings, *, sharded: bool = False) -> None:
        self.settings, self.sharded = settings, sharded
        self.parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self.values = {name: local(p) for name, p in self.parameters.items()}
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

    def state(self) -> dict[str, dict[str, Tensor]]:
        """The live tensors that a checkpoint saves and overwrites."""
        return {"momenta": self.momenta, "variances": self.variances, "counts": self.counts}

    @torch.no_grad()
    def step(self, rate: float) -> float:
        """Clip, apply and clear the gradients; return their norm. Nothing is applied if it is not finite."""
        grads = {}
        for name, parameter in self.parameters.items():
            if parameter.grad is not None:
                grads[name], parameter.grad = local(parameter.grad), None
        norm = float(torch.linalg.vector_norm(torch.stack(torch._foreach_norm(list(grads.values())))))
        if self.sharded:
            norm = math.sqrt(total([norm * norm])[0])
        if not math.isfinite(norm):
            return norm
        if norm > self.settings.clip:
            torch._foreach_mul_(list(grads.values()), self.settings.clip / norm)

        adaptive: dict[bool, dict[str, Tensor]] = defaultdict(dict)
        orthogonal: dict[torch.Size, dict[str, Tensor]] = defaultdict(dict)
        for name, grad in grads.items():
            if name in self.orthogonal:
                orthogonal[self.parameters[name].shape][name] = grad
            else:
                adaptive[name in self.decayed][name] = grad
        for decayed, group in adaptive.items():
            self._adamw(group, rate, self.settings.weight_decay if decayed else 0.0)
        for group in orthogonal.values():
            self._muon(group, rate)
        return norm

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
        torch._foreach_lerp_(momenta, directions, 1 - MUON_MOMENTUM)
        torch._foreach_lerp_(directions, momenta, MUON_MOMENTUM)  # Nesterov's look-ahead.
        like = self.parameters[next(iter(grads))]
        shape = _matrix_shape(like)

        def balanced(tensor: Tensor) -> Tensor:
            return orthogonalize(tensor.reshape(-1, *shape)).reshape(tensor.shape)

        if self.sharded:  # One whole matrix at a time, of which FSDP2 gives each process a run of rows.
            start = rank() * math.ceil(len(like) / world_size())
            updates = [balanced(whole(d, like))[start : start + len(d)].clone() for d in directions]
        else:
            updates = list(balanced(torch.stack(directions)))
        torch._foreach_mul_(values, [1 - rate * self.settings.weight_decay * (name in self.decayed) for name in grads])
        torch._foreach_add_(values, updates, alpha=-rate * ADAMW_UPDATE_RMS * math.sqrt(max(shape)))
