"""Which file of a folder is the model."""

import json
from collections import defaultdict
from pathlib import Path

from graphmill_engine.formats.cntk.protobuf import is_dictionary
from graphmill_engine.formats.cntk.v1.network import is_v1_model
from graphmill_engine.formats.huggingface.files import ModelFiles
from graphmill_engine.formats.json.text import looks_like_json
from graphmill_engine.formats.onnx.protobuf import is_onnx
from graphmill_engine.support.errors import ModelError, listing
from graphmill_engine.support.folders import Folder

_RAW_SUFFIXES = (".data", ".onnx_data", ".bin", ".weights")


def model_file(folder: Folder) -> str:
    """The name of the one model among the files that lie least deep."""
    if folder.main:
        return folder.main
    if exported := ModelFiles.of(folder):
        return exported.main_file()
    files = folder.listed()
    levels: defaultdict[int, list[str]] = defaultdict(list)
    for name in files:
        levels[name.count("/")].append(name)
    for depth in sorted(levels):
        found = [name for name in levels[depth] if _is_model(files[name])]
        # Raw weights can start with any bytes at all.
        found = [name for name in found if not name.endswith(_RAW_SUFFIXES)] or found
        if len(found) > 1:
            raise ModelError(f"Expected one model in the folder, but it has {listing(found)}. Keep or name just one.")
        if found:
            return found[0]
    raise ModelError(f"The folder has no CNTK model, ONNX model or graph JSON. Its files are {listing(files)}.")


def start_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(1 << 16)


def _is_model(path: Path) -> bool:
    start = start_of(path)
    if looks_like_json(start):
        return _is_graph(path, start.decode(json.detect_encoding(start), "replace"))
    return is_v1_model(start) or is_onnx(start) or is_dictionary(start)


def _is_graph(path: Path, start: str) -> bool:
    """Configurations and vocabularies are JSON too. A broken graph counts, so that its error says what is wrong."""
    if "\0" in start or not start.lstrip().startswith("{") or '"' not in start:
        return False
    try:
        document = json.loads(path.read_bytes())
    except (ValueError, RecursionError):
        return '"version"' in start and '"inputs"' in start
    return "version" in document and isinstance(document.get("outputs"), list)
