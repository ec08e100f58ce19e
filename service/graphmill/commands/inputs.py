"""`--input` and `--lengths`, which give `run` and `bench` their values."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import graphmill_engine as gm
from graphmill.commands.arguments import Texts
from graphmill.problems import Refusal
from graphmill.settings import Settings
from graphmill.wire import binary, json_text, tensors
from graphmill_engine.support.errors import InputError

InputsOption = Annotated[
    Texts,
    Option(
        "--input",
        "-i",
        metavar="NAME=VALUE",
        help="An .npy file, a JSON file or JSON itself. Repeats. NAME= may be left out if one input is required.",
    ),
]
LengthsOption = Annotated[
    Texts, Option("--lengths", "-l", metavar="NAME=VALUE", help="The lengths of an input's concatenated sequences.")
]


def read_inputs(
    graph: gm.Graph, inputs: Texts, lengths: Texts, settings: Settings, others: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """The values that `--input` and `--lengths` give, on top of some others."""
    values = dict(others or {})
    for name, text in named_values(inputs, graph):
        values[name] = _read_value(text, graph.find(name), f"Input {name!r}", settings)
    for name, text in named_values(lengths, graph):
        if name not in values:
            raise InputError(f"Input {name!r} has lengths, but no value.")
        counts = _read_value(text, None, f"The lengths of {name!r}", settings)
        values[name] = tensors.with_lengths(values[name], counts, f"Input {name!r}")
    return values


def named_values(arguments: Texts, graph: gm.Graph) -> list[tuple[str, str]]:
    """Each argument as the name of an input, and JSON or a file's name."""
    pairs, inputs = [], tensors.main_inputs(graph)
    for argument in arguments or ():
        name, equals, value = argument.partition("=")
        if not equals and len(inputs) != 1:
            keys = ", ".join(repr(graph.key(variable)) for variable in graph.inputs[:20]) or "none"
            raise InputError(f"{argument[:80]!r} needs NAME= before it. The model's inputs are: {keys}.")
        pairs.append((name, value) if equals else (graph.key(inputs[0]), argument))
    return pairs


def read_content(text: str, what: str) -> bytes:
    """The text itself if it looks like JSON, and else the file that it names."""
    if re.match(r"\s*([\[{]|(-?\d+(\.\d+)?([eE][-+]?\d+)?|true|false)\s*$)", text):
        return text.encode(errors="replace")
    try:
        return Path(text).expanduser().read_bytes()
    except OSError as error:
        reason = error.strerror if text else "It is empty"
        raise InputError(f"{what} should be JSON or the name of a file, but is {text[:200]!r}: {reason}.") from None


def _read_value(text: str, variable: gm.Variable | None, what: str, settings: Settings) -> Any:
    content = read_content(text, what)
    if content.startswith(b"\x93NUMPY") or text.lower().endswith((".npy", ".npz")):
        return binary.read_npy(content, f"{what} ({text})")
    try:
        return tensors.decode_value(json_text.loads(content, settings.max_nesting), variable, what)
    except Refusal as error:
        raise InputError(f"{what} should be an .npy file or JSON. {error.detail.replace('The body', 'It')}") from None
