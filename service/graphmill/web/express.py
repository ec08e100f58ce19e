"""The express lane: small requests for tiny models, answered straight from the bytes on the socket.

For such a model the ASGI exchange, the task, the timers and the pool's job take longer than the model does. The lane
does without them, since nothing in it waits. It takes the same steps as `evaluating`, with the same functions, for all
the requests that arrived in one turn of the event loop. Anything unusual, and anything that fails before it has run,
goes the ordinary way from its first byte, so errors, waiting and deadlines are dealt with there alone.
"""

import asyncio
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple, Protocol

import httptools

import graphmill_engine as gm
from graphmill.dataplane.plane import DataPlane, Ticket
from graphmill.models.compiled import ServedModel
from graphmill.telemetry import logs
from graphmill.web import evaluating
from graphmill.web.access import Access
from graphmill.web.exchange import Reply, wanted_coding
from graphmill.wire import evaluation, inference
from graphmill.wire.layouts import Layouts

_MOST_HEAD_BYTES = 4096
_MOST_BODY_BYTES = 1 << 16
_UNUSUAL_HEADERS = (b"content-encoding", b"expect", b"origin", b"transfer-encoding", b"upgrade")
_HANDLERS = (evaluating.evaluate_model, evaluating.infer)
"""The routes that the lane stands in for."""
_PAUSE_REQUESTS = 64
"""After a request that the lane could not run, this many for the same path are not tried, so are decoded only once."""


class Head(NamedTuple):
    """What a request says before its body."""

    path: str
    route: str
    headers: dict[bytes, bytes]
    size: int
    """Of the head and the body together."""
    body_start: int
    name: str
    version: int | None
    json_length: int | None


class Connection(Protocol):
    def answer_held(self, reply: Reply, request_id: bytes) -> None: ...

    def release_held(self) -> None:
        """Send the request that it holds the ordinary way."""

    def held_request(self) -> bytes:
        """Empty if the request has been released meanwhile, or the client has gone."""


class _Waiting(NamedTuple):
    connection: Connection
    head: Head
    data: bytes
    ticket: Ticket


Account = Callable[[Ticket, bytes, str, str, str, int, str, dict[bytes, bytes]], None]
"""Counts and logs a request, as `Gateway.account` does."""


