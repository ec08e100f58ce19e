"""The two clients. They differ only in how they wait."""

import asyncio
import itertools
import ssl
import time
from collections.abc import AsyncIterator, Iterator, Mapping
from pathlib import Path
from typing import Any, Self, Unpack

import httpx

import graphmill_engine as gm
from graphmill.client import calls
from graphmill.client.calls import Asking, Call, Document, ModelFile, Value
from graphmill.client.retries import wait_or_raise

_LOCAL = "http://127.0.0.1:8000"
_CHUNK = 1 << 20


class Client:
    """A connection to a graphmill server, safe to share between threads.

    `timeout` is the longest silence in seconds, by default a little over the server's own deadline. `retries` counts
    the further attempts after overload or a lost connection. `tls` holds a private authority or a client certificate.
    """

    def __init__(
        self,
        url: str = _LOCAL,
        *,
        key: str | None = None,
        timeout: float | None = 330,
        retries: int = 4,
        tls: ssl.SSLContext | None = None,
    ) -> None:
        self._http = httpx.Client(**_connection(url, key, timeout, tls))
        self._retries = retries

    def upload(self, name: str, model: ModelFile) -> Document:
        """Store a model as the next version, and describe it. `model` is a path, a file's content, or graph JSON."""
        return self._send(calls.upload(name, model))

    def evaluate(
        self,
        name: str,
        inputs: Mapping[str, Any] | None = None,
        *,
        version: int | None = None,
        **asking: Unpack[Asking],
    ) -> gm.Result:
        """Evaluate a stored model. A list of arrays is a batch of sequences, in and out."""
        return self._send(calls.evaluate(name, version, inputs, asking))

    def evaluate_graph(
        self, graph: ModelFile, inputs: Mapping[str, Any] | None = None, **asking: Unpack[Asking]
    ) -> gm.Result:
        """Evaluate a graph without storing it."""
        return self._send(calls.evaluate_graph(graph, inputs, asking))

    def describe(self, name: str, *, version: int | None = None, nodes: bool = False) -> Document:
        """A model's versions, inputs, outputs and parameters, and if asked every node."""
        return self._send(calls.describe(name, version, nodes))

    def delete(self, name: str, *, version: int | None = None) -> None:
        """Remove one version, or by default all of them."""
        self._send(calls.delete(name, version))

    def models(self) -> list[Document]:
        """Every stored model."""
        return self._send(calls.models())

    def devices(self) -> list[Document]:
        """Each device's state, queue, memory and resident models."""
        return self._send(calls.devices())

    def close(self) -> None:
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _send(self, call: Call[Value]) -> Value:
        attempts = itertools.count()
        while True:
            content = _chunks(call.content) if isinstance(call.content, Path) else call.content
            outcome: httpx.Response | httpx.RequestError
            try:
                outcome = self._http.request(**_request(call), content=content)
                if outcome.is_success:
                    return call.result(outcome)
            except httpx.RequestError as error:
                outcome = error
            time.sleep(wait_or_raise(call.method, outcome, next(attempts), self._retries))


class AsyncClient:
    """`Client` for asyncio."""

    def __init__(
        self,
        url: str = _LOCAL,
        *,
        key: str | None = None,
        timeout: float | None = 330,
        retries: int = 4,
        tls: ssl.SSLContext | None = None,
    ) -> None:
        self._http = httpx.AsyncClient(**_connection(url, key, timeout, tls))
        self._retries = retries

    async def upload(self, name: str, model: ModelFile) -> Document:
        """Store a model as the next version, and describe it. `model` is a path, a file's content, or graph JSON."""
        return await self._send(calls.upload(name, model))

    async def evaluate(
        self,
        name: str,
        inputs: Mapping[str, Any] | None = None,
        *,
        version: int | None = None,
        **asking: Unpack[Asking],
    ) -> gm.Result:
        """Evaluate a stored model. A list of arrays is a batch of sequences, in and out."""
        return await self._send(calls.evaluate(name, version, inputs, asking))

    async def evaluate_graph(
        self, graph: ModelFile, inputs: Mapping[str, Any] | None = None, **asking: Unpack[Asking]
    ) -> gm.Result:
        """Evaluate a graph without storing it."""
        return await self._send(calls.evaluate_graph(graph, inputs, asking))

    async def describe(self, name: str, *, version: int | None = None, nodes: bool = False) -> Document:
        """A model's versions, inputs, outputs and parameters, and if asked every node."""
        return await self._send(calls.describe(name, version, nodes))

    async def delete(self, name: str, *, version: int | None = None) -> None:
        """Remove one version, or by default all of them."""
        await self._send(calls.delete(name, version))

    async def models(self) -> list[Document]:
        """Every stored model."""
        return await self._send(calls.models())

    async def devices(self) -> list[Document]:
        """Each device's state, queue, memory and resident models."""
        return await self._send(calls.devices())

    async def close(self) -> None:
        await self._http.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _send(self, call: Call[Value]) -> Value:
        attempts = itertools.count()
        while True:
            content = _chunks_off_loop(call.content) if isinstance(call.content, Path) else call.content
            outcome: httpx.Response | httpx.RequestError
            try:
                outcome = await self._http.request(**_request(call), content=content)
                if outcome.is_success:
                    return call.result(outcome)
            except httpx.RequestError as error:
                outcome = error
            await asyncio.sleep(wait_or_raise(call.method, outcome, next(attempts), self._retries))


def _connection(url: str, key: str | None, timeout: float | None, tls: ssl.SSLContext | None) -> dict[str, Any]:
    if not url.lower().startswith(("http://", "https://")):
        raise ValueError(f"The URL should start with http:// or https://, but is {url!r}.")
    return {
        "base_url": url,
        "headers": {"authorization": f"Bearer {key.strip()}"} if key else {},
        # Many calls at once wait their turn for a connection, however long the queue.
        "timeout": httpx.Timeout(timeout, connect=min(timeout or 10, 10), pool=None),
        "verify": tls or True,
    }


def _request(call: Call[Any]) -> dict[str, Any]:
    headers = {"accept": "application/x-npz" if call.parts else "application/json"}
    if isinstance(call.content, Path):
        # With the length, the server refuses a file that is too large before it is sent.
        headers["content-length"] = str(call.content.stat().st_size)
    return {
        "method": call.method,
        "url": call.path,
        "params": {key: value for key, value in call.query.items() if value is not None},
        "files": call.parts,
        "headers": headers,
    }


def _chunks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK):
            yield chunk


async def _chunks_off_loop(path: Path) -> AsyncIterator[bytes]:
    chunks = _chunks(path)
    while chunk := await asyncio.to_thread(next, chunks, b""):
        yield chunk
