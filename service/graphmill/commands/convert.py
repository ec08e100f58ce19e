"""`graphmill convert`."""

from pathlib import Path
from typing import Annotated

import typer

from graphmill.commands.arguments import ModelArgument, check_destination, load_model, local_settings
from graphmill_engine.support.errors import InputError


def convert(
    model: ModelArgument, out: Annotated[Path, typer.Argument(metavar="OUT", help="The graph JSON file to write.")]
) -> None:
    """Write a CNTK model as graph JSON that evaluates the same."""
    if out.suffix.lower() == ".onnx":
        raise InputError(f"convert writes graph JSON, not ONNX. Give a name such as {out.with_suffix('.json')}.")
    check_destination(out, [model])
    graph = load_model(model, local_settings())
    if graph.format == "onnx":
        raise InputError(
            f"{model} is an ONNX model, which graph JSON cannot hold. Every other command takes it as it is."
        )
    graph.save(out)
