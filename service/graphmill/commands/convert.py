"""`graphmill convert`: a CNTK model or graph JSON in, ONNX or graph JSON out."""

from pathlib import Path
from typing import Annotated

import typer

import graphmill_engine as gm
from graphmill.commands import arguments
from graphmill.commands.shared import check_destination, load_model, local_settings

_OUT_HELP = "The file to write: ONNX if its name ends in .onnx, and else graph JSON."
_OUTPUT_HELP = "A node for the ONNX model to give. Repeats. By default the model's outputs, without its losses."


def convert(
    model: arguments.Model,
    out: Annotated[Path, typer.Argument(metavar="OUT", help=_OUT_HELP)],
    outputs: Annotated[arguments.Texts, typer.Option("--output", "-o", metavar="NAME", help=_OUTPUT_HELP)] = None,
) -> None:
    """Write a CNTK model or graph JSON as ONNX or graph JSON that evaluates the same."""
    check_destination(out, [model])
    graph = load_model(model, local_settings())
    if graph.format == "onnx":
        remedy = "Every other command takes it as it is."
        raise gm.InputError(f"{model} is an ONNX model, which convert does not read. {remedy}")
    graph.save(out, outputs=outputs or None)
