"""`graphmill run`: one evaluation, without a server."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Option

import graphmill_engine as gm
from graphmill.commands import arguments
from graphmill.commands.inputs import named_values, read_content, read_inputs
from graphmill.commands.shared import check_destination, load_model, local_settings
from graphmill.errors import MalformedError
from graphmill.wire import evaluation

_REQUEST_HELP = "A request as for /v1, in a JSON file or as JSON itself: reductions, gradients, options."


def run(
    model: arguments.Model,
    inputs: arguments.Inputs = None,
    lengths: arguments.Lengths = None,
    outputs: arguments.Outputs = None,
    request: Annotated[
        str, Option("--request", "-r", metavar="REQUEST", help=_REQUEST_HELP, show_default=False)
    ] = "{}",
    save: Annotated[Path | None, Option(metavar="FILE", help="Write the reply to a .json or .npz file.")] = None,
    device: arguments.Device = None,
    threads: arguments.Threads = None,
    precision: arguments.Precision = None,
) -> None:
    """Evaluate a model once, and print the reply as JSON."""
    settings = local_settings(device=device, threads=threads, precision=precision)
    graph = load_model(model, settings)
    if save:
        if save.suffix.lower() not in (".json", ".npz"):
            raise gm.InputError(f"--save should name a .json or .npz file, but is {str(save)!r}.")
        values_given = named_values([*(inputs or ()), *(lengths or ())], graph)
        check_destination(save, [model, request, *(text for _, text in values_given)])
    try:
        parsed = evaluation.parse(read_content(request, "--request"), b"", settings.limits, inline=False)
    except (MalformedError, gm.LimitError) as error:
        raise gm.InputError(f"--request: {error}") from None
    asked = evaluation.decode(parsed, graph, settings.options)
    asked.inputs = read_inputs(graph, inputs, lengths, settings, asked.inputs)
    asked.outputs = outputs or asked.outputs
    asked.cancellation = gm.Cancellation(parsed.document.timeout)

    with gm.Pool(settings.device, threads=settings.threads, limits=settings.limits) as pool:
        result = pool.evaluate(pool.add(graph, name=model.stem), asked, device=parsed.document.device).result
    if save and save.suffix.lower() == ".npz":
        save.write_bytes(evaluation.encode_npz(result))
    elif save:
        save.write_bytes(evaluation.encode_json(result) + b"\n")
    else:
        sys.stdout.buffer.write(evaluation.encode_json(result) + b"\n")
