"""Saving a graph: as graph JSON, or as a folder that also holds the models which it calls."""

import os
import secrets
import shutil
from pathlib import Path

from graphmill_engine.formats.json.bundling import bundle, needs_other_models, only_foreign_model
from graphmill_engine.formats.json.writing import save_document
from graphmill_engine.formats.loading import CALLED_MODELS, load
from graphmill_engine.graph.graph import Graph
from graphmill_engine.support.errors import ModelError, UnsupportedError
from graphmill_engine.support.files import sync_folder, sync_tree

_DOCUMENT = "graph.json"


def save(graph: Graph, path: str | os.PathLike[str]) -> None:
    if not needs_other_models(graph) or Path(path).suffix.lower() == ".json":
        return save_document(bundle(graph, as_folder=False), path)
    target = Path(os.path.realpath(path))
    if target.exists() and not (target.is_dir() and set(os.listdir(target)) <= {_DOCUMENT, CALLED_MODELS}):
        raise FileExistsError(f"The graph is saved as a folder, but {os.fspath(path)!r} is already something else.")
    partial, old = (target.with_name(f".{secrets.token_hex(8)}.partial") for _ in range(2))
    try:
        _write_folder(graph, partial)
        try:
            load(partial)
        except ModelError as error:
            raise UnsupportedError(f"The graph was not saved, since it would not load again. {error}") from None
        sync_tree(partial)
        _exchange(partial, target, old)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    shutil.rmtree(old, ignore_errors=True)


def _write_folder(graph: Graph, folder: Path) -> None:
    folder.mkdir()
    bundled = bundle(graph, as_folder=True)
    save_document(bundled, folder / _DOCUMENT)
    for name, model in bundled.models.items():
        place = folder / CALLED_MODELS / name
        place.parent.mkdir(exist_ok=True)
        if write_model := only_foreign_model(model) if isinstance(model, Graph) else model:
            place.mkdir()
            write_model(place)
        elif isinstance(model, Graph):
            _write_folder(model, place)


def _exchange(new: Path, target: Path, old: Path) -> None:
    """No system call replaces a folder that has files, so that one steps aside first."""
    if target.exists():
        target.rename(old)
    try:
        new.rename(target)
    except OSError:
        if old.exists():
            old.rename(target)
        raise
    sync_folder(target.parent)
