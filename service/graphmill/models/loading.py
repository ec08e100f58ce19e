"""From a stored version, an upload or a served path to a graph, together with the models that it calls.

Graphs are shared for as long as anything uses them. So a model and all its callers have one copy of its weights.
"""

import threading
import weakref
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import orjson

import graphmill_engine as gm
from graphmill.contents import Binding, Content, Manifest
from graphmill.errors import StoreError
from graphmill.models import archives
from graphmill.settings import Settings
from graphmill.store import Blob, Store, Upload
from graphmill_engine.hosting import Folder

_ONLY_FILE = "model"
"""The name in its manifest of a model that was uploaded as one file."""


@dataclass(frozen=True)
class Loaded:
    graph: gm.Graph
    keep: Callable[[Upload], Content]
    """Puts into an upload whatever the store lacks of this model, and says what the model consists of."""


FindModel = Callable[[str, int | None], Loaded]


@dataclass
class _Calls:
    """The models that one graph has asked for."""

    find_model: FindModel
    found: dict[tuple[str, int | None], Callable[[Upload], Content]] = field(default_factory=dict)

    def __call__(self, name: str, number: int | None) -> gm.Graph:
        loaded = self.find_model(name, number)
        self.found[name, number] = loaded.keep
        return loaded.graph


class Loader:
    """Safe to share between threads."""

    def __init__(self, settings: Settings, store: Store) -> None:
        self._settings = settings
        self._store = store
        self._graphs: weakref.WeakValueDictionary[Hashable, gm.Graph] = weakref.WeakValueDictionary()
        self._keepers: dict[Path, Callable[[Upload], Content]] = {}
        self._shared_keepers: weakref.WeakKeyDictionary[gm.Graph, Callable[[Upload], Content]] = (
            weakref.WeakKeyDictionary()
        )
        self._loading: weakref.WeakValueDictionary[str, threading.RLock] = weakref.WeakValueDictionary()
        self._lock = threading.Lock()

    def stored(self, content: Content) -> Loaded:
        # Contents form no circle, so neither do the threads that wait here for each other.
        with self._lock:
            loading = self._loading.setdefault(content.root, threading.RLock())
        with loading:
            graph = self._graphs.get(content.root) or self.share(content, self._read(content))
        return Loaded(graph, lambda _: Content(sha256=content.sha256, size=content.size, manifest=content.manifest))

    def served(self, path: Path, digest: str, find_model: FindModel) -> Loaded:
        """A file or folder on the server's disk, whose model file has this digest."""
        if (graph := self._graphs.get((path, digest))) is None:
            folder, calls = Folder.at(path), _Calls(find_model)
            graph = self._graphs[path, digest] = gm.load(folder, limits=self._settings.limits, models=calls)
            self._keepers[path] = _copier(folder, calls.found)
            if folder.main and len(folder.opened) == 1 and not calls.found:
                self._graphs.setdefault(digest, graph)
        return Loaded(graph, self._keepers[path])

    def composed(self, document: Mapping[str, Any], find_model: FindModel) -> Loaded:
        """Graph JSON that the server wrote itself."""
        calls = _Calls(find_model)
        graph = gm.load(document, limits=self._settings.limits, models=calls)
        text, found = orjson.dumps(document), calls.found
        return Loaded(graph, lambda upload: _content(upload, {_ONLY_FILE: upload.keep_bytes(text)}, _ONLY_FILE, found))

    def shared(self, key: str, load: Callable[[], Loaded]) -> Loaded:
        """What `load` gave for this key before, if something still uses it."""
        if (graph := self._graphs.get(key)) is None:
            loaded = load()
            self._shared_keepers[loaded.graph] = loaded.keep
            graph = self._graphs[key] = loaded.graph
        return Loaded(graph, self._shared_keepers[graph])

    def uploaded(self, upload: Upload, find_model: FindModel) -> tuple[gm.Graph, Content]:
        """The upload is a model file or an archive, unless it has `files` already."""
        files: Mapping[str, Blob] | Blob = upload.files or upload.body
        if not upload.files and archives.is_packed(upload.path):
            files = archives.unpack(upload.path, self._settings.max_upload_size, upload.keep)
        named, main = ({_ONLY_FILE: files}, _ONLY_FILE) if isinstance(files, Blob) else (files, None)
        folder, calls = Folder({name: blob.path for name, blob in named.items()}, main), _Calls(find_model)
        graph = gm.load(folder, limits=self._settings.limits, models=calls)
        return graph, _content(upload, named, main, calls.found)

    def share(self, content: Content, graph: gm.Graph) -> gm.Graph:
        """Offer the graph of a stored content to those who call it."""
        self._graphs[content.root] = graph
        return graph

    def _read(self, content: Content) -> gm.Graph:
        alone = Manifest(files={_ONLY_FILE: content.sha256}, main=_ONLY_FILE)
        manifest = self._store.manifest(content.manifest) if content.manifest else alone
        bound = {(binding.model, binding.version): binding.content for binding in manifest.calls}

        def find_bound(name: str, number: int | None) -> gm.Graph:
            if (name, number) not in bound:
                raise StoreError(f"The stored graph calls {name!r}, but was not bound to it. Upload it again.")
            return self.stored(bound[name, number]).graph

        files = {name: self._store.checked_path(digest) for name, digest in manifest.files.items()}
        return gm.load(Folder(files, manifest.main), limits=self._settings.limits, models=find_bound)


Keepers = Mapping[tuple[str, int | None], Callable[[Upload], Content]]


def _content(upload: Upload, files: Mapping[str, Blob], main: str | None, calls: Keepers) -> Content:
    size = sum(blob.size for blob in files.values())
    if main and len(files) == 1 and not calls:
        return Content(sha256=files[main].sha256, size=size)
    manifest = Manifest(
        files={name: files[name].sha256 for name in sorted(files)},
        main=main,
        calls=tuple(
            Binding(model=name, version=number, content=keep(upload)) for (name, number), keep in calls.items()
        ),
    )
    text = manifest.model_dump_json(exclude_none=True).encode()
    digest = upload.keep_bytes(text).sha256
    return Content(sha256=files[main].sha256 if main else digest, size=size, manifest=digest)


def _copier(folder: Folder, calls: Keepers) -> Callable[[Upload], Content]:
    """Copies the files that a model was just loaded from, as long as they are unchanged."""
    stamps = {name: _stamp(path) for name, path in folder.opened.items()}

    def keep(upload: Upload) -> Content:
        files = {}
        for name, path in folder.opened.items():
            try:
                with path.open("rb") as file:
                    files[name] = upload.keep(file)
            except OSError:
                pass
            if name not in files or _stamp(path) != stamps[name]:
                raise gm.InputError(f"The served file {name!r} has changed or gone since it was loaded.")
        return _content(upload, files, folder.main, calls)

    return keep


def _stamp(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size
