"""One of a folder's JSON files, whose errors name the file and the setting."""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from graphmill_engine.ops.attributes import Attribute, Kind, parse_all
from graphmill_engine.support.errors import ModelError, UnsupportedError, about, listing


@dataclass(frozen=True)
class Settings:
    file: str
    values: Mapping[str, Any]

    def get(self, name: str, kind: Kind, default: Any = None) -> Any:
        """A checked value. Null is the same as leaving it out, and `default` may be `REQUIRED`."""
        with about(f"The file {self.file!r}"):
            return parse_all({name: Attribute(name, kind, default, "")}, {name: self.values.get(name)}, "setting")[name]

    def refuse_others(self, known: Collection[str]) -> None:
        """For a file in which any setting may change the answer. One that is null or false is taken to be off."""
        given = [name for name, value in self.values.items() if value is not None and value is not False]
        if unknown := [name for name in given if name not in known and not name.startswith("_")]:
            raise UnsupportedError(f"The file {self.file!r} has settings that are not supported: {listing(unknown)}.")


def parse_json(file: str, text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ModelError(f"The file {file!r} is not valid JSON: {error}.") from None
