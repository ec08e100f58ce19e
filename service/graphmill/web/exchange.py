"""One HTTP request in progress: its body within limits, its deadline and its client's presence, and its reply.

The gateway makes an `Exchange` for each request. Its `ticket` is the part that the data plane sees.
"""

import asyncio
import time
import zlib
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from fastapi import Depends, Request
from starlette.types import Message, Receive, Scope

from graphmill.dataplane.offloading import compute
from graphmill.dataplane.plane import DataPlane, Ticket
from graphmill.errors import MalformedError, past_limit, timed_out
from graphmill.telemetry import logs
from graphmill.web.problems import Refusal
from graphmill.wire.layouts import Layouts

_WINDOW_BITS = {b"gzip": 31, b"x-gzip": 31, b"deflate": 15}
_PIECE_BYTES = 1 << 20
_WATCH_AFTER_SECONDS = 0.05
_DISCONNECTED = (499, "The client went away.", "disconnected")


@dataclass(slots=True)
class Reply:
    pieces: Sequence[bytes | memoryview]
    headers: list[tuple[bytes, bytes]]
    status: int = 200
    detail: str = ""
    """Of an error, for the log."""

    def all_headers(self, request_id: bytes) -> list[tuple[bytes, bytes]]:
        return [*self.headers, (b"content-length", b"%d" % sum(map(len, self.pieces))), (b"x-request-id", request_id)]


def wanted_coding(headers: Mapping[bytes, bytes]) -> bytes | None:
    """A reply is compressed for a client that asks for one coding by name.

    Many list several by default, and for tensors on a fast network that would cost more time than it saves.
    """
    coding = headers.get(b"accept-encoding", b"").lower()
    return coding if coding in _WINDOW_BITS else None


