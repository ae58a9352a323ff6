"""AdamW and Muon over one model, with weight-decay groups and clipping."""

import math
from collections import defaultdict

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from recurra.training.hardware import local, rank, total, whole, world_size
from recurra.training.settings import Settings

MUON_MOMENTUM = 0.9
MUON_MIN_SIDE = 16  # Thinner matrices (gates, convolutions, tiny blocks) have too few directions to balance.
ADAMW_UPDATE_RMS = 0.2  # Muon's updates are scaled to this, so both optimisers take the same rate and decay.
# Jordan et al. (2024): five rounds of this quintic bring singular values from above 0.003 to about 1.
QUINTIC, ROUNDS = (3.4445, -4.7750, 2.0315), 5


def orthogonalize(matrices: Tensor) -> Tensor:
    """Move the singular values of each matrix in (N, rows, columns) near 1, by Newton-Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize(matrices.mT).mT
    x = matrices / (torch.linalg.matrix_norm(matrices, keepdim=True) + 1e-12)
    if x.is_cuda or torch.cpu._is_avx512_bf16_supported():
        x = x.bfloat16()
    a, b, c = QUINTIC
    for _ in range(ROUNDS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.to(matrices.dtype)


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
        self.decayed = {name for name in matrices if "weight" in name.rpartition(".")[2]}
        self.orthogonal = {
            name
            for name, p in matrices.items()
            if settings.optimizer == "muon"
            and name in self.decayed
            and p.ndim == 2
            and min(p.shape) >= MUON_MIN_SIDE
            and "head" not in name.split(".")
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
        beta1, beta2 = self.settings.betas
        adamw(
            *(values, list(grads.values()), momenta, variances, [], counts),
            fused=True, amsgrad=False, maximize=False, beta1=beta1, beta2=beta2, lr=rate, weight_decay=decay, eps=1e-8,
        )  # fmt: skip

    def _muon(self, grads: dict[str, Tensor], rate: float) -> None:
        """Update matrices of one shape together."""
        values, momenta = ([tensors[name] for name in grads] for tensors in (self.values, self.momenta))
        directions = list(grads.values())
        torch._foreach_lerp_(momenta, directions, 1 - MUON_MOMENTUM)
        torch._foreach_lerp_(directions, momenta, MUON_MOMENTUM)  # Nesterov's look-ahead.
        like = self.parameters[next(iter(grads))]
        if self.sharded:  # One whole matrix at a time, of which FSDP2 gives each process a run of rows.
            start = rank() * math.ceil(len(like) / world_size())
            updates = [orthogonalize(whole(d, like)[None])[0, start : start + len(d)].clone() for d in directions]
        else:
            updates = list(orthogonalize(torch.stack(directions)))
        torch._foreach_mul_(values, 1 - rate * self.settings.weight_decay)
        torch._foreach_add_(values, updates, alpha=-rate * ADAMW_UPDATE_RMS * math.sqrt(max(like.shape)))
