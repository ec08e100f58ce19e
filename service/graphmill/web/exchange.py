"""One request in progress: its body within limits, its deadline and its client's presence, and its reply."""

import asyncio
import random
import re
import time
import zlib
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

from fastapi import Depends, Request
from starlette.types import Receive, Scope

import graphmill_engine as gm
from graphmill.problems import Refusal, overloaded, past_limit
from graphmill.registry import ServedModel
from graphmill.service import Service
from graphmill.settings import spelled
from graphmill.telemetry.metrics import ModelMetrics

Value = TypeVar("Value")

_REQUEST_ID = re.compile(rb"[\w.:+/=-]{1,128}")
_WINDOW_BITS = {b"gzip": 31, b"x-gzip": 31, b"deflate": 15}
_CHUNK = 1 << 20
_WATCH_AFTER_SECONDS = 0.05


class Disconnected(Refusal):
    def __init__(self) -> None:
        super().__init__(499, "The client went away.", "disconnected")


@dataclass(slots=True)
class Reply:
    pieces: Sequence[bytes | memoryview]
    headers: list[tuple[bytes, bytes]]
    status: int = 200


class Exchange:
    # What a route found out, for the log and the metrics.
    route = ""
    status = 0
    detail = ""
    model: ServedModel | None = None
    metrics: ModelMetrics | None = None
    outcome: gm.Outcome | None = None
    samples = 0
    evaluated = 0.0

    interruption: Refusal | None = None
    """Why the request's task was cancelled, if `supervise` did that."""
    _timer: asyncio.TimerHandle | None = None
    _listener: "asyncio.Task[None] | None" = None
    _body_read = False
    _buffered = 0

    def __init__(self, service: Service, scope: Scope, receive: Receive) -> None:
        self.started = time.monotonic()
        self.service = service
        self.scope = scope
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        self._receive = receive
        given = self.headers.get(b"x-request-id")
        self.id = given if given and _REQUEST_ID.fullmatch(given) else b"%016x" % random.getrandbits(64)

    @staticmethod
    def of(request: Request) -> "Exchange":
        exchange: Exchange = request.scope["graphmill.exchange"]
        return exchange

    async def body(self, prefix: bytes = b"") -> bytes:
        """The whole body, inflated, after `prefix`."""
        pieces = [prefix] if prefix else []
        async for chunk in self.chunks("max_body_size"):
            self._buffered += len(chunk)
            self.service.buffered += len(chunk)
            # A request that is alone is never refused here, since trying again could not help it.
            if self.service.buffered > max(self.service.settings.max_buffered_size, self._buffered):
                raise overloaded("max_buffered_size", "The requests in progress fill the server's buffers.")
            pieces.append(chunk)
        return b"".join(pieces)

    async def chunks(self, setting: str) -> AsyncIterator[bytes]:
        """The body as it arrives, inflated. Neither form may be larger than the setting of this name."""
        most: int = getattr(self.service.settings, setting)
        if (declared := int(self.headers.get(b"content-length", 0))) > most:
            raise past_limit(setting, f"The body has {declared:,} bytes, but the limit is {most:,}.")
        coding = self.headers.get(b"content-encoding")
        inflater = _Inflater(coding.lower()) if coding and coding.lower() != b"identity" else None
        received = delivered = 0
        while not self._body_read:
            message = await (self._receive() if self._timer else self._receive_in_time())
            if message["type"] != "http.request":
                raise Disconnected
            self._body_read = not message.get("more_body")
            data = message.get("body", b"")
            received += len(data)
            for chunk in inflater.inflate(data) if inflater else (data,):
                delivered += len(chunk)
                if delivered > most:
                    raise past_limit(setting, f"The body{', inflated,' * bool(inflater)} is over {most:,} bytes.")
                yield chunk
                if inflater:
                    await asyncio.sleep(0)
            if received > most:
                raise past_limit(setting, f"The body is over {most:,} bytes.")
        if inflater and received:
            inflater.finish()

    async def compressed(self, reply: Reply) -> Reply:
        """Compress for a client that asks for one coding by name.

        Many list several by default, and for tensors on a fast network that would cost more time than it saves.
        """
        coding = self.headers.get(b"accept-encoding", b"").lower()
        if coding in _WINDOW_BITS:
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
        self.service.buffered -= self._buffered
        self._buffered = 0
        if self._timer:
            self._timer.cancel()
        if self._listener:
            self._listener.cancel()
        self._timer = self._listener = None  # They refer to this exchange, which holds the model and the results.

    def _look(self, task: "asyncio.Task[Any]") -> None:
        left = self.started + self.service.settings.timeout - time.monotonic()
        if left <= 0:
            self._interrupt(task, self._timed_out())
            return
        if self._body_read and not self._listener:
            self._listener = asyncio.create_task(self._listen(task))
        wait = left if self._listener else min(left, _WATCH_AFTER_SECONDS)
        self._timer = asyncio.get_running_loop().call_later(wait, self._look, task)

    async def _listen(self, task: "asyncio.Task[Any]") -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        self._interrupt(task, Disconnected())

    def _interrupt(self, task: "asyncio.Task[Any]", reason: Refusal) -> None:
        if not self.interruption:
            self.interruption = reason
            task.cancel()

    async def _receive_in_time(self) -> Any:
        try:
            async with asyncio.timeout(self.service.settings.timeout):
                return await self._receive()
        except TimeoutError:
            raise self._timed_out() from None

    def _timed_out(self) -> Refusal:
        detail = f"The deadline of {self.service.settings.timeout:g} seconds passed."
        return Refusal(408, f"{detail} The server's setting is {spelled('timeout')}.", "timeout")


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
                chunk = self._stream.decompress(data, _CHUNK)
            except zlib.error as error:
                raise Refusal(400, f"The body is not valid {self._name}: {error}.", "malformed") from None
            data = self._stream.unused_data if self._stream.eof else self._stream.unconsumed_tail
            full = len(chunk) == _CHUNK and not self._stream.eof
            yield chunk

    def finish(self) -> None:
        if not self._stream.eof:
            raise Refusal(400, f"The {self._name} body is cut short.", "malformed")


async def compute(large: bool, function: Callable[..., Value], *arguments: Any) -> Value:
    """Call a function, in a thread if it would hold up the other requests."""
    return await asyncio.to_thread(function, *arguments) if large else function(*arguments)


async def _service(request: Request) -> Service:
    return Exchange.of(request).service


ServiceDependency = Annotated[Service, Depends(_service)]
