"""The one place where errors become HTTP statuses."""

from collections.abc import Mapping
from http import HTTPStatus

import graphmill_engine as gm
from graphmill.settings import spelled
from graphmill.store import StoreError, UnknownModelError


class Refusal(Exception):
    """A request that the service turns down. `code` is the kind of problem, for programs to act on."""

    def __init__(self, status: int, detail: str, code: str = "", headers: Mapping[str, str] | None = None) -> None:
        super().__init__(detail)
        self.status = status
        # A message may quote the client, whose text can be of any length and need not be valid Unicode.
        self.detail = (detail if len(detail) <= 8000 else f"{detail[:8000]}...").encode(errors="replace").decode()
        self.code = code or HTTPStatus(status).phrase.lower().replace(" ", "-")
        self.headers = dict(headers or {})
        if status in (429, 503):
            self.headers.setdefault("retry-after", "1")


def past_limit(setting: str, detail: str, status: int = 413) -> Refusal:
    return Refusal(status, f"{detail} The server's setting is {spelled(setting)}.", "limit")


def overloaded(setting: str, detail: str) -> Refusal:
    return Refusal(429, f"{detail} Try again shortly. The server's setting is {spelled(setting)}.", "busy")


# A subclass comes before its parent.
_STATUSES: list[tuple[type[Exception], int, str]] = [
    (gm.DeviceError, 503, "device"),
    (gm.CancelledError, 408, "timeout"),
    (gm.LimitError, 413, "limit"),
    (gm.UnsupportedError, 422, "unsupported"),
    (gm.ModelError, 422, "model"),
    (gm.DataError, 422, "data"),
    (gm.GraphmillError, 422, "input"),
    (UnknownModelError, 404, "not-found"),
    (StoreError, 503, "store"),
]


def refusal_for(error: BaseException) -> Refusal:
    """What to tell the client. Status 500 means a bug in graphmill, whose details are for the log alone."""
    if isinstance(error, Refusal):
        return error
    if isinstance(error, gm.LimitError) and error.limit:
        return past_limit(error.limit, str(error))
    if isinstance(error, gm.BusyError):
        return overloaded("max_queue", str(error))
    if isinstance(error, StoreError) and error.full:
        return Refusal(507, str(error), "store")
    if isinstance(error, MemoryError):
        return Refusal(503, "The server is out of memory.", "busy")
    for kind, status, code in _STATUSES:
        if isinstance(error, kind):
            return Refusal(status, str(error), code)
    return Refusal(500, "This is a bug in graphmill. The server's log has the details, under this request's id.")
