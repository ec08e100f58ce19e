"""`graphmill inspect`: what a model takes and gives, and a request to paste."""

import json
import math
import shlex
import shutil
import sys
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

import graphmill_engine as gm
from graphmill.commands import arguments
from graphmill.commands.shared import load_model, local_settings, printable
from graphmill.console.drawing import Drawing
from graphmill.models.served import served_name
from graphmill.wire import schemas
from graphmill.wire.description import describe_graph, describe_variable, node_outputs
from graphmill.wire.tensors import is_optional, is_sequence

_MOST_NODES = 40
_STEPS = 3
_MOST_NUMBERS_IN_JSON = 64


def inspect(
    model: arguments.Model,
    everything: Annotated[bool, typer.Option("--all", help="List every node, and the parameters.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the description as JSON.")] = False,
    as_svg: Annotated[bool, typer.Option("--svg", help="Print a drawing as SVG. --all unfolds its groups.")] = False,
) -> None:
    """Show a model's inputs, outputs and nodes, and a request to paste."""
    if as_json and as_svg:
        raise gm.InputError("Give --json or --svg, not both.")
    graph = load_model(model, local_settings())
    if as_svg:
        typer.echo(Drawing(graph, range(sys.maxsize) if everything else None).svg(), nl=False)
        return
    details = describe_graph(graph, nodes=as_json)
    if as_json:
        details["parameterCount"] = details.pop("parameter_count")
        print(json.dumps(details, default=lambda variable: variable.model_dump(by_alias=True), indent=2))
        return
    console = Console(highlight=False, width=None if Console().is_terminal else 400)
    counts = f"{len(graph.functions):,} nodes, {details['parameter_count']:,} parameters"
    print(f"{printable(model.name)}: {graph.format}, {counts}")
    _print_table(console, "Inputs", details["inputs"])
    _print_table(console, "Outputs", details["outputs"])
    own = set(graph.outputs)
    nodes = [each for each in node_outputs(graph) if everything or (each.name and each not in own)]
    shown = nodes if everything else nodes[:_MOST_NODES]
    _print_table(console, "Nodes" if everything else "Named nodes", [describe_variable(graph, each) for each in shown])
    if len(shown) < len(nodes):
        print(f"  and {len(nodes) - len(shown):,} more, which --all lists")
    if everything:
        _print_table(console, "Parameters", details["parameters"])
    print(f"\nA request, after `graphmill serve {printable(shlex.quote(str(model)))}`")
    print("".join(f"  {printable(line)}\n" for line in example_commands(graph, model)), end="")


def example_commands(graph: gm.Graph, model: Path) -> list[str]:
    """Shell commands that send the model one sample of zeros: as JSON if that is short, and else as .npy files."""
    values: dict[str, Any] = {}
    lines, parts = [], []
    pictures = [function.operands[0] for function in graph.functions if function.op == "DecodePicture"]
    for index, variable in enumerate(each for each in graph.inputs if not is_optional(each)):
        sequence = is_sequence(variable) and not _takes_plain_batches(graph, variable)
        key, shape = graph.key(variable), _example_shape(graph, variable, sequence)
        dtype = variable.dtype
        if variable in pictures:
            parts.append(f"-F {shlex.quote(f'inputs/{key}=@picture.jpg')}")
        elif variable.sparse and variable.dynamic_axes:
            values[key] = {"indices": [0] * _STEPS, "lengths": [_STEPS]} if sequence else {"indices": [0]}
        elif math.prod(shape) <= _MOST_NUMBERS_IN_JSON:
            values[key] = np.full(shape, {"b": False, "O": "text"}.get(dtype.kind, 0)).tolist()
        else:
            name = {"V": "float32", "O": "str"}.get(dtype.kind, dtype.name)
            code = f"import numpy; numpy.save('input{index}.npy', numpy.zeros({shape}, '{name}'))"
            lines.append(f'{_python()} -c "{code}"')
            parts.append(f"-F {shlex.quote(f'inputs/{key}=@input{index}.npy')}")
    document = json.dumps({"inputs": values})
    if not parts:
        parts = [f"-d {shlex.quote(document)}"]
    elif values:
        parts.append(f"--form-string {shlex.quote(f'request={document}')}")
    return [*lines, f"curl http://127.0.0.1:8000/v1/models/{served_name(model)}/evaluate {' '.join(parts)}"]


def _takes_plain_batches(graph: gm.Graph, variable: gm.Variable) -> bool:
    try:
        return gm.compile(graph, "numpy").accepts_plain_batch(variable)
    except gm.UnsupportedError:
        return False


def _example_shape(graph: gm.Graph, variable: gm.Variable, sequence: bool) -> tuple[int, ...]:
    # A free size that is not the batch's is often an image's, which must survive several poolings.
    has_images = any(len(other.shape or ()) > 2 for other in graph.inputs)
    sizes = graph.example_shapes(size=64 if has_images else 1).get(variable, (1,))
    return (*[1] * bool(variable.dynamic_axes), *[_STEPS] * sequence, *sizes)


def _print_table(console: Console, title: str, variables: list[schemas.Variable]) -> None:
    if not variables:
        return
    table = Table(box=None, padding=(0, 0, 0, 2), header_style="dim")
    rows = [_cells(variable) for variable in variables]
    headings = [heading for heading in rows[0] if any(row[heading] for row in rows)]
    for heading in headings:
        table.add_column(heading, overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(row[heading])) for heading in headings))
    console.print(f"\n{title}", style="bold")
    with console.capture() as captured:
        console.print(table)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


def _cells(variable: schemas.Variable) -> dict[str, str]:
    sizes = ", ".join("?" if size is None else str(size) for size in variable.shape or ())
    return {
        "name": variable.key if variable.name in ("", variable.key) else f"{variable.key} ({variable.name})",
        "dtype": f"{variable.dtype}{' sparse' * variable.sparse}",
        "shape": "?" if variable.shape is None else f"[{sizes}]",
        "dynamic axes": ", ".join(variable.dynamic_axes),
        "optional": "yes" * variable.optional,
        "op": variable.op or "",
    }


def _python() -> str:
    """A command for this Python, which has numpy where the one on the path may not."""
    on_path = shutil.which("python")
    return "python" if on_path and Path(on_path).parent == Path(sys.executable).parent else shlex.quote(sys.executable)
