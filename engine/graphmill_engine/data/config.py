"""Checked access to the configuration of a reader or writer."""

import os
import re
from collections.abc import Collection, Mapping
from typing import Any, TypeVar

import numpy as np

from graphmill_engine.support.errors import DataError, listing, suggestion

T = TypeVar("T")

LARGEST_DIMENSION = 2**31 - 1
FILE_OPTIONS = ("file", "scp", "mlf", "ark", "rx", "lattice_index_file")
_KINDS = {str: "a string", int: "an integer", float: "a number", bool: "true or false", list: "a list", dict: "a map"}


class Config:
    """A map of options. CNTK's spelling of a name (`skipSequenceIds`) means the same as ours (`skip_sequence_ids`)."""

    def __init__(self, options: Any, owner: str) -> None:
        if not isinstance(options, Mapping):
            raise DataError(f"The configuration of {owner} must be a map, but it is {type(options).__name__}.")
        self.owner = owner
        self.options = {
            re.sub(r"(?<=[a-z])[A-Z]", r"_\g<0>", str(name)).lower(): value
            for name, value in options.items()
            if value is not None
        }

    def __contains__(self, name: str) -> bool:
        return name in self.options

    def allow(self, *names: str) -> "Config":
        """Refuse any other option: a mistyped one would otherwise have no effect."""
        for name in self.options:
            if name not in names:
                raise DataError(
                    f"There is no option {name[:80]!r} for {self.owner}.{suggestion(name, names)} "
                    f"Its options are {listing(names, 24)}."
                )
        return self

    def wrong(self, name: str, expected: str) -> DataError:
        got = repr(self.options[name])[:80] if name in self else "missing"
        return DataError(f"The option {name!r} of {self.owner} must be {expected}, but it is {got}.")

    def find(self, name: str, kind: type[T]) -> T | None:
        value: Any = self.options.get(name)
        if type(value) is int and abs(value) >= 2**63:
            raise self.wrong(name, "smaller")
        if (kind is float and type(value) is int) or (kind is list and type(value) is tuple):
            value = kind(value)  # type: ignore[call-arg]
        if value is None or (isinstance(value, kind) and isinstance(value, bool) == (kind is bool)):
            return value
        raise self.wrong(name, _KINDS[kind])

    def get(self, name: str, default: T) -> T:
        value = self.find(name, type(default))
        return default if value is None else value

    def need(self, name: str, kind: type[T]) -> T:
        if (value := self.find(name, kind)) is None:
            raise self.wrong(name, _KINDS[kind])
        return value

    def path(self, *names: str) -> str:
        """The first of some options that each can name a file."""
        name = next((name for name in names if name in self), names[0])
        value = self.options.get(name)
        return os.fsdecode(value) if isinstance(value, os.PathLike) else self.need(name, str)

    def count(self, name: str, least: int = 1) -> int | None:
        value = self.find(name, int)
        if value is not None and not least <= value <= LARGEST_DIMENSION:
            raise self.wrong(name, f"from {least} to {LARGEST_DIMENSION}")
        return value

    def integers(self, name: str, default: list[int]) -> list[int]:
        values = self.get(name, default)
        if not 0 < len(values) <= 1000 or any(type(value) is not int or abs(value) > 1000 for value in values):
            raise self.wrong(name, "a list of integers from -1000 to 1000")
        return values

    def choice(self, name: str, choices: Collection[str], default: str) -> str:
        value = self.get(name, default).casefold()
        for choice in choices:
            if choice.casefold() == value:
                return choice
        raise self.wrong(name, f"one of {listing(choices)}")

    def streams(self, *allowed: str) -> dict[str, "Config"]:
        """The configuration of each stream, by name; none if the reader is to work them out."""
        streams = self.find("streams", dict) or {}
        return {
            str(name): Config(options, f"the stream {str(name)[:80]!r}").allow("dim", "sparse", *allowed)
            for name, options in streams.items()
        }

    def only_stream(self, default: str, *allowed: str) -> tuple[str, "Config"]:
        streams = self.streams(*allowed) or {default: Config({}, self.owner)}
        if len(streams) > 1:
            raise self.wrong("streams", "a map with one stream")
        return next(iter(streams.items()))

    def features_and_labels(self, *allowed: str) -> list[tuple[str, "Config"]]:
        """The features' stream and, unless it is left out, the labels'. Names decide, or else the order."""
        streams = self.streams(*allowed) or dict.fromkeys(("features", "labels"), Config({}, self.owner))
        if len(streams) > 2:
            raise self.wrong("streams", "a map with the features and at most one stream of labels")
        return sorted(streams.items(), key=lambda item: item[0].lower().startswith("label"))

    def dtype(self, default: np.dtype[Any]) -> np.dtype[Any]:
        precision = self.choice("precision", ("float", "double"), "float" if default == np.float32 else "double")
        return np.promote_types(default, np.float64) if precision == "double" else np.dtype(np.float32)
