"""`graphmill upload`, `list`, `promote` and `remove`: the models of a running server."""

import ssl
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import graphmill
import graphmill_engine as gm
from graphmill.commands.arguments import Model
from graphmill.commands.shared import printable

_LOCAL = "http://127.0.0.1:8000"

Name = Annotated[str, Argument(metavar="NAME", help="The model's name on the server.")]
Url = Annotated[str, Option("--url", metavar="URL", envvar="GRAPHMILL_URL", help="The server.")]
Key = Annotated[str | None, Option("--key", metavar="KEY", envvar="GRAPHMILL_KEY", help="An API key.")]
Authority = Annotated[
    Path | None, Option("--ca", metavar="FILE", envvar="GRAPHMILL_CA", help="Trust this PEM authority for HTTPS.")
]


def upload(
    name: Name,
    model: Model,
    stage: Annotated[bool, Option("--stage", help="It answers only to its number, until it is promoted.")] = False,
    url: Url = _LOCAL,
    key: Key = None,
    authority: Authority = None,
) -> None:
    """Store a model on a server, as its next version."""
    with _connect(url, key, authority) as client:
        _report(client.upload(name, model, activate=not stage), "is staged" if stage else "is the default")


def list_models(
    name: Annotated[str | None, Argument(metavar="[NAME]", help="By default every model.")] = None,
    url: Url = _LOCAL,
    key: Key = None,
    authority: Authority = None,
) -> None:
    """List a server's models, with a line for each version."""
    with _connect(url, key, authority) as client:
        models = [model for model in client.models() if name in (None, model["name"])]
        if name and not models:
            models = [client.describe(name)]  # The server's error suggests the nearest name.
    rows = [["NAME", "VERSION", "ROLE", "BYTES", "CREATED", "SHA256"]]
    for model in models:
        for each in model["versions"]:
            created = each["created"][:19] + "Z"
            facts = (model["name"], each["version"], _role(model, each), each["size"], created, each["sha256"][:12])
            rows.append([printable(str(fact)) for fact in facts])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def promote(
    name: Name,
    version: Annotated[int, Argument(metavar="VERSION", help="A staged version, or an earlier one to go back to.")],
    url: Url = _LOCAL,
    key: Key = None,
    authority: Authority = None,
) -> None:
    """Make a version of a server's model the default."""
    with _connect(url, key, authority) as client:
        _report(client.promote(name, version), "is the default")


def remove(
    name: Name,
    version: Annotated[int | None, Argument(metavar="[VERSION]")] = None,
    every: Annotated[bool, Option("--all", help="Remove every version.")] = False,
    url: Url = _LOCAL,
    key: Key = None,
    authority: Authority = None,
) -> None:
    """Remove one version of a server's model, or all of them."""
    if every == (version is not None):
        raise gm.InputError("Give either the version to remove, or --all.")
    with _connect(url, key, authority) as client:
        client.delete(name, version=version)
    print(printable(f"Removed {name}." if every else f"Removed version {version} of {name}."))


def _connect(url: str, key: str | None, authority: Path | None) -> "graphmill.Client":
    try:
        tls = ssl.create_default_context(cafile=authority) if authority else None
    except OSError:
        raise gm.InputError(f"{authority} is not a readable file of PEM certificates.") from None
    try:
        return graphmill.Client(url, key=key, tls=tls)
    except ValueError as error:
        raise gm.InputError(str(error)) from None


def _report(model: Mapping[str, Any], role: str) -> None:
    print(printable(f"Version {model['version']} of {model['name']} {role}."))
    for warning in model["warnings"]:
        print(printable(f"Warning: {warning}"), file=sys.stderr)


def _role(model: Mapping[str, Any], version: Mapping[str, Any]) -> str:
    if version.get("staged"):
        return "staged"
    if version["version"] != model["version"]:
        return "-"
    return "default" if model["state"] == "ready" else f"default,{model['state']}"
