"""The two clients. Their methods are the functions of `calls`, and they differ only in how they wait for a reply."""

import asyncio
import functools
import inspect
import itertools
import ssl
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from pathlib import Path
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar, get_args

import httpx

from graphmill.client import calls, sending
from graphmill.client.calls import Call, Value
from graphmill.client.retries import wait_or_raise

Arguments = ParamSpec("Arguments")
Http = TypeVar("Http", httpx.Client, httpx.AsyncClient)


def _blocking(call: Callable[Arguments, Call[Value]]) -> Callable[Concatenate["Client", Arguments], Value]:
    def method(self: "Client", /, *arguments: Arguments.args, **keywords: Arguments.kwargs) -> Value:
        return self._send(call(*arguments, **keywords))

    return _documented_like(call, method)


def _awaited(
    call: Callable[Arguments, Call[Value]],
) -> Callable[Concatenate["AsyncClient", Arguments], Coroutine[Any, Any, Value]]:
    async def method(self: "AsyncClient", /, *arguments: Arguments.args, **keywords: Arguments.kwargs) -> Value:
        return await self._send(call(*arguments, **keywords))

    return _documented_like(call, method)


def _documented_like(call: Callable[..., Any], method: Value) -> Value:
    """Give a method its call's name, docstring and parameters, for `help` and for editors."""
    signature, self = inspect.signature(call), inspect.Parameter("self", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    wrapper: Any = functools.update_wrapper(method, call)  # type: ignore[arg-type]
    (result,) = get_args(signature.return_annotation)
    wrapper.__signature__ = inspect.Signature([self, *signature.parameters.values()], return_annotation=result)
    return method


class _Session(Generic[Http]):
    _http_class: type[Http]

    def __init__(
        self,
        url: str = "http://127.0.0.1:8000",
        *,
        key: str | None = None,
        timeout: float | None = 330,
        retries: int = 4,
        tls: ssl.SSLContext | None = None,
    ) -> None:
        if not url.lower().startswith(("http://", "https://")):
            raise ValueError(f"The URL should start with http:// or https://, but is {url!r}.")
        headers = {"authorization": f"Bearer {key.strip()}"} if key else {}
        # Many calls at once wait their turn for a connection, however long the queue.
        timeouts = httpx.Timeout(timeout, connect=min(timeout or 10, 10), pool=None)
        self._http: Http = self._http_class(base_url=url, headers=headers, timeout=timeouts, verify=tls or True)
        self._retries = retries


class Client(_Session[httpx.Client]):
    """A connection to a graphmill server, safe to share between threads.

    `timeout` is the longest silence in seconds, by default a little over the server's own deadline. `retries` counts
    the further attempts after overload or a lost connection. `tls` holds a private authority or a client certificate.
    """

    _http_class = httpx.Client
    upload = _blocking(calls.upload)
    promote = _blocking(calls.promote)
    evaluate = _blocking(calls.evaluate)
    evaluate_graph = _blocking(calls.evaluate_graph)
    profile = _blocking(calls.profile)
    describe = _blocking(calls.describe)
    delete = _blocking(calls.delete)
    models = _blocking(calls.models)
    devices = _blocking(calls.devices)

    def close(self) -> None:
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _send(self, call: Call[Value]) -> Value:
        attempts = itertools.count()
        while True:
            content = sending.chunks(call.content) if isinstance(call.content, Path) else call.content
            outcome: httpx.Response | httpx.RequestError
            try:
                outcome = self._http.request(**_request(call), content=content)
                if outcome.is_success:
                    return call.result(outcome)
            except httpx.RequestError as error:
                outcome = error
            time.sleep(wait_or_raise(call.method, outcome, next(attempts), self._retries))


class AsyncClient(_Session[httpx.AsyncClient]):
    """`Client` for asyncio."""

    _http_class = httpx.AsyncClient
    upload = _awaited(calls.upload)
    promote = _awaited(calls.promote)
    evaluate = _awaited(calls.evaluate)
    evaluate_graph = _awaited(calls.evaluate_graph)
    profile = _awaited(calls.profile)
    describe = _awaited(calls.describe)
    delete = _awaited(calls.delete)
    models = _awaited(calls.models)
    devices = _awaited(calls.devices)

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


def _request(call: Call[Any]) -> dict[str, Any]:
    headers = {"accept": "application/x-npz" if call.parts else "application/json"}
    if isinstance(call.content, Path):
        # With the length, the server refuses a file that is too large before it is sent.
        headers["content-length"] = str(sending.length(call.content))
    return {
        "method": call.method,
        "url": call.path,
        "params": {key: value for key, value in call.query.items() if value is not None},
        "files": call.parts,
        "headers": headers,
    }


async def _chunks_off_loop(path: Path) -> AsyncIterator[bytes]:
    chunks = sending.chunks(path)
    while chunk := await asyncio.to_thread(next, chunks, b""):
        yield chunk
