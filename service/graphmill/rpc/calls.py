"""One gRPC request in progress: its key, its message within limits, and at last its metrics and its line in the log."""

import asyncio
import logging
import time
from typing import TYPE_CHECKING, Any

import grpc
from grpc import StatusCode

from graphmill.dataplane.plane import DataPlane, Ticket
from graphmill.errors import MalformedError, past_limit
from graphmill.rpc.statuses import status_for
from graphmill.telemetry import logs
from graphmill_engine.hosting import without_frames

if TYPE_CHECKING:
    from graphmill.telemetry.traces import Traces

logger = logging.getLogger("graphmill")

Context = grpc.aio.ServicerContext[bytes, bytes]


class Call:
    """A stream has one for each of its messages. `scope` is that of the key it needs, and None for a probe."""

    def __init__(
        self, plane: DataPlane, traces: "Traces | None", context: Context, method: str, scope: str | None
    ) -> None:
        self.plane = plane
        self.ticket = Ticket()
        self.headers = {
            key.encode(): value.encode() for key, value in context.invocation_metadata() or () if type(value) is str
        }
        self.id = logs.request_id(self.headers.get(b"x-request-id")).decode()
        self.code = StatusCode.OK
        self.detail = ""
        self._traces = traces
        self._context = context
        self._method = method
        self._scope = scope

    def check_key(self) -> None:
        if self.plane.keys and self._scope:
            self.plane.keys.check_headers(self.headers, self._scope)

    def admit(self, message: Any) -> bytes:
        """Count what `Context.read` gave against the limits."""
        most = self.plane.settings.max_body_size
        if not isinstance(message, bytes):
            raise MalformedError(f"No message arrived, or gRPC refused one far over the limit of {most:,} bytes.")
        if len(message) > most:
            raise past_limit("max_body_size", f"The message has {len(message):,} bytes, but the limit is {most:,}.")
        self.plane.reserve(self.ticket, len(message))
        return message

    def fail(self, error: BaseException) -> None:
        if isinstance(error, asyncio.CancelledError):
            left = self._context.time_remaining()
            # The client's clock started before ours, so it gives up a little early.
            late = left is not None and left < 0.05
            self.code = StatusCode.DEADLINE_EXCEEDED if late else StatusCode.CANCELLED
            self.detail = "The client's deadline passed." if late else "The call was cancelled."
            return
        self.code, self.detail = status_for(error)
        if self.code is StatusCode.INTERNAL:
            logger.error("A request met a bug.", exc_info=error, extra={"request_id": self.id})
        without_frames(error)

    def close(self) -> None:
        plane, ticket = self.plane, self.ticket
        plane.release(ticket)
        seconds = plane.account(ticket, self._method, self.code.name, self.code is StatusCode.OK)
        logged = plane.settings.log_level in ("debug", "info")
        if (not self._scope and plane.settings.log_level != "debug") or not (logged or self._traces):
            return
        line: dict[str, Any] = {
            "time": time.time(),
            "level": "info",
            "message": "request",
            "requestId": self.id,
            "method": "gRPC",
            "route": self._method,
            "status": self.code.name,
            "seconds": int(seconds * 1e6) / 1e6,
        }
        ticket.describe(line)
        if self.detail:
            line["detail"] = self.detail[:500]
        if self._traces:
            line["traceId"] = self._traces.record(line, self.headers, ticket.outcome, ticket.evaluated)
        if logged:
            logs.write(line)
