"""`graphmill convert`."""

from pathlib import Path
from typing import Annotated

import typer

import graphmill_engine as gm
from graphmill.commands.run import ModelArgument, local_settings
from graphmill_engine.errors import InputError


def convert(
    model: ModelArgument, out: Annotated[Path, typer.Argument(help="The graph JSON file to write.", show_default=False)]
) -> None:
    """Write a CNTK model as graph JSON that evaluates the same."""
    if out.exists() and out.samefile(model):
        raise InputError(f"{out} is the model itself. Give another file to write.")
    gm.load(model, limits=local_settings().limits).save(out)
