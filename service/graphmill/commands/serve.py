"""`graphmill serve`. Its flags are made from the fields of `Settings`, so that each is declared once."""

import inspect
from pathlib import Path
from typing import Annotated, Any

import typer
from pydantic import ByteSize, ValidationError
from pydantic.fields import FieldInfo

from graphmill.settings import Settings, spelled
from graphmill_engine.errors import InputError


def serve(**flags: Any) -> None:
    """Serve models over HTTP. Each flag is also a variable: --max-nodes is GRAPHMILL_MAX_NODES."""
    from graphmill import server

    server.serve(read_settings(flags))


def read_settings(flags: dict[str, Any]) -> Settings:
    """The settings from the flags that were given, and for the rest from the environment."""
    try:
        return Settings(**{name: value for name, value in flags.items() if value is not None and value != []})
    except ValidationError as error:
        first = error.errors()[0]
        if not first["loc"]:
            raise InputError(first["msg"].removeprefix("Value error, ")) from None
        reason = "should be a size such as 256MiB" if first["type"].startswith("byte_size") else first["msg"]
        reason = reason.removeprefix("Input ").partition(", unable")[0]
        raise InputError(f"{spelled(str(first['loc'][0]))} {reason}, but is {first['input']!r}.") from None


def shown_default(field: FieldInfo) -> str:
    default = field.default
    if isinstance(default, bool):
        return "on" if default else "off"
    if isinstance(default, ByteSize):
        return default.human_readable().replace(".0", "")
    if isinstance(default, float):
        return f"{default:g}"
    return ",".join(default) if isinstance(default, list) else "" if default is None else str(default)


def _parameters() -> list[inspect.Parameter]:
    parameters = []
    for name, field in Settings.model_fields.items():
        flag, default = name.replace("_", "-"), shown_default(field)
        kind: Any = str
        declaration, metavar = f"--{flag}", "SIZE" if "ByteSize" in str(field.annotation) else "VALUE"
        if isinstance(field.default, bool):
            kind, declaration = bool, f"--{flag}/--no-{flag}"
        elif isinstance(field.default, list):
            kind = list[str]
        detail = typer.Option(
            declaration,
            help=f"{field.description} [default: {default}]" if default else field.description,
            metavar=None if kind is bool else metavar,
            show_default=False,
        )
        if name == "files":
            kind, detail = list[Path], typer.Argument(help=field.description, metavar="FILE", show_default=False)
        annotation = Annotated[kind | None, detail]
        parameters.append(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation))
    return parameters


serve.__signature__ = inspect.Signature(_parameters())  # type: ignore[attr-defined]
serve.__annotations__ = {name: each.annotation for name, each in inspect.signature(serve).parameters.items()}