class Exchange:
    # What a route found out, for the log and the metrics.
    route = ""
    status = 0
    detail = ""

    interruption: Exception | None = None
    """Why the request's task was cancelled, if `supervise` did that."""
    _timer: asyncio.TimerHandle | None = None
    _listener: "asyncio.Task[None] | None" = None
    _body_read = False

    def __init__(self, plane: DataPlane, layouts: Layouts, scope: Scope, receive: Receive) -> None:
        self.ticket = Ticket()
        self.plane = plane
        self.layouts = layouts
        self.scope = scope
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        self._receive = receive
        self.id = logs.request_id(self.headers.get(b"x-request-id"))

    @staticmethod
    def of(request: Request) -> "Exchange":
        exchange: Exchange = request.scope["graphmill.exchange"]
        return exchange

    async def body(self, prefix: bytes = b"") -> bytes:
        """The whole body, inflated, after `prefix`."""
        pieces = [prefix] if prefix else []
        declared = self.headers.get(b"content-length")
        if declared and b"content-encoding" not in self.headers and int(declared) <= self.plane.settings.max_body_size:
            # The usual case: the HTTP server itself keeps a body to its declared length.
            while not self._body_read:
                pieces.append(piece := self._take(await (self._receive() if self._timer else self._receive_in_time())))
                self.plane.reserve(self.ticket, len(piece))
            return b"".join(pieces)
        async for piece in self.body_pieces("max_body_size"):
            self.plane.reserve(self.ticket, len(piece))
            pieces.append(piece)
        return b"".join(pieces)

    async def body_pieces(self, setting: str) -> AsyncIterator[bytes]:
        """The body as it arrives, inflated. Neither form may be larger than the setting of this name."""
        most: int = getattr(self.plane.settings, setting)
        if (declared := int(self.headers.get(b"content-length", 0))) > most:
            raise past_limit(setting, f"The body has {declared:,} bytes, but the limit is {most:,}.")
        coding = self.headers.get(b"content-encoding")
        inflater = _Inflater(coding.lower()) if coding and coding.lower() != b"identity" else None
        received = delivered = 0
        while not self._body_read:
            data = self._take(await (self._receive() if self._timer else self._receive_in_time()))
            received += len(data)
            for piece in inflater.inflate(data) if inflater else (data,):
                delivered += len(piece)
                if delivered > most:
                    raise past_limit(setting, f"The body{', inflated,' * bool(inflater)} is over {most:,} bytes.")
                yield piece
                if inflater:
                    await asyncio.sleep(0)
            if received > most:
                raise past_limit(setting, f"The body is over {most:,} bytes.")
        if inflater and received:
            inflater.finish()

    def refuse_form(self, kind: str, curl_flag: str) -> None:
        """For a route whose body is one file, which people often send as a form."""
        if self.headers.get(b"content-type", b"").lower().startswith(b"multipart/"):
            raise Refusal(415, f"The body should be the {kind} file itself, not a form. With curl, use {curl_flag}.")

    async def compressed(self, reply: Reply) -> Reply:
        if coding := wanted_coding(self.headers):
            data = b"".join(reply.pieces)
            reply.pieces = [await compute(len(data) > 1 << 16, zlib.compress, data, 1, _WINDOW_BITS[coding])]
            reply.headers += [(b"content-encoding", coding), (b"vary", b"accept-encoding")]
        return reply

    def supervise(self) -> None:
        """Cancel the current task if the client goes away or the server's timeout passes.

        Listening takes a task of its own, which most requests are over too soon to need.
        """
        task = asyncio.current_task()
        assert task
        self._timer = asyncio.get_running_loop().call_later(_WATCH_AFTER_SECONDS, self._look, task)

    def close(self) -> None:
        self.plane.release(self.ticket)
        if self._timer:
            self._timer.cancel()
        if self._listener:
            self._listener.cancel()
        self._timer = self._listener = None  # They refer to this exchange, which holds the model and the results.

    def _take(self, message: Message) -> bytes:
        if message["type"] != "http.request":
            raise Refusal(*_DISCONNECTED)
        self._body_read = not message.get("more_body")
        data: bytes = message.get("body", b"")
        return data

    def _look(self, task: "asyncio.Task[Any]") -> None:
        left = self.ticket.started + self.plane.settings.timeout - time.monotonic()
        if left <= 0:
            self._interrupt(task, timed_out(self.plane.settings.timeout))
            return
        if self._body_read and not self._listener:
            self._listener = asyncio.create_task(self._listen(task))
        wait = left if self._listener else min(left, _WATCH_AFTER_SECONDS)
        self._timer = asyncio.get_running_loop().call_later(wait, self._look, task)

    async def _listen(self, task: "asyncio.Task[Any]") -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        self._interrupt(task, Refusal(*_DISCONNECTED))

    def _interrupt(self, task: "asyncio.Task[Any]", reason: Exception) -> None:
        if not self.interruption:
            self.interruption = reason
            task.cancel()

    async def _receive_in_time(self) -> Any:
        try:
            async with asyncio.timeout(self.plane.settings.timeout):
                return await self._receive()
        except TimeoutError:
            raise timed_out(self.plane.settings.timeout) from None


class _Inflater:
    def __init__(self, coding: bytes) -> None:
        self._name = coding[:40].decode("latin-1")
        if coding not in _WINDOW_BITS:
            raise Refusal(415, f"The Content-Encoding should be gzip or deflate, but is {self._name!r}.")
        self._bits = _WINDOW_BITS[coding]
        self._stream = zlib.decompressobj(self._bits)

    def inflate(self, data: bytes) -> Iterator[bytes]:
        """A megabyte at a time, so that a small body cannot fill the memory before it is measured."""
        full = False
        while data or full:
            if self._stream.eof:  # A gzip file may have several members.
                self._stream = zlib.decompressobj(self._bits)
            try:
                piece = self._stream.decompress(data, _PIECE_BYTES)
            except zlib.error as error:
                raise MalformedError(f"The body is not valid {self._name}: {error}.") from None
            data = self._stream.unused_data if self._stream.eof else self._stream.unconsumed_tail
            full = len(piece) == _PIECE_BYTES and not self._stream.eof
            yield piece

    def finish(self) -> None:
        if not self._stream.eof:
            raise MalformedError(f"The {self._name} body is cut short.")


async def _plane(request: Request) -> DataPlane:
    return Exchange.of(request).plane


Plane = Annotated[DataPlane, Depends(_plane)]
