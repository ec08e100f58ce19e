"""A model's record: its versions, and which of them answers by default."""

import hashlib
import re
from collections.abc import Container, Iterable
from datetime import datetime
from functools import lru_cache
from typing import Literal, Self

from pydantic import BaseModel, Field

import graphmill_engine as gm
from graphmill.contents import Content
from graphmill.errors import UnknownModelError
from graphmill_engine.hosting import listing, suggestion

NAME_PATTERN = r"^[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}$"


class Version(Content, frozen=True):
    number: int
    created: datetime
    origin: Literal["upload", "file"] = "upload"


class Record(BaseModel, frozen=True):
    """A model's versions, oldest first. `last` stays when the newest is removed, so that no number is used twice."""

    name: str
    versions: tuple[Version, ...] = Field(min_length=1)
    last: int
    unloaded: bool = False
    defaults: tuple[int, ...] | None = None
    """The numbers that have been the default, the present one last. None stands for every version, in order."""

    @classmethod
    def first(cls, name: str, version: Version, activate: bool) -> Self:
        return cls(name=name, versions=(version,), last=version.number, defaults=None if activate else ())

    @property
    def default(self) -> Version | None:
        """None while every version is staged."""
        if self.defaults is None:
            return self.versions[-1]
        return self.version(self.defaults[-1]) if self.defaults else None

    def is_staged(self, version: Version) -> bool:
        """Whether it has never been the default."""
        return self.defaults is not None and version.number not in self.defaults

    def version(self, number: int | None) -> Version:
        """The version with this number, or the default."""
        if number is None:
            if default := self.default:
                return default
            raise UnknownModelError(
                f"The model {self.name!r} has no default version, only the staged {self._numbers()}. "
                f"Ask for one by its number, or choose the default with PUT /v1/models/{self.name}/default."
            )
        for version in reversed(self.versions):
            if version.number == number:
                return version
        raise UnknownModelError(f"The model {self.name!r} has no version {number}. Its versions are {self._numbers()}.")

    def adding(self, version: Version, activate: bool) -> Self:
        """A new default also undoes an unload."""
        defaults = [*self._defaults(), version.number] if activate else self._defaults()
        added = self._with((*self.versions, version), defaults)
        return added.model_copy(update={"last": version.number, "unloaded": self.unloaded and not activate})

    def promoting(self, number: int) -> Self:
        self.version(number)
        return self._with(self.versions, [*(other for other in self._defaults() if other != number), number])

    def without(self, removed: Container[Version]) -> Self | None:
        """If the default goes, the one before it takes over. Without any version there is no record."""
        kept = tuple(version for version in self.versions if version not in removed)
        numbers = {version.number for version in kept}
        return self._with(kept, [number for number in self._defaults() if number in numbers]) if kept else None

    def as_json(self) -> bytes:
        return self.model_dump_json(indent=1, exclude_none=True).encode() + b"\n"

    def _defaults(self) -> list[int]:
        return [version.number for version in self.versions] if self.defaults is None else list(self.defaults)

    def _with(self, versions: tuple[Version, ...], defaults: Iterable[int]) -> Self:
        chosen = tuple(defaults)
        in_order = chosen == tuple(version.number for version in versions)
        return self.model_copy(update={"versions": versions, "defaults": None if in_order else chosen})

    def _numbers(self) -> str:
        return listing(str(version.number) for version in reversed(self.versions))


def parse_record(file: str, content: bytes) -> Record:
    """Raises ValueError if it is damaged."""
    record = Record.model_validate_json(content)
    if record_file(record.name) != file:
        raise ValueError("It is another model's record.")
    if not set(record.defaults or ()) <= {version.number for version in record.versions}:
        raise ValueError("Its default is not one of its versions.")
    return record


@lru_cache(maxsize=1024)
def record_file(name: str) -> str:
    return hashlib.sha256(name.encode(errors="replace")).hexdigest() + ".json"


def check_name(name: str) -> None:
    if not re.fullmatch(NAME_PATTERN, name):
        raise gm.InputError(
            "A model's name has 1 to 128 ASCII letters, digits, '_', '-' or '.', and starts with neither of the "
            f"last two, but this one is {name[:200]!r}."
        )
    if name == "stats":
        raise gm.InputError("A model cannot be called 'stats', since /v2/models/stats is a route of its own.")


def unknown_model(name: str, known: list[str]) -> UnknownModelError:
    return UnknownModelError(f"There is no model {name[:200]!r}.{suggestion(name, known)}")
