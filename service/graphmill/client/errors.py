"""What a client raises: a `ServiceError` for a fault of the server, and one of its subclasses for any other cause."""

import graphmill_engine as gm


class ServiceError(gm.GraphmillError):
    """A call failed. `status`, `code` and `request_id` are the problem document's, or None where there was none."""

    def __init__(
        self, detail: str, *, status: int | None = None, code: str | None = None, request_id: str | None = None
    ) -> None:
        super().__init__(detail)
        self.status = status
        self.code = code
        self.request_id = request_id


class RequestError(ServiceError):
    """The graph, an input or an option is wrong, or passes a limit."""


class NotFoundError(ServiceError):
    """There is no such model or version."""


class AccessError(ServiceError):
    """The key is missing, unknown or not allowed to do this."""


class DeadlineError(ServiceError):
    """The deadline passed."""


class BusyError(ServiceError):
    """The server was still busy or unavailable after the retries."""


class UnreachableError(ServiceError):
    """No reply came."""
