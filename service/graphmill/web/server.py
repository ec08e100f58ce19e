"""Running the application under uvicorn, in one process or several.

The first process opens the socket and the catalog. Each worker then builds its own application, with its own devices.
"""

import errno
import gc
import logging
import os
import signal
import socket
import ssl
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import uvicorn
from starlette.types import ASGIApp
from uvicorn.config import STARTUP_FAILURE
from uvicorn.supervisors import Multiprocess

import graphmill_engine as gm
from graphmill.dataplane import allocator
from graphmill.models.catalog import Catalog
from graphmill.models.served import wait_for
from graphmill.settings import Settings, spelled
from graphmill.telemetry import logs
from graphmill.telemetry.metrics import SHARED_FOLDER_VARIABLE
from graphmill.web.app import create_app
from graphmill.web.protocol import HttpProtocol

logger = logging.getLogger("graphmill")


def serve(settings: Settings) -> None:
    """Serve until SIGTERM or SIGINT, and then let the requests in progress finish."""
    logs.start(settings.log_level)
    # uvicorn raises the signal again once it has drained. Leaving by an exception lets the clean-up run.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: sys.exit(0))
    with ExitStack() as stack:
        stack.callback(logs.finish)
        if settings.wait_seconds:
            wait_for(settings.files, settings.wait_seconds)
        listener = stack.enter_context(listen(settings))
        settings = stack.enter_context(with_grpc_port(settings))
        scratch = stack.enter_context(_scratch_folder())
        Catalog(settings, scratch).open()
        if settings.workers == 1:
            config = configure(settings, _start(settings, scratch))
            _announce(settings, listener)
            uvicorn.Server(config).run([listener])
            return
        os.environ[SHARED_FOLDER_VARIABLE] = str(scratch)
        config = configure(settings, partial(_start_worker, settings, scratch), factory=True)
        _announce(settings, listener)
        supervisor = Multiprocess(config, [listener])
        supervisor.run()
        if any(process.exitcode == STARTUP_FAILURE for process in supervisor.processes):
            raise gm.GraphmillError("A worker could not start.")


@contextmanager
def _scratch_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="graphmill-") as folder, ExitStack() as stack:
        if sys.platform == "linux":
            import fcntl

            # systemd clears old files out of /tmp, except from a folder that is locked.
            descriptor = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            with suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield Path(folder)


def listen(settings: Settings) -> socket.socket:
    try:
        listener = socket.create_server((settings.host, settings.port), family=_family(settings), backlog=2048)
    except OSError as error:
        raise _cannot_listen(settings, settings.port, "--port", error) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


@contextmanager
def with_grpc_port(settings: Settings) -> Iterator[Settings]:
    """The settings with a gRPC port that is free, and that the system meanwhile hands to nobody else.

    gRPC cannot take over a socket, so each worker opens the port itself, with SO_REUSEPORT. Unchecked, that would also
    share it with another server, and no error would tell.
    """
    if settings.grpc_port is None:
        yield settings
        return
    if not find_spec("grpc"):
        raise gm.InputError("gRPC needs grpcio: pip install 'graphmill[grpc]'.")
    if settings.workers > 1 and sys.platform != "linux":
        raise gm.InputError("Only on Linux can several workers share the gRPC port.")
    with socket.socket(_family(settings)) as holder:
        if os.name == "posix":
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            holder.bind((settings.host, settings.grpc_port))
        except OSError as error:
            raise _cannot_listen(settings, settings.grpc_port, "--grpc-port", error) from None
        settings = settings.model_copy(update={"grpc_port": holder.getsockname()[1]})
        if sys.platform != "linux":  # Elsewhere it would keep the port from our own server too.
            holder.close()
        yield settings


def _family(settings: Settings) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in settings.host else socket.AF_INET


def _cannot_listen(settings: Settings, port: int, flag: str, error: OSError) -> gm.InputError:
    reason = os.strerror(error.errno) if error.errno and error.errno > 0 else "the address is unknown"
    remedy = f" Choose another with {flag}." if error.errno == errno.EADDRINUSE else ""
    return gm.InputError(f"Cannot listen on {settings.host}, port {port}: {reason}.{remedy}")


def configure(settings: Settings, app: ASGIApp | partial[ASGIApp], factory: bool = False) -> uvicorn.Config:
    if settings.tls_certificate:
        _check_tls(settings, settings.tls_certificate)
    return uvicorn.Config(
        app,
        factory=factory,
        interface="asgi3",
        workers=settings.workers,
        lifespan="on",
        http=HttpProtocol,
        ws="none",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        # Longer than a proxy keeps its idle connections, so that it never reuses one as we close it.
        timeout_keep_alive=75,
        timeout_graceful_shutdown=settings.drain_seconds,
        # Parsing a large model can hold the interpreter for longer than the default of five seconds.
        timeout_worker_healthcheck=120,
        ssl_certfile=settings.tls_certificate,
        ssl_keyfile=settings.tls_key,
        ssl_ca_certs=settings.tls_client_ca,
        ssl_cert_reqs=ssl.CERT_REQUIRED if settings.tls_client_ca else ssl.CERT_NONE,
    )


def _check_tls(settings: Settings, certificate: Path) -> None:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(certificate, settings.tls_key, password="")
        if settings.tls_client_ca:
            context.load_verify_locations(settings.tls_client_ca)
    except OSError as error:
        expected = f"{spelled('tls_certificate')} and its key should be PEM files that match, with no passphrase"
        raise gm.InputError(f"Cannot set up TLS: {error.strerror}. {expected}.") from None


def _start(settings: Settings, scratch: Path) -> ASGIApp:
    allocator.reuse_large_buffers()
    # What has been imported lives for ever, so the collector need not look at it again.
    gc.collect()
    gc.freeze()
    # At the default of 700, a burst of requests is collected several times while it is still in use.
    gc.set_threshold(10_000)
    return create_app(settings, scratch)


def _start_worker(settings: Settings, scratch: Path) -> ASGIApp:
    logs.start(settings.log_level)
    threading.Thread(target=_leave_with_parent, args=(os.getppid(),), daemon=True).start()
    try:
        return _start(settings, scratch)
    except (gm.GraphmillError, OSError) as error:
        logger.error("%s", error)
        logs.finish()
        sys.exit(STARTUP_FAILURE)


def _leave_with_parent(parent: int) -> None:
    """Workers whose parent was killed would hold the port against the next server."""
    while os.getppid() == parent:
        time.sleep(0.2)
    signal.raise_signal(signal.SIGTERM)


def _announce(settings: Settings, listener: socket.socket) -> None:
    host = f"[{settings.host}]" if ":" in settings.host else settings.host
    scheme = "https" if settings.tls_certificate else "http"
    message = f"Serving on {scheme}://{host}:{listener.getsockname()[1]}"
    store = settings.store.absolute() if isinstance(settings.store, Path) else settings.store
    line = {"time": time.time(), "level": "info", "message": message, "store": str(store)}
    logs.write(line if settings.grpc_port is None else {**line, "grpc": f"{host}:{settings.grpc_port}"})
