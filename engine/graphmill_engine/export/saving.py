"""`graph.save`, which writes ONNX if the file's name asks for that."""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from graphmill_engine.export.choosing import without_losses
from graphmill_engine.formats import saving
from graphmill_engine.graph.graph import Graph
from graphmill_engine.graph.wildcards import find_outputs
from graphmill_engine.runtime.request import as_strings
from graphmill_engine.support.errors import InputError, UnsupportedError, listing
from graphmill_engine.support.files import replacing


def save(graph: Graph, path: str | os.PathLike[str], outputs: Sequence[str] | None = None) -> None:
    texts = as_strings(outputs)
    if Path(path).suffix.lower() == ".onnx":
        _save_onnx(graph, Path(path), texts)
    elif texts is None:
        saving.save(graph, path)
    else:
        raise InputError(f"Outputs can be chosen only for an .onnx file, but the name is {Path(path).name!r}.")


def _save_onnx(graph: Graph, path: Path, texts: Sequence[str] | None) -> None:
    # The onnx package is slow to import.
    from graphmill_engine.export.checking import check
    from graphmill_engine.export.model import export

    if graph.format == "onnx":
        raise UnsupportedError("The model is ONNX already, and the export is for CNTK models and graph JSON.")
    wanted = without_losses(graph) if texts is None else list(dict.fromkeys(find_outputs(graph, texts).values()))
    if not wanted:
        raise InputError("An ONNX model needs at least one output, but none was chosen.")
    exported = export(graph, wanted)
    content = exported.model.SerializeToString()
    verdict = check(graph, exported, content)
    _write(content, path)
    if texts is None and (losses := [graph.key(x) for x in graph.outputs if x not in wanted]):
        labels = [key for key in map(graph.key, graph.inputs) if key not in exported.inputs]
        also = f", and the labels {listing(labels)}" if labels else ""
        print(f"Left out the losses {listing(losses)}{also}. To keep them, name the outputs.")
    ports = exported.model.graph
    print(f"Inputs: {listing(x.name for x in ports.input)}. Outputs: {listing(x.name for x in ports.output)}.")
    print(verdict)


def _write(content: bytes, path: Path) -> None:
    target = Path(os.path.realpath(path))
    try:
        with replacing(target) as partial:
            partial.touch()
            if target.exists():
                shutil.copymode(target, partial)
            partial.write_bytes(content)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
