"""Putting one worker's ASGI application together: the gateway in front, and FastAPI's routes behind it."""

import asyncio
import signal
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING, Any

from fastapi import Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

import graphmill_engine as gm
from graphmill.dataplane.plane import DataPlane
from graphmill.settings import Settings
from graphmill.telemetry import logs
from graphmill.web import openapi, queries, routes_console, routes_data, routes_v1, routes_v2
from graphmill.web.exchange import Exchange
from graphmill.web.gateway import Gateway, failure
from graphmill.web.problems import Refusal
from graphmill.web.protocol import EXPRESS_LANE
from graphmill.wire import schemas

if TYPE_CHECKING:
    from graphmill.telemetry.traces import Traces

ROUTERS = [routes_v1.router, routes_data.router, routes_v2.router, routes_console.router]


def create_app(settings: Settings, scratch: Path) -> ASGIApp:
    """One worker's application, with the settings' files compiled. `Catalog.open` must have run on `scratch`."""
    traces = None
    if settings.traces:
        try:
            from graphmill.telemetry.traces import Traces
        except ImportError:
            raise gm.InputError("Traces need OpenTelemetry: pip install 'graphmill[otel]'.") from None
        traces = Traces()
    plane = DataPlane(settings, scratch)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[dict[str, Any]]:
        async with plane.running(), _serving_grpc(plane, traces):
            yield {EXPRESS_LANE: gateway.express_lane}
        if traces:
            await asyncio.to_thread(traces.close)
        logs.finish()

    gateway = Gateway(plane, create_api(lifespan), traces)
    app: ASGIApp = gateway
    if settings.allowed_origins:
        origins = [origin.lower().rstrip("/") for origin in settings.allowed_origins]
        app = CORSMiddleware(app, origins, allow_methods=["*"], allow_headers=["*"], expose_headers=["*"])
    return app


@asynccontextmanager
async def _serving_grpc(plane: DataPlane, traces: "Traces | None") -> AsyncIterator[None]:
    if plane.settings.grpc_port is None:
        yield
        return
    from graphmill.rpc.server import RpcServer

    server = RpcServer(plane, traces)
    async with server.running():
        # uvicorn tells an application of the end only once HTTP has drained. The two should drain side by side.
        with _also_on_exit_signal(server.stop):
            yield


@contextmanager
def _also_on_exit_signal(action: Callable[[], None]) -> Iterator[None]:
    """Run an action on the event loop at SIGINT or SIGTERM, beside the handlers that these have."""
    loop = asyncio.get_running_loop()

    def handle(number: int, frame: FrameType | None) -> None:
        loop.call_soon_threadsafe(action)
        handlers[number](number, frame)

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    handlers: dict[int, Any] = {number: signal.getsignal(number) for number in numbers}
    for number in numbers:
        signal.signal(number, handle)
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, handlers[number])


def create_api(lifespan: Callable[[FastAPI], AbstractAsyncContextManager[Any]] | None = None) -> FastAPI:
    """The routes that go through FastAPI, and the OpenAPI document of all the routes."""
    api = openapi.DocumentedApi(
        lifespan=lifespan,
        dependencies=[Depends(queries.check_query)],
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
        generate_unique_id_function=lambda route: route.name,
    )
    for router in ROUTERS:
        api.include_router(router)
    for kind in (Refusal, gm.GraphmillError, HTTPException, RequestValidationError, MemoryError, Exception):
        api.add_exception_handler(kind, _answer_error)
    return api


async def _answer_error(request: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        error = gm.InputError(schemas.explained(error.errors()))
    elif isinstance(error, HTTPException):
        error = _routing_refusal(request, error)
    reply = failure(Exchange.of(request), error)
    return Response(reply.pieces[0], reply.status, {name.decode(): value.decode() for name, value in reply.headers})


def _routing_refusal(request: Request, error: HTTPException) -> Refusal:
    path = request.scope["path"][:200]
    if error.status_code == 404:
        return Refusal(404, f"There is no route {path!r}. /openapi.json lists them.")
    if error.status_code == 405:
        # The router names the methods of the first route that it finds, but a path may have several.
        documented = request.app.openapi()["paths"].get(getattr(request.scope.get("route"), "path", ""), {})
        allowed = ", ".join(documented).upper() or (error.headers or {}).get("Allow", "GET")
        return Refusal(405, f"{path!r} takes {allowed}, not {request.method}.", headers={"allow": allowed})
    return Refusal(error.status_code, error.detail, headers=error.headers)
