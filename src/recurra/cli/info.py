"""`recurra info`."""

import platform
from importlib.metadata import PackageNotFoundError, version
from typing import Annotated

import typer

from recurra import __version__

OPTIONAL = ("triton", "tokenizers", "huggingface-hub", "pandas", "onnx", "lm-eval")


def info(
    model: Annotated[str | None, typer.Argument(metavar="MODEL", help="Describe this model instead.")] = None,
) -> None:
    """Show the versions, hardware and kernels in use."""
    facts = _installation() if model is None else _model(model)
    for name, fact in facts.items():
        typer.echo(f"{name:<{max(map(len, facts))}}  {fact}")


def _installation() -> dict[str, object]:
    import torch

    from recurra.kernels.cache_folder import cache_folder
    from recurra.ops.backends import backend_for
    from recurra.training import pick_device

    device = pick_device()
    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    facts: dict[str, object] = {
        "recurra": __version__,
        "python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        "torch": torch.__version__,  # This names the build too, which the package's metadata does not.
        **{package: _version(package) for package in ("numba", *OPTIONAL)},
        "gpu": ", ".join(gpus) or "none",
        "default device": device,
        "kernels": backend_for(torch.empty(0, device=device)),
        "kernel cache": cache_folder(),
    }
    if backend_for(torch.empty(0, device="cpu")) == "cpu":
        from recurra.kernels.cpu.simd.host import CPU, LANES

        facts["cpu"] = f"{CPU}, {LANES} floats a vector, {torch.get_num_threads()} threads"
    return facts


def _model(source: str) -> dict[str, object]:
    from torch import nn

    from recurra import io

    model = io.load(source)
    facts: dict[str, object] = {"kind": type(model).__name__}
    if isinstance(model, nn.Module):
        weights = list(model.parameters())
        facts["weights"] = f"{sum(weight.numel() for weight in weights):,} in {weights[0].dtype}"
        facts |= getattr(model, "config", {})
    if backbone := getattr(model, "backbone", None):
        facts |= {"tokenizer": type(model.tokenizer).__name__, "backbone": type(backbone).__name__}
        facts |= {f"  {name}": value for name, value in backbone.config.items()}
    return facts


def _version(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:
        return "not installed"
