"""From the text of `--input` and `--lengths`, which is JSON or a file's name, to the values of a model's inputs."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

import graphmill_engine as gm
from graphmill.commands.arguments import Texts
from graphmill.errors import MalformedError
from graphmill.settings import Settings
from graphmill.wire import binary, json_text, strings, tensors
from graphmill_engine.hosting import STRING


def read_inputs(
    graph: gm.Graph, inputs: Texts, lengths: Texts, settings: Settings, others: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """The values that `--input` and `--lengths` give, on top of some others."""
    values = dict(others or {})
    for name, text in named_values(inputs, graph):
        values[name] = _read_value(text, graph.find(name), f"Input {name!r}", settings)
    for name, text in named_values(lengths, graph):
        if name not in values:
            raise gm.InputError(f"Input {name!r} has lengths, but no value.")
        counts = _read_value(text, None, f"The lengths of {name!r}", settings)
        values[name] = tensors.with_lengths(values[name], counts, f"Input {name!r}")
    return values


def made_up(variable: gm.Variable, program: gm.Program, batch: int, length: int) -> Any:
    """Normal numbers; ones for integers, which suits both token ids and masks; one-hot rows if it is sparse."""
    random, sample = np.random.default_rng(0), list(program.graph.example_shapes(batch, length).get(variable, ()))
    steps = 1 if program.accepts_plain_batch(variable) else length
    rows = [batch * steps] if variable.dynamic_axes else []
    data: Any
    if variable.sparse and rows:
        dimension = int(np.prod(sample))
        data = gm.Sparse.one_hot(random.integers(dimension, size=rows), dimension, dtype=variable.dtype)
    elif variable.dtype.kind == "O":
        data = np.full(rows + sample, "", object)
    elif variable.dtype.kind in "biu":
        data = np.ones(rows + sample, variable.dtype)
    else:
        data = random.standard_normal(rows + sample).astype(variable.dtype)
    return gm.Sequences(data, [steps] * batch) if tensors.is_sequence(variable) else data


def named_values(arguments: Texts, graph: gm.Graph) -> list[tuple[str, str]]:
    """Each argument as the name of an input, and JSON or a file's name."""
    pairs, inputs = [], tensors.main_inputs(graph)
    for argument in arguments or ():
        name, equals, value = argument.partition("=")
        if not equals and len(inputs) != 1:
            keys = ", ".join(repr(graph.key(variable)) for variable in graph.inputs[:20]) or "none"
            raise gm.InputError(f"{argument[:80]!r} needs NAME= before it. The model's inputs are: {keys}.")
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
        raise gm.InputError(f"{what} should be JSON or the name of a file, but is {text[:200]!r}: {reason}.") from None


def _read_value(text: str, variable: gm.Variable | None, what: str, settings: Settings) -> Any:
    content = read_content(text, what)
    if content.startswith(b"\x93NUMPY") or text.lower().endswith((".npy", ".npz")):
        return binary.read_npy(content, f"{what} ({text})")
    if variable and variable.dtype == STRING and not content.lstrip().startswith((b"[", b"{")):
        return strings.as_batch([memoryview(content)], variable)  # A picture, a sound or a text.
    try:
        value = json_text.loads(content, settings.max_nesting, what="It")
    except (MalformedError, gm.LimitError) as error:
        raise gm.InputError(f"{what} should be an .npy file or JSON. {error}") from None
    return tensors.decode_value(value, variable, what)
