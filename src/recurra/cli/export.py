"""`recurra export`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from recurra.errors import InputError


def export(
    source: Annotated[str, Argument(metavar="MODEL", help="A model folder, an official xLSTM checkpoint or a hub id.")],
    onnx: Annotated[Path | None, Option(metavar="FILE", help="Write one step, with explicit state, as ONNX.")] = None,
    sequence: Annotated[
        bool, Option("--sequence", help="Make the ONNX graph take whole sequences, as a bidirectional model needs.")
    ] = False,
    transformers: Annotated[
        Path | None, Option(metavar="DIR", help="Write a large-variant language model in transformers' format.")
    ] = None,
) -> None:
    """Export a model to ONNX or to transformers."""
    if onnx is None and (sequence or transformers is None):
        raise InputError("--sequence needs --onnx FILE" if sequence else "give --onnx FILE or --transformers DIR")
    if onnx is not None and onnx.exists() and not (onnx.is_file() and onnx.suffix == ".onnx"):
        raise InputError(f"{onnx} exists and is not an .onnx file, so it will not be replaced")

    from recurra import io

    model = io.load(source)
    if transformers is not None:
        io.to_transformers(model, transformers)
        typer.echo(f"wrote {transformers}")
    if onnx is not None:
        io.export_onnx(model, onnx, sequence=sequence)
        typer.echo(f"wrote {onnx}")
