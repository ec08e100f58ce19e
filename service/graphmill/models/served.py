"""The files and folders that the server was started with, which are read where they lie."""

import logging
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import graphmill_engine as gm
from graphmill.settings import spelled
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


def wait_for(arguments: Sequence[Path], seconds: float) -> None:
    """Until each path is a file, or a folder with something in it. Another container may still be mounting them."""
    deadline, announced = time.monotonic() + seconds, False
    while missing := [path for argument in arguments if not _has_appeared(path := Served.parse(argument).path)]:
        if time.monotonic() >= deadline:
            detail = f"{missing[0]} is still missing or empty after {seconds:g} s."
            raise gm.InputError(f"{detail} The server's setting is {spelled('wait_seconds')}.")
        if not announced:
            logging.getLogger("graphmill").warning("Waiting up to %g s for %s.", seconds, missing[0])
            announced = True
        time.sleep(0.1)


def _has_appeared(path: Path) -> bool:
    try:
        return path.is_file() or any(path.iterdir())
    except OSError:
        return False


def served_name(path: Path) -> str:
    """A file's stem or a folder's name, with an underscore for each character that a model's name cannot have."""
    name = path.absolute().name if path.is_dir() else path.stem
    return re.sub(r"[^A-Za-z0-9_.-]|^[.-]", "_", name)[:128]
