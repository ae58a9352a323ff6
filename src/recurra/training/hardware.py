"""Where training runs: the device, its precision, and the other processes under torchrun."""

import copy
import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from recurra.errors import InputError


def pick_device(name: str | torch.device = "auto") -> torch.device:
    """The device called `name`; "auto" is this process's GPU if there is one, else the CPU."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:  # PyTorch raises all three for absent hardware.
        raise InputError(f"device {str(name)!r} is not available here; use auto, cpu, cuda or cuda:N") from error
    return device


def autocast(device: torch.device, precision: str) -> torch.autocast:
    """The mixed-precision context for one forward pass."""
    native = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.autocast(device.type, torch.bfloat16, precision == "bfloat16" or (precision == "auto" and native))


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


@contextmanager
def process_group(device: torch.device) -> Iterator[None]:
    """Join the other processes that torchrun started, if there are any and the caller has not joined already."""
    if dist.is_initialized() or int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield
        return
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
    try:
        yield
    finally:
        dist.destroy_process_group()


def total(values: Sequence[float]) -> list[float]:
    """Each value summed over all processes. Every process waits here for the others."""
    if world_size() == 1:
        return list(values)
    device = "cpu" if "cpu:" in dist.get_backend_config() else "cuda"
    summed = torch.tensor(values, dtype=torch.float64, device=device)
    dist.all_reduce(summed)
    return summed.tolist()


def wait_patiently() -> None:
    """Wait for the other processes for up to a day, where `total` gives up after minutes."""
    if world_size() > 1:
        group = dist.new_group(backend="gloo", timeout=timedelta(days=1))
        assert isinstance(group, dist.ProcessGroup)  # Every process is a member.
        dist.barrier(group)
        dist.destroy_process_group(group)


def local(tensor: Any) -> Tensor:
    """This process's shard of a tensor, sharing its memory; all of it if it is not sharded."""
    tensor = tensor.detach()
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def whole(shard: Tensor, like: Any) -> Tensor:
    """Gather the shards of a tensor that is split over the processes as `like` is."""
    if not hasattr(like, "to_local"):
        return shard
    layout = {"shape": like.shape, "stride": like.stride()}
    return type(like).from_local(shard, like.device_mesh, like.placements, **layout).full_tensor()


class Replica:
    """This process's working copy of a model: the model itself, or with `shard` its share of a copy."""

    def __init__(self, model: nn.Module, device: torch.device, *, shard: bool) -> None:
        self.sharded = shard and world_size() > 1
        self.module = _shard(copy.deepcopy(model), device) if self.sharded else model.to(device)
        self.trainer = self.module  # What a training step calls.
        if world_size() > 1 and not self.sharded:
            self.trainer = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)

    def reshard(self) -> None:
        """Drop the whole copies of the outermost weights, which a forward pass without a backward leaves behind."""
        if self.sharded:
            self.module.reshard()  # type: ignore[operator]

    def weights(self) -> dict[str, Tensor]:
        """The live weights and buffers that this process holds."""
        self.reshard()
        return {name: local(tensor) for name, tensor in self.module.state_dict().items()}

    def gather(self, shards: dict[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
        """Whole tensors, one at a time, from every process's part of a copy of `weights()`."""
        for name, like in self.module.state_dict().items():
            yield name, whole(shards[name].to(like.device), like)

    def accumulating(self, active: bool) -> AbstractContextManager[Any]:
        """Hold back the exchange of gradients until a step's last batch. Shards exchange at once, to stay small."""
        hold = active and isinstance(self.trainer, nn.parallel.DistributedDataParallel)
        return self.trainer.no_sync() if hold else nullcontext()  # type: ignore[operator]


def _blocks(model: nn.Module) -> list[nn.Module]:
    """The units that are sharded and recomputed one at a time: the members of any list named `blocks`."""
    lists = [module for name, module in model.named_modules() if name.rpartition(".")[2] == "blocks"]
    return [block for blocks in lists for block in blocks.children()]


def _shard(model: nn.Module, device: torch.device) -> nn.Module:
    from torch.distributed.fsdp import fully_shard  # Slow to import, and rarely needed.

    mesh = dist.device_mesh.init_device_mesh(device.type, (world_size(),))
    for module in [*_blocks(model), model]:
        fully_shard(module, mesh=mesh)
    return model


@contextmanager
def recomputing(model: nn.Module, active: bool) -> Iterator[None]:
    """Keep only each block's input for the backward pass, and compute the rest again there."""
    blocks = (_blocks(model) or [model]) if active else []
    for block in blocks:
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)
    try:
        yield
    finally:
        for block in blocks:
            del block.forward
