"""Opening a model, whatever its format."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from graphmill_engine.formats.cntk.model_file import read_model
from graphmill_engine.formats.cntk.protobuf import is_dictionary
from graphmill_engine.formats.cntk.v1.network import is_v1_model
from graphmill_engine.formats.cntk.v1.reading import read_v1_model
from graphmill_engine.formats.json.reading import read_graph
from graphmill_engine.formats.json.text import looks_like_json
from graphmill_engine.formats.onnx.protobuf import is_onnx
from graphmill_engine.graph.graph import Graph
from graphmill_engine.support.bulk import bulk_work
from graphmill_engine.support.errors import ModelError
from graphmill_engine.support.limits import Limits


@bulk_work()
def load(source: str | os.PathLike[str] | bytes | Mapping[str, Any], *, limits: Limits | None = None) -> Graph:
    """Open a CNTK model, an ONNX model or graph JSON, from a path, from bytes or from parsed JSON.

    The content decides the format, never the file's name.
    """
    limits = limits or Limits()
    path = None
    if isinstance(source, str | os.PathLike):
        path = Path(source)
        try:
            if path.is_file() and is_onnx(_start_of(path)):
                return _load_onnx(path, limits, path)
            source = path.read_bytes()
        except (OSError, ValueError) as error:
            raise ModelError(f"Cannot read {str(path)[:200]!r}: {getattr(error, 'strerror', error)}.") from None
    if isinstance(source, bytearray | memoryview):
        source = bytes(source)
    content = source if isinstance(source, bytes) else b""
    if isinstance(source, Mapping) or looks_like_json(content):
        return read_graph(source, limits)
    if is_v1_model(content):
        return read_v1_model(content, limits)
    if is_onnx(content):
        return _load_onnx(content, limits, path)
    if is_dictionary(content):
        return read_model(content, limits)
    found = "empty" if isinstance(source, bytes) and not source else "none of these"
    raise ModelError(f"Expected a CNTK model, an ONNX model or graph JSON, but the content is {found}.")


def _start_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(1 << 16)


def _load_onnx(source: bytes | Path, limits: Limits, path: Path | None) -> Graph:
    from graphmill_engine.formats.onnx.importer import load_onnx  # The onnx package is slow to import.

    return load_onnx(source, limits, path and path.parent)
