"""The outermost ASGI application, which every request passes.

It checks access, calls a route of `evaluating` itself or else FastAPI, turns an error into a reply, and at last writes
the metrics and the log.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Mapping
from typing import TYPE_CHECKING, Any

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from graphmill.dataplane.plane import DataPlane, Ticket
from graphmill.telemetry import logs
from graphmill.web import evaluating, protocol, queries
from graphmill.web.access import PROBES, Access
from graphmill.web.exchange import Exchange, Reply
from graphmill.web.express import ExpressLane
from graphmill.web.problems import Refusal
from graphmill.wire.layouts import Layouts

if TYPE_CHECKING:
    from graphmill.telemetry.traces import Traces

logger = logging.getLogger("graphmill")

_JOIN_BELOW = 1 << 16


class Gateway:
    def __init__(self, plane: DataPlane, api: ASGIApp, traces: "Traces | None") -> None:
        self._plane = plane
        self._access = Access(plane.settings, plane.keys)
        self._api = api
        self._layouts = Layouts(plane.settings)
        self._traces = traces
        self._log_requests = plane.settings.log_level in ("debug", "info")
        self.express_lane = ExpressLane(plane, self._access, self._layouts, self.account)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._api(scope, receive, send)
            return
        cycle = scope.pop(protocol.CYCLE, None)  # It refers to the scope, so the two would wait for the collector.
        exchange = Exchange(self._plane, self._layouts, scope, receive)
        try:
            reply = await self._route(exchange, receive, send)
        except asyncio.CancelledError:
            if not exchange.interruption:
                raise
            reply = failure(exchange, exchange.interruption)
        except Exception as error:
            # FastAPI sends the reply for a bug and then raises it, when it has been logged already.
            reply = None if exchange.status else failure(exchange, error)
        finally:
            exchange.close()
        if reply:
            exchange.status = reply.status
            # A page's request needs the headers that the middleware for CORS adds to what is sent through ASGI.
            if not (cycle and b"origin" not in exchange.headers and protocol.send_whole(cycle, reply, exchange.id)):
                await _send(reply, exchange.id, send)
        ticket, route, status = exchange.ticket, exchange.route or "other", exchange.status
        self.account(
            ticket, exchange.id, scope["method"], scope["path"], route, status, exchange.detail, exchange.headers
        )

    def _route(self, exchange: Exchange, receive: Receive, send: Send) -> Awaitable[Reply | None]:
        scope = exchange.scope
        found = evaluating.match(scope["path"])
        if found:
            exchange.route = found[0]
        self._access.check(scope["method"], scope["path"], exchange.headers)
        if found:
            if scope["method"] != "POST":
                raise Refusal(405, f"This route takes POST, not {scope['method']}.", headers={"allow": "POST"})
            route, handler, arguments = found
            query = scope["query_string"]
            keywords = queries.checked(query, handler.__kwdefaults__ or ()) if query and route.startswith("/v1") else {}
            exchange.supervise()
            return handler(exchange, *arguments, **keywords)
        return self._call_api(exchange, receive, send)

    async def _call_api(self, exchange: Exchange, receive: Receive, send: Send) -> None:
        scope = exchange.scope

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                exchange.status = message["status"]
                message["headers"] = [*message.get("headers", ()), (b"x-request-id", exchange.id)]
            await send(message)

        inner = {**scope, "graphmill.exchange": exchange}
        if scope["method"] == "HEAD":  # Some health checks use it. uvicorn leaves the body out.
            inner["method"] = "GET"
        try:
            await self._api(inner, receive, send_with_id)
        finally:
            exchange.route = getattr(inner.pop("route", None), "path", "")

    def account(
        self,
        ticket: Ticket,
        request_id: bytes,
        method: str,
        path: str,
        route: str,
        status: int,
        detail: str,
        headers: Mapping[bytes, bytes],
    ) -> None:
        seconds = self._plane.account(ticket, route, status, status == 200)
        quiet = route in PROBES or route == "/metrics"
        if (quiet and not logger.isEnabledFor(logging.DEBUG)) or not (self._log_requests or self._traces):
            return
        line: dict[str, Any] = {
            "time": time.time(),
            "level": "info",
            "message": "request",
            "requestId": request_id.decode(),
            "method": method,
            "path": path[:500],
            "route": route,
            "status": status,
            "seconds": int(seconds * 1e6) / 1e6,
        }
        ticket.describe(line)
        if detail:
            line["detail"] = detail[:500]
        if self._traces:
            line["traceId"] = self._traces.record(line, headers, ticket.outcome, ticket.evaluated)
        if self._log_requests:
            logs.write(line)


def failure(exchange: Exchange, error: BaseException) -> Reply:
    reply = evaluating.failure(exchange.scope["path"], exchange.id, error)
    exchange.detail = reply.detail
    return reply


async def _send(reply: Reply, request_id: bytes, send: Send) -> None:
    await send({"type": "http.response.start", "status": reply.status, "headers": reply.all_headers(request_id)})
    if sum(map(len, reply.pieces)) < _JOIN_BELOW:
        await send({"type": "http.response.body", "body": b"".join(reply.pieces)})
        return
    for piece in reply.pieces:
        await send({"type": "http.response.body", "body": piece, "more_body": True})
    await send({"type": "http.response.body", "body": b""})
