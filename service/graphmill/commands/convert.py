"""`graphmill convert`: a CNTK model in, graph JSON out."""

from pathlib import Path
from typing import Annotated

import typer

import graphmill_engine as gm
from graphmill.commands import arguments
from graphmill.commands.shared import check_destination, load_model, local_settings


def convert(
    model: arguments.Model, out: Annotated[Path, typer.Argument(metavar="OUT", help="The graph JSON file to write.")]
) -> None:
    """Write a CNTK model as graph JSON that evaluates the same."""
    if out.suffix.lower() == ".onnx":
        raise gm.InputError(f"convert writes graph JSON, not ONNX. Give a name such as {out.with_suffix('.json')}.")
    check_destination(out, [model])
    graph = load_model(model, local_settings())
    if graph.format == "onnx":
        remedy = "Every other command takes it as it is."
        raise gm.InputError(f"{model} is an ONNX model, which graph JSON cannot hold. {remedy}")
    graph.save(out)
