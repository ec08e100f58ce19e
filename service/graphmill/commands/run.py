"""`graphmill run`: one evaluation, without a server."""

import dataclasses
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

import graphmill_engine as gm
from graphmill.commands.serve import read_settings
from graphmill.problems import Refusal
from graphmill.settings import Settings
from graphmill.wire import binary, evaluation, json_text, tensors
from graphmill_engine.errors import InputError
from graphmill_engine.pool import Pool

ModelArgument = Annotated[Path, typer.Argument(help="A CNTK, ONNX or graph JSON file.", show_default=False)]
InputsOption = Annotated[
    list[str] | None,
    typer.Option(
        "--input",
        "-i",
        metavar="NAME=VALUE",
        help="An .npy file, a JSON file or JSON itself. Repeats. NAME= may be left out if there is one input.",
    ),
]
LengthsOption = Annotated[
    list[str] | None,
    typer.Option("--lengths", "-l", metavar="NAME=VALUE", help="The lengths of an input's concatenated sequences."),
]
OutputsOption = Annotated[
    list[str] | None,
    typer.Option("--output", "-o", metavar="NAME", help="A node to evaluate. Repeats. By default the model's own."),
]


def run(
    model: ModelArgument,
    inputs: InputsOption = None,
    lengths: LengthsOption = None,
    outputs: OutputsOption = None,
    request: Annotated[
        Path | None,
        typer.Option("--request", "-r", help="A request as for /v1, in JSON: reductions, gradients, options."),
    ] = None,
    save: Annotated[Path | None, typer.Option(help="Write the reply to this file: binary if it ends in .npz.")] = None,
    device: Annotated[str | None, typer.Option(help="cpu, numpy, cuda:N or auto.")] = None,
    threads: Annotated[int | None, typer.Option(help="Cores to use.")] = None,
) -> None:
    """Evaluate a model once, and print the reply as JSON."""
    settings = local_settings(device=device, threads=threads)
    graph = gm.load(model, limits=settings.limits)
    try:
        parsed = evaluation.parse(request.read_bytes() if request else b"", b"", settings.limits, inline=False)
    except Refusal as error:
        raise InputError(f"{request}: {error}") from None
    asked = evaluation.decode(parsed, graph, settings.options)
    values = read_inputs(graph, inputs, lengths, settings, asked.inputs)
    asked = dataclasses.replace(asked, inputs=values, outputs=outputs or asked.outputs)
    asked.cancellation = gm.Cancellation(parsed.document.timeout)

    with Pool(settings.device, threads=settings.threads, limits=settings.limits) as pool:
        result = pool.evaluate(pool.add(graph, name=model.stem), asked, parsed.document.device).result
    if save and save.suffix.lower() == ".npz":
        save.write_bytes(evaluation.encode_npz(result))
    elif save:
        save.write_bytes(evaluation.encode_json(result) + b"\n")
    else:
        sys.stdout.buffer.write(evaluation.encode_json(result) + b"\n")


def local_settings(**flags: Any) -> Settings:
    """The settings for a command that does not listen, whatever address the environment gives a server."""
    return read_settings({"host": "127.0.0.1", **flags})


def read_inputs(
    graph: gm.Graph,
    inputs: list[str] | None,
    lengths: list[str] | None,
    settings: Settings,
    others: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """The values that `--input` and `--lengths` give, on top of some others."""
    values = dict(others or {})
    for name, text in _named(inputs, graph):
        values[name] = _read_value(text, graph.find(name), f"Input {name!r}", settings)
    for name, text in _named(lengths, graph):
        if name not in values:
            raise InputError(f"Input {name!r} has lengths, but no value.")
        counts = _read_value(text, None, f"The lengths of {name!r}", settings)
        values[name] = tensors.with_lengths(values[name], counts, f"Input {name!r}")
    return values


def _named(arguments: list[str] | None, graph: gm.Graph) -> list[tuple[str, str]]:
    pairs = []
    for argument in arguments or ():
        name, equals, value = argument.partition("=")
        if not equals and len(graph.inputs) != 1:
            raise InputError(f"The model has {len(graph.inputs)} inputs, so {argument[:80]!r} needs NAME= before it.")
        pairs.append((name, value) if equals else (graph.key(graph.inputs[0]), argument))
    return pairs


def _read_value(text: str, variable: gm.Variable | None, what: str, settings: Settings) -> Any:
    literal = text.lstrip().startswith(("[", "{")) or text.lstrip("-").replace(".", "", 1).isdigit()
    content = text.encode() if literal else Path(text).expanduser().read_bytes()
    if content.startswith(b"\x93NUMPY") or text.lower().endswith((".npy", ".npz")):
        return binary.read_npy(content, f"{what} ({text})")
    try:
        return tensors.decode_value(json_text.loads(content, settings.max_nesting), variable, what)
    except Refusal as error:
        raise InputError(f"{what} should be an .npy file or JSON. {error.detail.replace('The body', 'It')}") from None
