"""The files and folders that the server was started with, which are read where they lie."""

import re
from dataclasses import dataclass
from pathlib import Path

import graphmill_engine as gm
from graphmill.store import file_digest
from graphmill_engine.hosting import Folder, model_file


@dataclass(frozen=True)
class Served:
    name: str
    path: Path

    @classmethod
    def parse(cls, argument: Path) -> "Served":
        """`PATH`, or `NAME=PATH` where no file has that very name."""
        named = re.fullmatch(r"([^/\\=]+)=(.+)", str(argument))
        if named and not argument.exists():
            return cls(named[1], Path(named[2]))
        return cls(served_name(argument), argument)

    def file(self) -> Path:
        """The model's own file. Its digest is the version's."""
        folder = Folder.at(self.path)
        try:
            return folder.file(model_file(folder))
        except gm.ModelError as error:
            raise gm.ModelError(f"{self.path}: {error}") from None

    def digest(self) -> str:
        return file_digest(self.file())

    def has(self, digest: str) -> bool:
        """Whether the model's file is still there, and has this digest."""
        try:
            return self.digest() == digest
        except (FileNotFoundError, gm.ModelError):
            return False


def served_name(path: Path) -> str:
    """A file's stem or a folder's name, with an underscore for each character that a model's name cannot have."""
    name = path.absolute().name if path.is_dir() else path.stem
    return re.sub(r"[^A-Za-z0-9_.-]|^[.-]", "_", name)[:128]
