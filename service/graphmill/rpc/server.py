"""One process's gRPC server, on the event loop that serves HTTP."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import grpc
from grpc import StatusCode

import graphmill_engine as gm
from graphmill.dataplane.plane import DataPlane
from graphmill.errors import timed_out
from graphmill.rpc import encoding
from graphmill.rpc.calls import Call, Context
from graphmill.rpc.methods import HEALTH, INFERENCE, METHODS, Method, health_of
from graphmill.rpc.streaming import InferenceStream
from graphmill.settings import Settings

if TYPE_CHECKING:
    from graphmill.telemetry.traces import Traces

_STREAM_INFER = f"/{INFERENCE}/ModelStreamInfer"
_WATCH = f"/{HEALTH}/Watch"
_WATCH_SECONDS = 0.5
_LEEWAY_BYTES = 64 << 20
"""gRPC lets through this much more than the body limit, so that the refusal is ours and can name the setting."""


class RpcServer:
    def __init__(self, plane: DataPlane, traces: "Traces | None") -> None:
        self._plane = plane
        self._new_call = partial(Call, plane, traces)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        settings = self._plane.settings
        self._stopping: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        server = grpc.aio.server(options=_options(settings))
        self._add_handlers(server)
        address = f"[{settings.host}]" if ":" in settings.host else settings.host
        address += f":{settings.grpc_port}"
        try:
            if credentials := _credentials(settings):
                server.add_secure_port(address, credentials)
            else:
                server.add_insecure_port(address)
        except RuntimeError:
            raise gm.InputError(f"Cannot serve gRPC on {address}.") from None
        await server.start()

        async def drain() -> None:
            await self._stopping
            await server.stop(settings.drain_seconds)

        draining = asyncio.create_task(drain())
        try:
            yield
        finally:
            self.stop()
            await draining

    def stop(self) -> None:
        """Take no more calls, and give those in progress their time. Leaving `running` waits for them."""
        if not self._stopping.done():
            self._stopping.set_result(None)

    def _add_handlers(self, server: grpc.aio.Server) -> None:
        # Every method is declared to take a stream. It then starts before its message is read, and can check the key.
        handlers: dict[str, Any] = {
            name: grpc.stream_unary_rpc_method_handler(partial(self._answer, name, method))
            for name, method in METHODS.items()
        }
        handlers[_STREAM_INFER] = grpc.stream_stream_rpc_method_handler(self._stream)
        handlers[_WATCH] = grpc.stream_stream_rpc_method_handler(self._watch)
        server.add_generic_rpc_handlers([_Handlers(handlers)])

    async def _answer(self, name: str, method: Method, _: object, context: Context) -> bytes:
        call, seconds = self._new_call(context, name, method.scope), self._plane.settings.timeout
        try:
            call.check_key()
            async with asyncio.timeout(seconds) as deadline:
                message = call.admit(await context.read())
                if not method.timed:
                    deadline.reschedule(None)
                return await method.answer(call, message)
        except asyncio.CancelledError as error:
            call.fail(error)
            raise
        except Exception as error:
            call.fail(timed_out(seconds) if isinstance(error, TimeoutError) else error)
        finally:
            call.close()
        await context.abort(call.code, call.detail, (("x-request-id", call.id),))

    async def _stream(self, _: object, context: Context) -> None:
        new_call = partial(self._new_call, context, _STREAM_INFER, "evaluate")
        opening = new_call()
        try:
            opening.check_key()
        except gm.GraphmillError as error:
            opening.fail(error)
            opening.close()
            await context.abort(opening.code, opening.detail)
        code, detail = await InferenceStream(context, new_call, self._stopping).run()
        if code is not StatusCode.OK:
            await context.abort(code, detail)

    async def _watch(self, _: object, context: Context) -> None:
        """Tell a service's health at once, and then whenever it changes."""
        call, told = self._new_call(context, _WATCH, None), None
        try:
            service = encoding.parse("HealthRequest", call.admit(await context.read())).service
        except gm.GraphmillError as error:
            call.fail(error)
            await context.abort(call.code, call.detail)
        finally:
            call.close()
        while not self._stopping.done():
            if (status := health_of(self._plane, service)) != told:
                await context.write(encoding.serialize("HealthResponse", {"status": (told := status)}))
            await asyncio.wait([self._stopping], timeout=_WATCH_SECONDS)
        await context.write(encoding.serialize("HealthResponse", {"status": "NOT_SERVING"}))


class _Handlers(grpc.GenericRpcHandler):
    def __init__(self, handlers: dict[str, Any]) -> None:
        self._handlers = handlers

    def service(self, handler_call_details: grpc.HandlerCallDetails) -> Any:
        return self._handlers.get(handler_call_details.method)


def _options(settings: Settings) -> list[tuple[str, int]]:
    return [
        ("grpc.max_receive_message_length", min(settings.max_body_size + _LEEWAY_BYTES, (1 << 31) - 1)),
        ("grpc.max_send_message_length", -1),
        # The workers listen on one port, and the kernel shares the connections among them.
        ("grpc.so_reuseport", 1),
        # Clients behind a load balancer ping to keep their connections, and by default would be sent away for it.
        ("grpc.keepalive_permit_without_calls", 1),
        ("grpc.http2.min_ping_interval_without_data_ms", 5000),
    ]


def _credentials(settings: Settings) -> grpc.ServerCredentials | None:
    if not settings.tls_certificate:
        return None
    pair = (settings.tls_key or settings.tls_certificate).read_bytes(), settings.tls_certificate.read_bytes()
    authority = settings.tls_client_ca.read_bytes() if settings.tls_client_ca else None
    return grpc.ssl_server_credentials([pair], authority, require_client_auth=authority is not None)
