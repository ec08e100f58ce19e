"""What lies in a repository: `NAME/config.pbtxt`, the labels beside it, and `NAME/VERSION/` with a model's files."""

import hashlib
import os
import re
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path, PurePosixPath

from pydantic import BaseModel, Field

import graphmill_engine as gm
from graphmill.models.repository import config as configs
from graphmill.models.repository.config import Config
from graphmill.models.served import Served
from graphmill_engine.hosting import Folder, is_litter, listing, model_file

_CONFIG = "config.pbtxt"
_DEFAULT_FILE = "model.onnx"
_NO_DIGEST = "0" * 64


class VersionFolder(BaseModel, frozen=True):
    number: int
    path: Path | None = None
    """The model's file or folder. An ensemble has none."""
    sha256: str = _NO_DIGEST
    size: int = 0
    created: datetime = datetime.fromtimestamp(0, UTC)
    stamp: str = ""
    """Differs once any file of the version has changed."""
    problem: str = ""


class ModelFolder(BaseModel, frozen=True):
    """A model's folder, as it was when it was read."""

    name: str
    path: Path
    versions: tuple[VersionFolder, ...]
    """Those that are served. There is always one, to carry the problem of a model that has none."""
    config: Config = Field(default_factory=lambda: configs.from_text(""))
    labels: dict[str, list[str]] = {}
    unloaded: bool = False


def is_repository(path: Path) -> bool:
    """Whether the path is a folder of models' folders, or one of those."""
    if not path.is_dir():
        return False
    folders = [path, *_subfolders(path)]
    if any(_has_config(folder) and (folder != path or _version_numbers(folder)) for folder in folders):
        return True
    # Some other kinds of folder have a numbered subfolder too, but those have a model or a config.json on top.
    return any(map(_version_numbers, folders)) and not _has_model_on_top(path)


def model_folders(served: Served) -> dict[str, Path]:
    """By the models' names. The folder of a single model has the name that it is served under."""
    inner = {path.name: path for path in _subfolders(served.path) if _has_config(path) or _version_numbers(path)}
    if _version_numbers(served.path) and (_has_config(served.path) or not inner):
        return {served.name: served.path}
    return inner


def unread(name: str, path: Path, problem: str = "") -> ModelFolder:
    """A model that is only listed: it has not been loaded, or has a problem."""
    number = max(_version_numbers(path), default=1)
    return ModelFolder(name=name, path=path, versions=(VersionFolder(number=number, problem=problem),))


def read(name: str, path: Path, config: Config | None = None) -> ModelFolder:
    """`config` takes the place of the folder's own. What is wrong with the model is in its versions' `problem`."""
    try:
        if config is None:
            # Only a comment can sensibly be in another encoding.
            config = configs.from_text((path / _CONFIG).read_text("utf-8-sig", "replace") if _has_config(path) else "")
        configs.check(config)
        versions = tuple(_read_version(path, number, config) for number in _served_numbers(path, config))
        files = {output["name"]: output["label_filename"] for output in config["output"] if output["label_filename"]}
        labels = {output: _read_labels(_inside(path, file)) for output, file in files.items()}
    except (gm.ModelError, OSError) as error:
        return unread(name, path, _explained(error))
    return ModelFolder(name=name, path=path, versions=versions, config=config, labels=labels)


def stamp_of(path: Path) -> str:
    """Of a model's file or folder, with all that lies beside that file."""
    files = {name: file.stat() for name, file in Folder.at(path).listed().items()}
    facts = [(name, status.st_size, status.st_mtime_ns) for name, status in files.items()]
    return hashlib.sha256(ascii((str(path), facts)).encode()).hexdigest()


def _served_numbers(path: Path, config: Config) -> list[int]:
    # An ensemble's version is an empty folder, which git and object stores drop.
    numbers = _version_numbers(path) or ([1] if configs.steps(config) else [])
    if not numbers:
        raise gm.ModelError("It has no version: a folder such as 1/, with the model's file in it.")
    if not (chosen := configs.chosen_versions(config, numbers)):
        raise gm.ModelError(f"Its version_policy chooses none of its versions, which are {listing(map(str, numbers))}.")
    return chosen


def _read_version(folder: Path, number: int, config: Config) -> VersionFolder:
    try:
        if configs.steps(config):
            created = datetime.fromtimestamp(folder.stat().st_mtime, UTC)
            return VersionFolder(
                number=number, sha256=hashlib.sha256(ascii(config).encode()).hexdigest(), created=created
            )
        served = Served(folder.name, _model_path(folder / str(number), config))
        stamp, status = stamp_of(served.path), served.file().stat()
        created = datetime.fromtimestamp(status.st_mtime, UTC)
        return VersionFolder(
            number=number, path=served.path, sha256=served.digest(), size=status.st_size, created=created, stamp=stamp
        )
    except (gm.ModelError, OSError) as error:
        return VersionFolder(number=number, problem=_explained(error))


def _model_path(version: Path, config: Config) -> Path:
    """Where Triton would find no model, the content of the version's folder decides."""
    path = _inside(version, config["default_model_filename"] or _DEFAULT_FILE)
    if not config["default_model_filename"] and (config["backend"] == "graphmill" or not path.exists()):
        return version
    return path / _DEFAULT_FILE if (path / _DEFAULT_FILE).is_file() else path


def _read_labels(path: Path) -> list[str]:
    """Line N, counted from 0, names class N."""
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise gm.ModelError(f"The label file {path.name!r} is not UTF-8: see byte {error.start}.") from None
    if "\0" in text:
        raise gm.ModelError(f"The label file {path.name!r} is not UTF-8: it has a zero byte, as UTF-16 does.")
    return text.removesuffix("\n").split("\n")


def _inside(folder: Path, name: str) -> Path:
    """A configuration can come with a load request, so it must not choose among all the server's files."""
    if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts or re.search(r"[\\:\0]", name):
        raise gm.ModelError(f"Its configuration names the file {name[:200]!r}, which is not inside its folder.")
    return folder / name


def _explained(error: Exception) -> str:
    return f"Cannot read {error.filename}: {error.strerror}." if isinstance(error, OSError) else str(error)


def _subfolders(path: Path) -> list[Path]:
    with suppress(OSError):  # A volume's lost+found cannot be listed.
        names = sorted(name for name in os.listdir(path) if name.isprintable() and name[0] != ".")
        return [path / name for name in names if not is_litter(name) and os.path.isdir(path / name)]
    return []


def _version_numbers(path: Path) -> list[int]:
    return sorted(int(each.name) for each in _subfolders(path) if re.fullmatch(r"[1-9][0-9]{0,17}", each.name))


def _has_config(path: Path) -> bool:
    return os.path.lexists(path / _CONFIG)


def _has_model_on_top(path: Path) -> bool:
    with suppress(gm.ModelError):
        return (path / "config.json").exists() or bool(
            model_file(Folder({file.name: file for file in path.iterdir() if file.is_file()}))
        )
    return False