class ExpressLane:
    def __init__(self, plane: DataPlane, access: Access, layouts: Layouts, account: Account) -> None:
        self._plane = plane
        self._access = access
        self._layouts = layouts
        self._account = account
        self._most_body_bytes = min(_MOST_BODY_BYTES, plane.settings.max_body_size)
        self._turn: list[_Waiting] = []
        self._pauses: dict[str, int] = {}

    def head_of(self, data: bytes) -> Head | None:
        """Of the request that `data` begins with, if that may take the lane."""
        end = data.find(b"\r\n\r\n", 0, _MOST_HEAD_BYTES)
        if end < 0 or not data.startswith(b"POST /v") or (head := _read_head(data[: end + 4])) is None:
            return None
        if pause := self._pauses.get(head.path):
            self._pauses[head.path] = pause - 1
            return None
        return head if head.size - head.body_start <= self._most_body_bytes else None

    def join(self, connection: Connection, head: Head, data: bytes, alone: bool) -> None:
        """Take a whole request. Unless its connection is `alone`, others may arrive in this turn and share its run."""
        self._turn.append(_Waiting(connection, head, data, Ticket()))
        if alone:
            self._run_turn()
        elif len(self._turn) == 1:
            asyncio.get_running_loop().call_soon(self._run_turn)

    def _run_turn(self) -> None:
        turn, self._turn = self._turn, []
        by_path: dict[str, list[_Waiting]] = {}
        for waiting in turn:
            if waiting.connection.held_request() is waiting.data:
                by_path.setdefault(waiting.head.path, []).append(waiting)
        try:
            for alike in by_path.values():
                self._run(alike)
        finally:
            for waiting in turn:
                if waiting.connection.held_request() is waiting.data:
                    waiting.connection.release_held()

    def _run(self, alike: list[_Waiting]) -> None:
        """Answer those that can be, of some requests for one path."""
        first = alike[0].head
        if (model := self._plane.models.at_hand(first.name, first.version)) is None:
            return
        decoded, requests = [], []
        for waiting in alike:
            try:
                self._access.check("POST", first.path, waiting.head.headers)
                asked = self._decode(waiting.head, waiting.data, model)
            except Exception:
                continue
            if asked.chunk or asked.device or asked.timeout:
                self._pause(first.path)
                continue
            decoded.append((waiting, asked))
            requests.append(asked.request)
        outcomes = self._plane.evaluate_tiny(model, requests)
        for index, (waiting, asked) in enumerate(decoded):
            if outcome := outcomes[index]:
                self._answer(waiting, asked, model, outcome)
            else:
                self._pause(first.path)

    def _decode(self, head: Head, data: bytes, model: ServedModel) -> inference.Inference:
        body = data[head.body_start :]
        if head.route.startswith("/v2"):
            return self._layouts.decode(body, 0, head.json_length, model)
        settings = self._plane.settings
        parsed = evaluation.parse(body, head.headers.get(b"content-type", b""), settings.limits, inline=False)
        request = evaluation.decode(parsed, model.graph, settings.options)
        return inference.Inference(request, device=parsed.document.device, timeout=parsed.document.timeout)

    def _answer(self, waiting: _Waiting, asked: inference.Inference, model: ServedModel, outcome: gm.Outcome) -> None:
        connection, head, _, ticket = waiting
        request_id = logs.request_id(head.headers.get(b"x-request-id"))
        try:
            if head.route.startswith("/v2"):
                evaluating.text_numbers(self._plane, asked, outcome)
                reply = evaluating.inference_reply(asked, outcome, model)
            else:
                npz = evaluating.prefers_npz(head.headers)
                evaluating.result_numbers(self._plane, npz, outcome.result)
                reply = evaluating.evaluation_reply(npz, outcome, model)
        except Exception as error:
            reply = evaluating.failure(head.path, request_id, error)
        connection.answer_held(reply, request_id)
        ticket.note(model, asked.request, outcome)
        self._account(ticket, request_id, "POST", head.path, head.route, reply.status, reply.detail, head.headers)

    def _pause(self, path: str) -> None:
        if len(self._pauses) > 1024:
            self._pauses.clear()
        self._pauses[path] = _PAUSE_REQUESTS


class _HeadReader:
    """Takes httptools' callbacks. It is the parser that uvicorn uses, so the two agree on where a request ends."""

    def __init__(self) -> None:
        self.url = b""
        self.headers: dict[bytes, bytes] = {}
        self.heads = 0
        self.overrun = False

    def on_url(self, url: bytes) -> None:
        self.url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers[name.lower()] = value.rstrip(b" \t")

    def on_headers_complete(self) -> None:
        self.heads += 1

    def on_body(self, body: bytes) -> None:
        self.overrun = True


@lru_cache(maxsize=1024)
def _read_head(text: bytes) -> Head | None:
    reader = _HeadReader()
    parser = httptools.HttpRequestParser(reader)
    try:
        parser.feed_data(text)
        path, headers = reader.url.decode("ascii"), reader.headers
        plain = reader.heads == 1 and not reader.overrun and not any(mark in path for mark in "%?#")
        if not (plain and parser.get_http_version() == "1.1" and parser.should_keep_alive()):
            return None
        if any(name in headers for name in _UNUSUAL_HEADERS) or wanted_coding(headers):
            return None
        found = evaluating.match(path)
        if not (found and found[1] in _HANDLERS and int(headers.get(b"content-length", 0))):
            return None
        route, _, (name, *version) = found
        number = inference.version_number(name, version[0]) if version else None
        json_length = inference.json_length(headers.get(evaluating.JSON_LENGTH))
    except (httptools.HttpParserError, httptools.HttpParserUpgrade, ValueError, gm.GraphmillError):
        return None
    size = len(text) + int(headers[b"content-length"])
    return Head(path, route, headers, size, len(text), name, number, json_length)
