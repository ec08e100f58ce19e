"""Opening a model, whatever its format."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from graphmill_engine.errors import ModelError
from graphmill_engine.graph.graph import Graph
from graphmill_engine.limits import Limits


def load(source: str | os.PathLike[str] | bytes | Mapping[str, Any], *, limits: Limits | None = None) -> Graph:
    """Open a CNTK model, an ONNX model or graph JSON, from a path, from bytes or from parsed JSON.

    The content decides the format, never the file's name.
    """
    limits = limits or Limits()
    path = None
    if isinstance(source, str | os.PathLike):
        path = Path(source)
        try:
            source = path.read_bytes()
        except (OSError, ValueError) as error:
            raise ModelError(f"Cannot read {str(path)[:200]!r}: {getattr(error, 'strerror', error)}.") from None
    raise ModelError("Expected a CNTK model, an ONNX model or graph JSON, but the content is none of these.")
