"""Save and load any of recurra's models."""

from typing import Any

import torch
from torch import nn

from recurra import storage
from recurra.classify.estimators import ESTIMATORS
from recurra.errors import InputError
from recurra.io.hub import locate
from recurra.io.official import from_xlstm
from recurra.language import model_from_saved, save_model
from recurra.nn import LanguageModel
from recurra.nn.description import Cells, describe_module, rebuild


def save(model: Any, folder: storage.PathLike) -> None:
    """Save a cell, layer, network, language model with its tokenizer, forecaster, classifier or regressor.

    A model saved there earlier is replaced all at once or not at all, and the folder's other files are left alone.
    """
    model = unwrap(model)
    if isinstance(model, LanguageModel):
        save_model(model, folder)
    elif isinstance(model, nn.Module):
        storage.write(folder, *describe_module(model), model.state_dict())
    elif any(kind.__module__.startswith(("recurra.forecast", "recurra.classify")) for kind in type(model).__mro__):
        model.save(folder)  # Found by name, which spares importing pandas.
    else:
        raise TypeError(f"save takes a model and then a folder, got a {type(model).__name__} as the model")


def load(
    source: storage.PathLike,
    *,
    dtype: torch.dtype | None = None,
    device: torch.device | str = "cpu",
    cell: Cells = None,
    revision: str | None = None,
) -> Any:
    """Open what `save` wrote, or an official checkpoint as `from_xlstm` does. A module is in evaluation mode.

    Args:
        source: A folder, a file of official weights, or a Hugging Face id.
        dtype: The dtype of a module's weights; as saved by default.
        device: Where a module goes.
        cell: The `recurra.Cell` that a saved `Recurrent` runs, if it is your own: code is never saved or imported.
            For a model with several, a list of them, which are matched by their names.
        revision: The branch, tag or commit of a Hugging Face id, which may also be written `owner/name@revision`.
    """
    if dtype is not None and not getattr(dtype, "is_floating_point", False):
        raise TypeError(f"dtype must be a floating-point torch.dtype, got {dtype!r}")
    path = locate(source, revision)
    if path.name in (storage.CONFIG, storage.WEIGHTS) and storage.holds_model(path.parent):
        path = path.parent
    if not storage.holds_model(path):
        return from_xlstm(path, dtype=dtype).to(device)
    saved = storage.read(path, dtype=dtype)
    if saved.kind in ("Forecaster", *ESTIMATORS) and (dtype is not None or torch.device(device).type != "cpu"):
        raise InputError(f"{path} holds a {saved.kind}, which loads only on the CPU and in its own dtype")
    if saved.kind in ESTIMATORS:
        return ESTIMATORS[saved.kind].from_saved(saved)
    if saved.kind == "Forecaster":
        from recurra.forecast import Forecaster

        return Forecaster.from_saved(saved)
    if saved.kind == "LanguageModel":
        return model_from_saved(saved, cell).to(device)
    return rebuild(saved.kind, saved.config, saved.tensors, cell).to(device)


def unwrap(model: Any) -> Any:
    """The model inside what `torch.compile` or data-parallel training returned."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrap(model.module)
    return unwrap(model._orig_mod) if hasattr(model, "_orig_mod") else model
