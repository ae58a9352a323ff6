"""Run PyTorch's exporter on a model's graph, and write the file."""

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
from recurra.io.onnx.graphs import Graph, graphs_of
from recurra.io.onnx.operators import store_weights
from recurra.io.saving import unwrap
from recurra.nn.classic.conversion import from_torch
from recurra.nn.snapshots import copy_for_inference, plain_inference
from recurra.nn.streaming import recurrent_parts
from recurra.ops import use_backend
from recurra.ops.checks import describe

OPSET = 20


def export_onnx(
    model: nn.Module, path: storage.PathLike, *, sequence: bool = False, example: Tensor | None = None
) -> None:
    """Write a cell, layer, network or language model, or your own module that holds some, as a float32 ONNX graph.

    The graph maps `x` (B, I) and the inputs `state.*` to `y` and the outputs `next_state.*`, in the same order, for
    any B. For a language model it maps `ids` (B,) to `logits`. The metadata entry `initial_state` is a JSON object with
    the value that fills each state input at the start, which is 0 for the built-in cells.

    Args:
        sequence: Take and return (B, T, ...) for any T from 1 up. Your own module keeps its layout, and has state
            inputs only if it is called as `y, state = module(x, state)`.
        example: An input of your own module, if its layers do not show what it takes.
    """
    require("onnxscript", "onnx")
    if example is not None:
        if not isinstance(example, Tensor) or not example.numel():
            raise InputError(f"example must be a tensor that the module takes as its input, got {describe(example)}")
        example = example.detach().to("cpu", torch.float32 if example.is_floating_point() else None)
    with plain_inference(torch.empty(0, device="cpu")), use_backend("reference"):
        graph, program = _first_that_translates(graphs_of(_exportable_copy(unwrap(model)), example, sequence))
    store_weights(program.model)
    _tidy(program.model)
    program.model.metadata_props["initial_state"] = json.dumps(graph.initial_values())
    with storage.replacing(path) as scratch:
        program.save(scratch)  # Past ONNX's limit of 2 GB, the weights go in a second file.


def _exportable_copy(model: Any) -> nn.Module:
    """The model in float32 on the CPU, sharing the weights that are so already."""
    if not (isinstance(model, nn.Module) and recurrent_parts(model)):
        raise InputError(
            "ONNX export takes recurra's cells, layers, networks and language models, or a module that holds some, "
            f"not a {type(model).__module__}.{type(model).__name__}. recurra.from_torch converts torch.nn's"
        )
    ready = all(x.is_cpu and (x.dtype == torch.float32 or not x.is_floating_point()) for x in model.parameters())
    return from_torch(copy_for_inference(model, share_weights=ready), inplace=True).cpu().float()


def _first_that_translates(graphs: Iterator[Graph]) -> tuple[Graph, Any]:
    refusals = []
    for graph in graphs:
        try:
            return graph, _translate(graph)
        except InputError as refusal:
            refusals.append(refusal)
    raise refusals[0]


def _translate(graph: Graph) -> Any:
    """The exporter's program, if it holds at every size of the graph's free axes."""
    name = type(graph.model).__name__
    try:
        with _quiet_exporter():
            program: Any = torch.onnx.export(
                graph.eval(),
                ([graph.x, *graph.fields.values()],),
                input_names=graph.input_names,
                output_names=graph.output_names,
                dynamic_shapes=(graph.dynamic_shapes(),),
                custom_translation_table={torch.ops.aten.log_sigmoid.default: _log_sigmoid},
                opset_version=OPSET,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        reason = " ".join(str(error.__cause__ or error).split())[:400]
        raise InputError(
            f"PyTorch cannot export {name} for inputs of any size. Usual causes are len(x) for x.shape[0], packed "
            f"sequences, and branches on a tensor's values. It says: {reason}"
        ) from error
    # Where the code branches on a size, the exporter keeps the example's branch and narrows the size's range.
    fixed = any(isinstance(program.model.graph.inputs[0].shape[axis], int) for axis in graph.axes)
    if fixed or any(sizes.upper.is_Integer for sizes in program.exported_program.range_constraints.values()):
        raise InputError(f"{name} fixes or branches on the size of its input, so no one graph is right for every size")
    return program


def _tidy(model: Any) -> None:
    for graph in model.graphs():
        graph.metadata_props.clear()
        for node in graph:
            node.metadata_props.clear()  # Stack traces, with the paths of the exporting machine.
        for name, value in list(graph.initializers.items()):
            if not (value.uses() or value.is_graph_output()):  # ONNX Runtime warns of each one that a loop leaves.
                del graph.initializers[name]


def _log_sigmoid(x: Any) -> Any:
    """The exporter's own log(sigmoid(x)) loses all accuracy for a strongly closed forget gate."""
    op = getattr(require("onnxscript", "onnx"), f"opset{OPSET}")
    return op.Neg(op.Softplus(op.Neg(x)))


@contextmanager
def _quiet_exporter() -> Iterator[None]:
    """Silence its remarks on torchvision, its own deprecations, the batch axis's name and torch.nn's weight lists."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            warnings.filterwarnings("ignore", ".*axis name|The tensor attribute.*_flat_weights")
            yield
    finally:
        logger.setLevel(level)
