"""The outermost ASGI application, which every request passes.

It checks access, calls a route of `evaluating` itself or else FastAPI, turns an error into a reply, and at last writes
the metrics and the log.
"""

import asyncio
import logging
import time
from typing import TYPE_CHECKING, Any

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from graphmill.dataplane.plane import DataPlane
from graphmill.telemetry import logs
from graphmill.web import evaluating, queries
from graphmill.web.access import PROBES, Access
from graphmill.web.exchange import Exchange, Reply
from graphmill.web.problems import Refusal, refusal_for
from graphmill.wire import json_text
from graphmill_engine.hosting import without_frames

if TYPE_CHECKING:
    from graphmill.web.traces import Traces

logger = logging.getLogger("graphmill")

_JOIN_BELOW = 1 << 16


class Gateway:
    def __init__(self, plane: DataPlane, api: ASGIApp, traces: "Traces | None") -> None:
        self._plane = plane
        self._access = Access(plane.settings, plane.keys)
        self._api = api
        self._traces = traces
        self._log_requests = plane.settings.log_level in ("debug", "info")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._api(scope, receive, send)
            return
        exchange = Exchange(self._plane, scope, receive)
        try:
            reply = await self._answer(exchange, receive, send)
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
            await _send(reply, exchange.id, send)
        self._account(exchange)

    async def _answer(self, exchange: Exchange, receive: Receive, send: Send) -> Reply | None:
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
            return await handler(exchange, *arguments, **keywords)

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
        return None

    def _account(self, exchange: Exchange) -> None:
        route, ticket = exchange.route or "other", exchange.ticket
        seconds = self._plane.account(ticket, route, exchange.status, exchange.status == 200)
        quiet = route in PROBES or route == "/metrics"
        if (quiet and not logger.isEnabledFor(logging.DEBUG)) or not (self._log_requests or self._traces):
            return
        line: dict[str, Any] = {
            "time": time.time(),
            "level": "info",
            "message": "request",
            "requestId": exchange.id.decode(),
            "method": exchange.scope["method"],
            "path": exchange.scope["path"][:500],
            "route": route,
            "status": exchange.status,
            "seconds": int(seconds * 1e6) / 1e6,
        }
        if ticket.model:
            line["model"], line["version"] = ticket.model.name, ticket.model.version.number
        if outcome := ticket.outcome:
            line["device"], line["batchSize"] = outcome.device, outcome.batch_size
        if exchange.detail:
            line["detail"] = exchange.detail[:500]
        if self._traces:
            line["traceId"] = self._traces.record(line, exchange.headers, outcome, ticket.evaluated)
        if self._log_requests:
            logs.write(line)


def failure(exchange: Exchange, error: BaseException) -> Reply:
    """The reply for an error: a problem document, or under /v2 the protocol's own form."""
    refusal = refusal_for(error)
    status, request_id = refusal.status, exchange.id.decode()
    exchange.detail = refusal.detail
    if status == 500:
        logger.error("A request met a bug.", exc_info=error, extra={"request_id": request_id})
    without_frames(error)
    headers = [(name.lower().encode(), value.encode()) for name, value in refusal.headers.items()]
    retrieves = exchange.route in evaluating.RETRIEVAL_ROUTES
    if exchange.scope["path"].startswith("/v2") and not retrieves:
        # Triton answers 400 to whatever is wrong with a request's content, and its clients expect that.
        status = 400 if status in (409, 422) else status
        return Reply([json_text.dumps({"error": refusal.detail})], [evaluating.JSON, *headers], status)
    problem: dict[str, Any] = {
        "type": "about:blank",
        "title": refusal.title,
        "status": status,
        "detail": refusal.detail,
    }
    problem |= {"code": refusal.code, "requestId": request_id}  # Our own, beside those of RFC 9457.
    if retrieves:  # OpenAI's clients read the key "error", and Cohere's "message". Both services answer 400.
        if status == 422:
            status = 400
            problem |= {"status": status, "title": "Bad Request"}
        kind = "invalid_request_error" if status < 500 else "server_error"
        problem["message"] = refusal.detail
        problem["error"] = {"message": refusal.detail, "type": kind, "param": None, "code": refusal.code}
    return Reply([json_text.dumps(problem)], [(b"content-type", b"application/problem+json"), *headers], status)


async def _send(reply: Reply, request_id: bytes, send: Send) -> None:
    pieces = reply.pieces
    length = sum(map(len, pieces))
    reply.headers += [(b"content-length", b"%d" % length), (b"x-request-id", request_id)]
    await send({"type": "http.response.start", "status": reply.status, "headers": reply.headers})
    if length < _JOIN_BELOW:
        await send({"type": "http.response.body", "body": b"".join(pieces)})
        return
    for piece in pieces:
        await send({"type": "http.response.body", "body": piece, "more_body": True})
    await send({"type": "http.response.body", "body": b""})
