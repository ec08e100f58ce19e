"""`graphmill serve`. Its flags are made from the fields of `Settings`, so that each is declared once."""

import inspect
import re
from pathlib import Path
from typing import Annotated, Any

import typer
from pydantic import ByteSize
from pydantic.fields import FieldInfo

from graphmill.commands.shared import read_settings
from graphmill.settings import Settings

# What --help calls a flag's value: by the flag's name, or else by the first of these types that its field has.
_BY_NAME = {
    "host": "ADDRESS",
    "store": "DIR|URL",
    "store_cache": "DIR",
    "device": "DEVICE",
    "log_level": "LEVEL",
    "allowed_origins": "ORIGIN",
    "precision": "TYPE",
}
_BY_TYPE = {"ByteSize": "SIZE", "Path": "FILE", "float": "SECONDS", "int": "N"}


def serve(**flags: Any) -> None:
    """Serve models over HTTP. Each flag is also a variable: --max-nodes is GRAPHMILL_MAX_NODES."""
    from graphmill.web import server  # FastAPI is slow to import, and the other commands do without it.

    server.serve(read_settings(flags))


def shown_default(field: FieldInfo) -> str:
    default = field.default
    if isinstance(default, bool):
        return "on" if default else "off"
    if isinstance(default, ByteSize):
        return default.human_readable().replace(".0", "")
    if isinstance(default, float):
        return f"{default:g}"
    return ",".join(default) if isinstance(default, list) else "" if default is None else str(default)


def _placeholder(name: str, field: FieldInfo) -> str:
    types = re.findall(r"\w+", str(field.annotation))
    by_type = next((placeholder for kind, placeholder in _BY_TYPE.items() if kind in types), "NAME")
    return "SECONDS" if name.endswith("_seconds") else _BY_NAME.get(name, by_type)


def _parameters() -> list[inspect.Parameter]:
    parameters = []
    for name, field in Settings.model_fields.items():
        flag, default = name.replace("_", "-"), shown_default(field)
        kind: Any = str
        declaration = f"--{flag}"
        if isinstance(field.default, bool):
            kind, declaration = bool, f"--{flag}/--no-{flag}"
        elif isinstance(field.default, list):
            kind = list[str]
        detail = typer.Option(
            declaration,
            help=f"{field.description} [default: {default}]" if default else field.description,
            metavar=None if kind is bool else _placeholder(name, field),
            show_default=False,
        )
        if name == "files":
            kind, detail = list[Path], typer.Argument(help=field.description, metavar="[NAME=]PATH", show_default=False)
        annotation = Annotated[kind | None, detail]
        parameters.append(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation))
    return parameters


serve.__signature__ = inspect.Signature(_parameters())  # type: ignore[attr-defined]
serve.__annotations__ = {name: each.annotation for name, each in inspect.signature(serve).parameters.items()}
