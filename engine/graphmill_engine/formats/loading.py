"""Opening a model, whatever its format, from a file or a folder."""

import os
import posixpath
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from graphmill_engine.formats.cntk.model_file import read_model
from graphmill_engine.formats.cntk.protobuf import is_dictionary
from graphmill_engine.formats.cntk.v1.network import is_v1_model
from graphmill_engine.formats.cntk.v1.reading import read_v1_model
from graphmill_engine.formats.finding import model_file, start_of
from graphmill_engine.formats.huggingface.files import ModelFiles
from graphmill_engine.formats.huggingface.reading import read_folder
from graphmill_engine.formats.json.bundling import MODEL_NAME
from graphmill_engine.formats.json.calls import FindModel
from graphmill_engine.formats.json.reading import read_graph
from graphmill_engine.formats.json.text import looks_like_json
from graphmill_engine.formats.onnx.protobuf import is_onnx
from graphmill_engine.graph.graph import Graph
from graphmill_engine.support.bulk import bulk_work
from graphmill_engine.support.errors import ModelError, suggestion
from graphmill_engine.support.folders import Folder
from graphmill_engine.support.limits import Limits

CALLED_MODELS = "calls"
"""The subfolder, beside a graph, that has a folder for each model which comes with it."""


@bulk_work()
def load(
    source: str | os.PathLike[str] | bytes | Mapping[str, Any] | Folder,
    *,
    limits: Limits | None = None,
    models: Mapping[str, Graph] | FindModel | None = None,
) -> Graph:
    """Open a CNTK model, an ONNX model or graph JSON, from a file, a folder, bytes or parsed JSON.

    The content decides the format, never the file's name. `models` has those that graph JSON may call: by name, or as
    a function of the name and the version.
    """
    loading = _Loading(limits or Limits(), models or {})
    if not isinstance(source, str | os.PathLike | Folder):
        return loading.content(bytes(source) if isinstance(source, bytearray | memoryview) else source)
    try:
        return loading.files(source if isinstance(source, Folder) else Folder.at(Path(source)))
    except (OSError, ValueError) as error:
        if isinstance(error, ModelError):
            raise
        what = "the model's files" if isinstance(source, Folder) else repr(os.fspath(source)[:200])
        raise ModelError(f"Cannot read {what}: {getattr(error, 'strerror', error)}.") from None


@dataclass(frozen=True)
class _Loading:
    limits: Limits
    models: Mapping[str, Graph] | FindModel
    folder: Folder | None = None
    """The one in which the model's file lies, if it came from one."""
    depth: int = 0

    def files(self, folder: Folder) -> Graph:
        if files := ModelFiles.of(folder):
            return read_folder(files, self.limits, lambda path, beside: replace(self, folder=beside).onnx(path))
        name = model_file(folder)
        path, beside = folder.file(name), replace(self, folder=folder.inside(posixpath.dirname(name)))
        if path.is_file() and is_onnx(start_of(path)):
            return beside.onnx(path)
        return beside.content(path.read_bytes())

    def content(self, source: bytes | Mapping[str, Any]) -> Graph:
        content = source if isinstance(source, bytes) else b""
        if isinstance(source, Mapping) or looks_like_json(content):
            return read_graph(source, self.limits, self._called, self.folder)
        if is_v1_model(content):
            return read_v1_model(content, self.limits, self.folder)
        if is_onnx(content):
            return self.onnx(content)
        if is_dictionary(content):
            return read_model(content, self.limits, self.folder)
        found = "empty" if isinstance(source, bytes) and not source else "none of these"
        if content.startswith((b"PK\x03\x04", b"\x1f\x8b")) or content[257:262] == b"ustar":
            found += ". It is an archive: unpack it, or upload it as a stored model"
        raise ModelError(f"Expected a CNTK model, an ONNX model or graph JSON, but the content is {found}.")

    def onnx(self, source: bytes | Path) -> Graph:
        from graphmill_engine.formats.onnx.importer import load_onnx  # The onnx package is slow to import.

        return load_onnx(source, self.limits, self.folder)

    def _called(self, name: str, version: int | None) -> Graph:
        if (
            self.folder
            and MODEL_NAME.fullmatch(name)
            and (own := self.folder.inside(f"{CALLED_MODELS}/{name}")).listed()
        ):
            self.limits.check("nesting", self.depth + 1, "The depth of calls within calls")
            return replace(self, depth=self.depth + 1).files(own)
        if not isinstance(self.models, Mapping):
            return self.models(name, version)
        if name not in self.models:
            hint = suggestion(name, self.models) or " Give it in `models`, or upload the graph to a server that has it."
            raise ModelError(f"There is no model {name[:200]!r}.{hint}")
        if not isinstance(model := self.models[name], Graph):
            raise ModelError(f"Expected a Graph for the model {name!r}, but got {model!r:.80}. Open it with gm.load.")
        return model
