"""The `graphmill` program: its commands, and how an error ends it."""

import sys
from importlib.metadata import version as installed_version
from typing import Annotated

import typer

import graphmill_engine as gm
from graphmill.commands import bench, check, convert, evaluate, inspect, managing, run, serve
from graphmill.commands.shared import printable

# Plain help, since the framed kind cuts long flags short.
app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
app.command("serve")(serve.serve)
app.command("run")(run.run)
app.command("eval")(evaluate.evaluate)
app.command("inspect")(inspect.inspect)
app.command("bench")(bench.bench)
app.command("check")(check.check)
app.command("convert")(convert.convert)
app.command("upload")(managing.upload)
app.command("list")(managing.list_models)
app.command("promote")(managing.promote)
app.command("remove")(managing.remove)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"graphmill {installed_version('graphmill')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Evaluate CNTK, ONNX and JSON tensor graphs, over HTTP or from files."""


def main() -> None:
    """Bad input ends in one line on standard error, and exit status 1."""
    try:
        app(prog_name="graphmill")
    except gm.GraphmillError as error:
        sys.exit(printable(f"graphmill: {error}"))
    except OSError as error:
        sys.exit(f"graphmill: {error.filename}: {error.strerror}." if error.filename else f"graphmill: {error}")
