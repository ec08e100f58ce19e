"""The one place where errors become gRPC statuses."""

from grpc import StatusCode

import graphmill_engine as gm
from graphmill import errors

# An error takes the entry of its nearest class. Clients retry UNAVAILABLE, and that is what Triton's full queue gives.
_CODES: dict[type, StatusCode] = {
    errors.UnauthenticatedError: StatusCode.UNAUTHENTICATED,
    errors.ForbiddenError: StatusCode.PERMISSION_DENIED,
    errors.UnknownModelError: StatusCode.NOT_FOUND,
    gm.CancelledError: StatusCode.DEADLINE_EXCEEDED,
    errors.UnloadedError: StatusCode.FAILED_PRECONDITION,
    gm.LimitError: StatusCode.RESOURCE_EXHAUSTED,
    gm.GraphmillError: StatusCode.INVALID_ARGUMENT,
    errors.OverloadedError: StatusCode.UNAVAILABLE,
    errors.NotReadyError: StatusCode.UNAVAILABLE,
    gm.DeviceError: StatusCode.UNAVAILABLE,
    errors.StoreError: StatusCode.UNAVAILABLE,
    errors.StoreFullError: StatusCode.RESOURCE_EXHAUSTED,
}
# Clients refuse a trailer of more than 8 KiB, in which one byte of the text may take three.
_MOST_DETAIL_BYTES = 2400


def status_for(error: BaseException) -> tuple[StatusCode, str]:
    """What to tell the client. INTERNAL means a bug in graphmill, whose details are for the log alone."""
    if isinstance(error, MemoryError):
        return StatusCode.UNAVAILABLE, "The server is out of memory."
    if not isinstance(error, gm.GraphmillError):
        return StatusCode.INTERNAL, "This is a bug in graphmill. The server's log has the details."
    error = errors.naming_setting(error)
    code = next(_CODES[kind] for kind in type(error).__mro__ if kind in _CODES)
    return code, str(error).encode(errors="replace")[:_MOST_DETAIL_BYTES].decode(errors="ignore")
