"""A model's files by their relative names, wherever each of them lies."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from graphmill_engine.support.errors import ModelError, listing

MOST_FILES = 10_000
_LITTER = ("__MACOSX", ".DS_Store", ".git", ".cache")


def is_litter(name: str) -> bool:
    """Whether macOS, git, a downloader or Kubernetes left this in a model's folder."""
    return any(part in _LITTER or part.startswith(("._", "..")) for part in name.split("/"))


@dataclass(frozen=True, eq=False)
class Folder:
    """Formats reach every file through this, so a model loads the same from a directory and from a store's blobs.

    A name has `/` between its parts on every system.
    """

    files: Path | Mapping[str, Path]
    """A directory, or the place of each file."""
    main: str | None = None
    """The model file, if it is known. Otherwise the content decides."""
    opened: dict[str, Path] = field(default_factory=dict)
    """Every file that a model has used so far, which is what a copy of the model needs."""
    _prefix: str = ""

    @classmethod
    def at(cls, path: Path) -> Folder:
        """A directory, or the one in which a model file lies."""
        return cls(path) if path.is_dir() else cls(path.parent, path.name)

    def inside(self, name: str) -> Folder:
        """A subfolder, which may be empty."""
        return replace(self, main=None, _prefix=f"{self._prefix}{name}/") if name else self

    def listed(self) -> dict[str, Path]:
        """Every file at any depth, in order. Looking at one from here does not count as using it."""
        if not isinstance(self.files, Path):
            names = sorted(name for name in self.files if name.startswith(self._prefix))
            return {name.removeprefix(self._prefix): self.files[name] for name in names}
        root, found = self.files / self._prefix, dict[str, Path]()
        for parent, folders, files in os.walk(root):
            folders[:] = [folder for folder in folders if not is_litter(folder)]
            paths = [Path(parent, file) for file in files if not is_litter(file)]
            found |= {path.relative_to(root).as_posix(): path for path in paths if path.is_file()}
            if len(found) > MOST_FILES:
                raise ModelError(f"The folder {str(root)[:200]!r} has over {MOST_FILES:,} files, so it is no model.")
        return dict(sorted(found.items()))

    def file(self, name: str) -> Path:
        """A file that the user or a format's own rules chose. On disk it may be a link to anywhere."""
        whole_name = posixpath.normpath(self._prefix + name)
        if isinstance(self.files, Path):
            path = self.files / whole_name
        elif (found := self.files.get(whole_name)) is not None:
            path = found
        elif len(self.files) == 1:
            raise FileNotFoundError(0, "the model came alone. Send its whole folder, as a zip or tar archive")
        else:
            raise FileNotFoundError(0, f"the folder has only {listing(self.listed())}")
        self.opened[whole_name] = path
        return path

    def by_base_name(self, base_name: str) -> Path | None:
        """The file of this name that lies directly in the folder, or else the only one in its subfolders."""
        if isinstance(self.files, Path) and os.path.isfile(self.files / self._prefix / base_name):
            names = [base_name]
        else:
            try:
                names = [name for name in self.listed() if posixpath.basename(name) == base_name] if base_name else []
            except ModelError:  # A model's file may lie among any number of others.
                names = []
        names = [base_name] if base_name in names else names
        return self.file(names[0]) if len(names) == 1 and self.holds(names[0]) else None

    def holds(self, name: str) -> bool:
        """Whether a path that is written in a model stays inside the folder. Ask before giving one to `file`."""
        if not isinstance(self.files, Path):
            return not posixpath.isabs(name) and posixpath.normpath(name).split("/")[0] != ".."
        root = self.files / self._prefix
        return Path(os.path.realpath(root / name)).is_relative_to(os.path.realpath(root))
