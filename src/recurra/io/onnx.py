"""Export a model to ONNX as one step with explicit state, or as that step in a loop over time."""

import copy
import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from recurra import storage
from recurra.errors import InputError, require
from recurra.io.saving import unwrap
from recurra.nn import LanguageModel, Stepper
from recurra.nn.cells import RowWeights
from recurra.nn.description import KINDS
from recurra.nn.state import map_rows, map_state, state_tensors
from recurra.ops import use_backend

OPSET = 20
_EXAMPLE_ROWS = 2  # The tracer would take a batch of 1 for a constant.


def export_onnx(model: nn.Module, path: storage.PathLike, *, sequence: bool = False) -> None:
    """Write a cell, layer, network or language model as a float32 ONNX graph that takes any batch size.

    The graph maps `x` (B, I) and the inputs `state.*` to `y` and the outputs `next_state.*`, in the same order. For
    a language model it maps `ids` (B,) to `logits`. The metadata entry `initial_state` is a JSON object with the value
    that fills each state input at the start, which is 0 for the built-in cells.

    Args:
        sequence: Take and return (B, T, ...) for any T from 1 up, by running the step in an ONNX `Scan`.
    """
    require("onnxscript", "onnx")
    step = _Step(_exportable_copy(unwrap(model)))
    names = ("ids", "logits") if isinstance(step.model, LanguageModel) else ("x", "y")
    batch = torch.export.Dim("batch")
    with _quiet_exporter():
        program: Any = torch.onnx.export(
            step.eval(),
            (step.example, list(step.fields.values())),
            input_names=[names[0], *step.fields],
            output_names=[names[1], *(f"next_{name}" for name in step.fields)],
            dynamic_shapes=({0: batch}, [{axis: batch} for axis in step.batch_axes]),
            custom_translation_table={torch.ops.aten.log_sigmoid.default: _log_sigmoid},
            opset_version=OPSET,
            verbose=False,
        )
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # Stack traces, with the paths of the exporting machine.
    if sequence:
        program.model.graph = _scanned(program.model.graph)
    initial = {name: field.flatten()[0].item() for name, field in step.fields.items()}
    program.model.metadata_props["initial_state"] = json.dumps(initial)
    with storage.replacing(path) as scratch:
        program.save(scratch)  # Past ONNX's limit of 2 GB, the weights go in a second file.


class _Step(nn.Module):
    """One step of a model, with its state as a flat list of the fields that are not empty."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        tokens = isinstance(model, LanguageModel)
        self.example = torch.zeros(_EXAMPLE_ROWS).long() if tokens else torch.zeros(_EXAMPLE_ROWS, model.input_size)
        with use_backend("reference"):
            self.initial = Stepper(model, _EXAMPLE_ROWS, share_weights=True).state
        names = _field_names(self.initial, "state")
        self.fields = {name: x for name, x in zip(names, state_tensors(self.initial), strict=True) if x.numel()}
        self.batch_axes: list[int] = []
        map_rows(lambda field, axis: self.batch_axes.append(axis) if field.numel() else None, self.initial)

    def forward(self, x: Tensor, fields: list[Tensor]) -> tuple[Tensor, ...]:
        given = iter(fields)
        state = map_state(
            lambda like: next(given) if like.numel() else torch.zeros(x.shape[0], *like.shape[1:]), self.initial
        )
        if isinstance(self.model, RowWeights):
            state = self.model(x, state)
            y = state_tensors(state)[0].clone()
        else:
            time_axis = int(self.model.batch_first)
            y, state = self.model(x.unsqueeze(time_axis), state)
            y = y.squeeze(time_axis)
        pairs = zip(state_tensors(state), state_tensors(self.initial), strict=True)
        return y, *(field for field, like in pairs if like.numel())


def _field_names(state: Any, name: str) -> list[str]:
    if isinstance(state, Tensor):
        return [f"{name}.h" if name == "state" else name]
    keys = getattr(state, "_fields", range(len(state)))
    return [field for key, part in zip(keys, state, strict=True) for field in _field_names(part, f"{name}.{key}")]


def _exportable_copy(model: Any) -> nn.Module:
    """The model in float32 on the CPU, sharing the weights that are so already."""
    if not (isinstance(model, nn.Module) and isinstance(model, tuple(KINDS.values()))):
        found = f"{type(model).__module__}.{type(model).__name__}"
        raise InputError(f"ONNX export takes recurra's cells, layers, networks and language models, not a {found}")
    if any(getattr(part, "bidirectional", False) for part in model.modules()):
        raise InputError("a bidirectional model cannot run one step at a time, so it cannot be exported to ONNX")
    weights = {id(weight): nn.Parameter(weight.detach().to("cpu", torch.float32)) for weight in model.parameters()}
    return copy.deepcopy(model, weights).eval()


def _log_sigmoid(x: Any) -> Any:
    """The exporter's own log(sigmoid(x)) loses all accuracy for a strongly closed forget gate."""
    op = getattr(require("onnxscript", "onnx"), f"opset{OPSET}")
    return op.Neg(op.Softplus(op.Neg(x)))


def _scanned(step: Any) -> Any:
    """A graph that runs `step` along axis 1 of its first input, under the same names."""
    ir = require("onnx_ir", "onnx")

    def outer(values: Any) -> list[Any]:
        copies = [ir.Value(name=value.name, type=value.type, shape=value.shape) for value in values]
        copies[0].shape = ir.Shape(["batch", "time", *values[0].shape[1:]])
        for value in values:
            value.name = f"step.{value.name}"
        values.append(values.pop(0))  # Scan wants the state first.
        return copies

    inputs, outputs = outer(step.inputs), outer(step.outputs)
    weights = [step.initializers.pop(name) for name in list(step.initializers)]
    attributes = {"body": step, "num_scan_inputs": 1, "scan_input_axes": [1], "scan_output_axes": [1]}
    scan = ir.node("Scan", [*inputs[1:], inputs[0]], attributes, outputs=[*outputs[1:], outputs[0]])
    return ir.Graph(inputs, outputs, nodes=[scan], initializers=weights, opset_imports=step.opset_imports, name="scan")


@contextmanager
def _quiet_exporter() -> Iterator[None]:
    """Silence its remarks on missing torchvision, on its own deprecations and on the shared name of the batch axis."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            warnings.filterwarnings("ignore", ".*axis name")
            yield
    finally:
        logger.setLevel(level)
