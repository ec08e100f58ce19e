"""The one place where errors become HTTP statuses."""

from collections.abc import Mapping
from http import HTTPStatus

import graphmill_engine as gm
from graphmill import errors

# An error takes the entry of its nearest class: the status, and the `code` of its problem document.
_STATUSES: dict[type, tuple[int, str]] = {
    errors.MalformedError: (400, "malformed"),
    errors.UnauthenticatedError: (401, "unauthorized"),
    errors.ForbiddenError: (403, "forbidden"),
    errors.UnknownModelError: (404, "not-found"),
    gm.CancelledError: (408, "timeout"),
    errors.UnloadedError: (409, "unloaded"),
    gm.LimitError: (413, "limit"),
    gm.UnsupportedError: (422, "unsupported"),
    gm.ModelError: (422, "model"),
    gm.DataError: (422, "data"),
    gm.GraphmillError: (422, "input"),
    errors.OverloadedError: (429, "busy"),
    errors.NotReadyError: (503, "service-unavailable"),
    gm.DeviceError: (503, "device"),
    errors.StoreError: (503, "store"),
    errors.StoreFullError: (507, "store"),
}
_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}, 503: {"retry-after": "1"}}


class Refusal(Exception):
    """An error as HTTP tells it. Raise one only for what HTTP alone knows of, such as a wrong method."""

    def __init__(self, status: int, detail: str, code: str = "", headers: Mapping[str, str] | None = None) -> None:
        super().__init__(detail)
        self.status = status
        self.detail = errors.valid_unicode(detail if len(detail) <= 8000 else f"{detail[:8000]}...")
        self.title = "Client Closed Request" if status == 499 else HTTPStatus(status).phrase
        self.code = code or self.title.lower().replace(" ", "-")
        self.headers = {**_HEADERS.get(status, {}), **(headers or {})}


def refusal_for(error: BaseException) -> Refusal:
    """What to tell the client. Status 500 means a bug in graphmill, whose details are for the log alone."""
    if isinstance(error, Refusal):
        return error
    if isinstance(error, MemoryError):
        return Refusal(503, "The server is out of memory.", "busy")
    if not isinstance(error, gm.GraphmillError):
        return Refusal(500, "This is a bug in graphmill. The server's log has the details, under this request's id.")
    error = errors.naming_setting(error)
    status, code = next(_STATUSES[kind] for kind in type(error).__mro__ if kind in _STATUSES)
    return Refusal(status, str(error), code)
