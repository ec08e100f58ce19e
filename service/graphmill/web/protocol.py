"""uvicorn's HTTP/1.1, with the entrance to the express lane, and a way to send a whole reply at once.

Through ASGI a reply is two messages, whose headers are checked one by one, and two packets, each waking the client.
This leans on uvicorn's internals, so pyproject.toml bounds its version.
"""

import asyncio
import math
from typing import TYPE_CHECKING, Any

from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol, RequestResponseCycle

from graphmill.web.exchange import Reply

if TYPE_CHECKING:
    from graphmill.web.express import ExpressLane, Head

CYCLE = "graphmill.cycle"
"""The key in a request's scope of what `send_whole` needs."""
EXPRESS_LANE = "graphmill.express"
"""The key in the application's state of its express lane."""

_REST_SECONDS = 0.01
"""Many clients send a head and its body apart. The rest of a request for the express lane may take this long."""


class HttpProtocol(HttpToolsProtocol):
    """A request for the express lane is held back from uvicorn's parser, which sees it only if it is released."""

    _held = b""
    _head: "Head | None" = None
    _patience: asyncio.TimerHandle | None = None
    _parsing = False
    _answered = -math.inf

    def data_received(self, data: bytes) -> None:
        lane: ExpressLane | None = self.app_state.get(EXPRESS_LANE)
        if not self._held:
            busy = self._parsing or (self.cycle and not self.cycle.response_complete) or self.flow.write_paused
            self._head = None if busy or not lane else lane.head_of(data)
        self._held += data
        if not (lane and self._head) or len(self._held) > self._head.size:
            self.release_held()
        elif len(self._held) == self._head.size:
            self._stop_waiting()
            lane.join(self, self._head, self._held, len(self.connections) == 1)
        elif not self._patience:
            self._patience = self.loop.call_later(_REST_SECONDS, self.release_held)

    def held_request(self) -> bytes:
        return self._held

    def answer_held(self, reply: Reply, request_id: bytes) -> None:
        self._held = b""
        if not self.transport.is_closing():
            _write(self.transport, self.server_state.default_headers + reply.all_headers(request_id), reply)
        # uvicorn would replace its timer for idle connections now. Ours goes on, and looks at this when it is due.
        self._answered = self.loop.time()
        if not self.timeout_keep_alive_task:
            self.on_response_complete()

    def timeout_keep_alive_handler(self) -> None:
        if (left := self._answered + self.timeout_keep_alive - self.loop.time()) > 0:
            self.timeout_keep_alive_task = self.loop.call_later(left, self.timeout_keep_alive_handler)
        else:
            super().timeout_keep_alive_handler()

    def release_held(self) -> None:
        data, self._held = self._held, b""
        self._stop_waiting()
        if data:
            super().data_received(data)

    def _stop_waiting(self) -> None:
        if self._patience:
            self._patience.cancel()
            self._patience = None

    def on_message_begin(self) -> None:
        self._parsing = True
        super().on_message_begin()

    def on_message_complete(self) -> None:
        self._parsing = False
        super().on_message_complete()

    def shutdown(self) -> None:
        self.release_held()
        super().shutdown()

    def connection_lost(self, exc: Exception | None) -> None:
        self._held = b""
        self._stop_waiting()
        super().connection_lost(exc)

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        cycle.scope[CYCLE] = cycle  # type: ignore[literal-required]
        super()._start_asgi_task(cycle, app)


def send_whole(cycle: RequestResponseCycle, reply: Reply, request_id: bytes) -> bool:
    """Send a reply whose headers are known to be valid, unless the connection needs more care than that."""
    if cycle.disconnected or cycle.flow.write_paused or not cycle.keep_alive or cycle.scope["method"] != "POST":
        return False
    if not cycle.transport.is_closing():
        _write(cycle.transport, cycle.default_headers + reply.all_headers(request_id), reply)
    cycle.response_started = cycle.response_complete = True
    cycle.waiting_for_100_continue = False
    cycle.message_event.set()
    cycle.on_response()
    return True


def _write(transport: asyncio.Transport, headers: list[tuple[bytes, bytes]], reply: Reply) -> None:
    lines = b"\r\n".join(map(b": ".join, headers))
    transport.writelines((b"%b%b\r\n\r\n" % (STATUS_LINE[reply.status], lines), *reply.pieces))
