"""The repositories that a server was started with.

A model's folder is read at the start and at each request to load it. What was read is kept in one scratch file, so all
the workers serve the same versions, whatever happens to the repository meanwhile.
"""

import logging
import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock
from pydantic import TypeAdapter

import graphmill_engine as gm
from graphmill.errors import ForbiddenError
from graphmill.models.repository import config as configs
from graphmill.models.repository import folders
from graphmill.models.repository.folders import ModelFolder
from graphmill.models.repository.versions import records_of
from graphmill.models.served import Served
from graphmill.store import Record, check_name

logger = logging.getLogger("graphmill")

_MODELS = TypeAdapter(dict[str, ModelFolder])


class Change(NamedTuple):
    """What a request to load a model would do."""

    models: dict[str, ModelFolder]
    records: list[Record]
    """Of that model, and of the others that it changes: its steps, and the ensembles of which it is one."""


class _State(NamedTuple):
    stamp: tuple[int, int] | None
    models: dict[str, ModelFolder]
    records: dict[str, Record]


class Repositories:
    """Safe to share between threads."""

    def __init__(self, served: Sequence[Served], scratch: Path, most_nesting: int) -> None:
        self._served = served
        self._file = str(scratch / "repositories.json")
        self._most_nesting = most_nesting
        self._state = _State(None, {}, {})

    def open(self, taken: Mapping[str, Served]) -> None:
        """Read every model. One process does this, before any worker starts. `taken` has the other served paths."""
        paths = {name: served.path for name, served in taken.items()}
        models = {}
        for served in self._served:
            for name, path in folders.model_folders(served).items():
                if (other := paths.setdefault(name, path)) != path:
                    raise gm.InputError(f"Both {other} and {path} would be served as {name!r}. Rename one.")
                models[name] = _read(name, path)
        if self._served:
            self.commit(models)

    def find(self, name: str) -> Record | None:
        """This costs one `stat`, so every request can afford it."""
        return self._current().records.get(name) if self._served else None

    def names(self) -> list[str]:
        return list(self._state.records)

    def records(self) -> list[Record]:
        return list(self._current().records.values()) if self._served else []

    def newcomers(self) -> list[Record]:
        """The folders that have appeared since the start, and wait for a request to load them."""
        new = {name: path for name, path in self._on_disk().items() if not self.find(name)}
        models = {name: folders.unread(name, path).model_copy(update={"unloaded": True}) for name, path in new.items()}
        return list(records_of(models, self._most_nesting).values())

    def has_folder(self, name: str) -> bool:
        return name in self._on_disk()

    def check_writable(self, name: str) -> None:
        if self.find(name):
            raise ForbiddenError(
                f"The model {name!r} is in a repository, which graphmill only reads. "
                f"Change its folder, and POST /v2/repository/models/{name}/load."
            )

    def reread(self, name: str, config: str | None) -> Change:
        """A model as it lies now, with the steps that are not being served. `config` is JSON, in place of its own."""
        before, paths = self._current(), self._on_disk()
        if name not in paths:
            raise gm.ModelError(f"The folder of {name!r} has gone from its repository.")
        models = {name: _read(name, paths[name], None if config is None else configs.from_json(config))}
        pending, seen = [models[name]], {name}
        while pending:
            for step in {each["model_name"] for each in configs.steps(pending.pop().config)} & paths.keys() - seen:
                known = before.models.get(step)
                if not known or known.unloaded or any(version.problem for version in known.versions):
                    known = models[step] = _read(step, paths[step])
                seen.add(step)
                pending.append(known)
        after = records_of(before.models | models, self._most_nesting)
        others = [record for key, record in after.items() if key != name and record != before.records.get(key)]
        return Change(models, [after[name], *(record for record in others if not record.unloaded)])

    def unload(self, name: str) -> None:
        with FileLock(self._file + ".lock"):
            models = self._current().models
            self._write(models | {name: models[name].model_copy(update={"unloaded": True})})

    def commit(self, models: dict[str, ModelFolder]) -> None:
        with FileLock(self._file + ".lock"):
            self._write(self._current().models | models)

    def _on_disk(self) -> dict[str, Path]:
        return {name: path for served in self._served for name, path in folders.model_folders(served).items()}

    def _write(self, models: dict[str, ModelFolder]) -> None:
        partial = Path(self._file + ".partial")
        partial.write_bytes(_MODELS.dump_json(models))
        # Readers know the file by its time, and the file system's own clock is too coarse for that.
        os.utime(partial, ns=(time.time_ns(),) * 2)
        partial.replace(self._file)

    def _current(self) -> _State:
        state = self._state
        try:
            status = os.stat(self._file)
        except FileNotFoundError:
            return state
        if (stamp := (status.st_mtime_ns, status.st_ino)) != state.stamp:
            models = _MODELS.validate_json(Path(self._file).read_bytes())
            state = self._state = _State(stamp, models, records_of(models, self._most_nesting))
        return state


def _read(name: str, path: Path, config: configs.Config | None = None) -> ModelFolder:
    try:
        check_name(name)
    except gm.InputError as error:
        return folders.unread(name, path, str(error))
    model = folders.read(name, path, config)
    if ignored := configs.ignored(model.config, name):
        logger.warning("Ignoring %s in the configuration of %r.", ", ".join(ignored), name)
    return model
