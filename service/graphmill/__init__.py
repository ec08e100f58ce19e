"""graphmill: evaluate tensor graphs over HTTP. The names here are its Python client."""

from typing import TYPE_CHECKING, Any

from graphmill.client.errors import (
    AccessError,
    BusyError,
    DeadlineError,
    NotFoundError,
    RequestError,
    ServiceError,
    UnreachableError,
)

if TYPE_CHECKING:
    from graphmill.client.sessions import AsyncClient, Client

__all__ = [
    "AccessError",
    "AsyncClient",
    "BusyError",
    "Client",
    "DeadlineError",
    "NotFoundError",
    "RequestError",
    "ServiceError",
    "UnreachableError",
]


def __getattr__(name: str) -> Any:
    """The clients load when first used, so that the server and the command line start without httpx."""
    if name in ("AsyncClient", "Client"):
        from graphmill.client import sessions

        return getattr(sessions, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
