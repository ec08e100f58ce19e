"""Real servers on loopback, for tests."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx
import uvicorn

from graphmill.models.catalog import Catalog
from graphmill.settings import Settings
from graphmill.web.app import create_app
from graphmill.web.server import configure, listen, with_grpc_port

EXAMPLES = Path(__file__).parents[2] / "examples"
COMMAND = [sys.executable, "-m", "graphmill"]
# Making an SSL context takes longer than most tests do.
_NO_TLS = httpx.create_ssl_context(verify=False)


@dataclass
class Server:
    url: str
    client: httpx.Client
    store: Path
    process: subprocess.Popen | None = None
    log: Path | None = None
    grpc_address: str | None = None

    @property
    def address(self):
        return self.url.partition("://")[2]

    @property
    def port(self):
        return int(self.url.rpartition(":")[2])

    def log_lines(self):
        return [json.loads(line) for line in self.log.read_text().splitlines(keepends=True) if line.endswith("\n")]


def connect(url):
    return httpx.Client(base_url=url, timeout=60, verify=_NO_TLS, trust_env=False)


def eventually(condition, seconds=30):
    """Wait for a true value, and return it."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "The condition never came true."
        time.sleep(0.01)
    return value


def begin_upload(server, name, incoming):
    """A connection that has sent part of a model, which the server has written into the folder `incoming`."""
    connection = socket.create_connection(("127.0.0.1", server.port))
    head = f"PUT /v1/models/{name} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {8 << 20}\r\n\r\n"
    # What has been sent is a whole model already, so only the missing bytes tell that it is not the file.
    connection.sendall(head.encode() + (EXAMPLES / "affine.json").read_bytes().ljust(3 << 20))
    eventually(lambda: any(path.stat().st_size > 1 << 20 for path in incoming.iterdir()))
    return connection


@contextmanager
def start_server(folder, **settings):
    """A server on a thread of this process, with its store in `folder`."""
    settings = Settings(**{"port": 0, "store": folder / "store", "device": ["cpu"], "log_level": "error", **settings})
    with tempfile.TemporaryDirectory() as scratch, listen(settings) as listener, with_grpc_port(settings) as settings:
        Catalog(settings, Path(scratch)).open()
        server = uvicorn.Server(configure(settings, create_app(settings, Path(scratch))))
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        url = f"{'https' if settings.tls_certificate else 'http'}://127.0.0.1:{listener.getsockname()[1]}"
        thread.start()
        try:
            eventually(lambda: server.started)
            with connect(url) as client:
                yield Server(url, client, settings.store, grpc_address=f"127.0.0.1:{settings.grpc_port}")
        finally:
            server.should_exit = True
            thread.join(60)


@contextmanager
def spawn_server(folder, *flags, environment=None, **popen):
    """`graphmill serve` as a process, with its store and its log in `folder`."""
    store = folder / "store"
    command = [*COMMAND, "serve", "--port", "0", "--store", store, "--device", "cpu", *flags]
    with tempfile.NamedTemporaryFile(dir=folder, suffix=".log", delete=False) as log:
        variables = {**os.environ, "TMPDIR": str(folder), **(environment or {})}
        process = subprocess.Popen([str(word) for word in command], stderr=log, env=variables, **popen)
    log = Path(log.name)

    def announced():
        assert process.poll() is None, log.read_text()
        return log.read_text().partition("Serving on ")[2].partition('"')[0]

    try:
        url = eventually(announced, 60)
        with connect(url) as client:
            eventually(lambda: client.get("/v2/health/ready").status_code == 200)
            yield Server(url, client, store, process, log, log.read_text().partition('"grpc":"')[2].partition('"')[0])
    finally:
        process.terminate()
        try:
            process.wait(60)
        finally:
            process.kill()
