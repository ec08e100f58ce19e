"""What the commands do alike: read the settings, load the model, and guard the files and the terminal."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import ValidationError

import graphmill_engine as gm
from graphmill.settings import Settings, spelled


def read_settings(flags: dict[str, Any]) -> Settings:
    """The settings from the flags that were given, and for the rest from the environment."""
    try:
        return Settings(**{name: value for name, value in flags.items() if value is not None and value != []})
    except ValidationError as error:
        first = error.errors()[0]
        if not first["loc"]:
            raise gm.InputError(first["msg"].removeprefix("Value error, ")) from None
        reason = "should be a size such as 256MiB" if first["type"].startswith("byte_size") else first["msg"]
        reason = reason.removeprefix("Input ").removeprefix("Value error, ").partition(", unable")[0]
        raise gm.InputError(f"{spelled(str(first['loc'][0]))} {reason}, but is {first['input']!r}.") from None


def local_settings(**flags: Any) -> Settings:
    """The settings for a command that does not listen, whatever address the environment gives a server."""
    return read_settings({"host": "127.0.0.1", **flags})


def first_device(settings: Settings) -> str:
    """The device for a command that uses only one, with `auto` resolved."""
    with gm.Pool(settings.device[:1]) as pool:
        return pool.status()[0].name


def load_model(path: Path, settings: Settings) -> gm.Graph:
    """A command may take several files, so an error says which one was read as the model."""
    try:
        return gm.load(path, limits=settings.limits)
    except gm.ModelError as error:
        raise gm.ModelError(f"{path}: {error}") if path.is_file() else error from None


def check_destination(destination: Path, sources: Iterable[str | Path]) -> None:
    """Refuse, before any work is done, to write into a missing folder or over a file that the command reads."""
    if not destination.parent.is_dir():
        raise gm.InputError(f"Cannot write {destination}: there is no folder {destination.parent}.")
    for source in sources:
        with suppress(OSError):
            if destination.samefile(Path(source).expanduser()):
                raise gm.InputError(f"{destination} is a file that this command reads. Give another file to write.")


def printable(text: str) -> str:
    """A name from a model or data file must not reach the terminal as a control sequence."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
