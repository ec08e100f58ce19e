"""What the commands have in common: their shared flags, the settings, and the files that they read and write."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

from pydantic import ValidationError
from typer import Argument, Option

import graphmill_engine as gm
from graphmill.settings import Settings, spelled
from graphmill_engine.pool.devices import find_devices
from graphmill_engine.support.errors import InputError, ModelError
from graphmill_engine.support.machine import host_cores

Texts = list[str] | None
ModelArgument = Annotated[Path, Argument(metavar="MODEL", help="A CNTK, ONNX or graph JSON file.")]
OutputsOption = Annotated[
    Texts, Option("--output", "-o", metavar="NAME", help="A node to evaluate. Repeats. By default the model's outputs.")
]
DeviceOption = Annotated[
    str | None,
    Option("--device", metavar="DEVICE", help="cpu, numpy, cuda:N or auto, the default: a GPU, or else cpu."),
]
ThreadsOption = Annotated[int | None, Option("--threads", metavar="N", help="Cores to use. By default all of them.")]


def read_settings(flags: dict[str, Any]) -> Settings:
    """The settings from the flags that were given, and for the rest from the environment."""
    try:
        return Settings(**{name: value for name, value in flags.items() if value is not None and value != []})
    except ValidationError as error:
        first = error.errors()[0]
        if not first["loc"]:
            raise InputError(first["msg"].removeprefix("Value error, ")) from None
        reason = "should be a size such as 256MiB" if first["type"].startswith("byte_size") else first["msg"]
        reason = reason.removeprefix("Input ").removeprefix("Value error, ").partition(", unable")[0]
        raise InputError(f"{spelled(str(first['loc'][0]))} {reason}, but is {first['input']!r}.") from None


def local_settings(**flags: Any) -> Settings:
    """The settings for a command that does not listen, whatever address the environment gives a server."""
    return read_settings({"host": "127.0.0.1", **flags})


def first_device(settings: Settings) -> str:
    """The device for a command that uses only one, with `auto` resolved."""
    return find_devices(settings.device[:1], host_cores())[0].name


def load_model(path: Path, settings: Settings) -> gm.Graph:
    """A command may take several files, so an error says which one was read as the model."""
    try:
        return gm.load(path, limits=settings.limits)
    except ModelError as error:
        raise ModelError(f"{path}: {error}") if path.is_file() else error from None


def check_destination(destination: Path, sources: Iterable[str | Path]) -> None:
    """Refuse, before any work is done, to write into a missing folder or over a file that the command reads."""
    if not destination.parent.is_dir():
        raise InputError(f"Cannot write {destination}: there is no folder {destination.parent}.")
    if any(_is_same_file(destination, Path(source).expanduser()) for source in sources):
        raise InputError(f"{destination} is a file that this command reads. Give another file to write.")


def printable(text: str) -> str:
    """A name from a model or data file must not reach the terminal as a control sequence."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def _is_same_file(first: Path, second: Path) -> bool:
    try:
        return first.samefile(second)
    except OSError:
        return False
