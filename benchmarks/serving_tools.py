"""What the serving benchmarks share: servers on loopback, and wrk."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx

_WRK_SCRIPT = """
wrk.method = "POST"
wrk.body = io.open(%(body)s, "rb"):read("*a")
%(headers)s
function done(summary, latency)
  local e = summary.errors
  io.write(string.format('\\n{"rate": %%f, "p50": %%f, "p99": %%f, "errors": %%d}\\n',
    summary.requests / summary.duration * 1e6, latency:percentile(50) / 1e3, latency:percentile(99) / 1e3,
    e.connect + e.read + e.write + e.status + e.timeout))
end
"""


@dataclass
class Server:
    url: str
    process: subprocess.Popen


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def connect(server):
    return httpx.Client(base_url=server.url, timeout=120, trust_env=False)


@contextmanager
def running(command, port, probe, log, **variables):
    """A server in a process group of its own, once the path `probe` answers."""
    environment = {**os.environ, "ORT_DISABLE_TELEMETRY": "1", **{key: str(value) for key, value in variables.items()}}
    with log.open("ab") as file:
        process = subprocess.Popen(
            [str(word) for word in command],
            stdout=file,
            stderr=file,
            env=environment,
            cwd=log.parent,
            start_new_session=True,
        )
    server = Server(f"http://127.0.0.1:{port}", process)
    try:
        deadline = time.monotonic() + 180
        with connect(server) as client:
            while not _answers(client, probe):
                if process.poll() is not None or time.monotonic() > deadline:
                    sys.exit(f"{command[0]} did not start:\n{log.read_text()[-3000:]}")
                time.sleep(0.1)
        yield server
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(10)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def graphmill(folder, *arguments, store=None):
    port = free_port()
    flags = ["--port", port, "--store", store or folder / "store", "--device", "cpu"]
    command = [sys.executable, "-m", "graphmill", "serve", *flags, *arguments]
    return running(command, port, "/v2/health/ready", folder / "graphmill.log", TMPDIR=folder)


def wrk(url, body: Path, headers, connections, seconds):
    """Requests a second, latencies in milliseconds, and the number of failures."""
    lines = [f"wrk.headers[{json.dumps(name)}] = {json.dumps(value)}" for name, value in headers.items()]
    script = body.with_suffix(".lua")
    script.write_text(_WRK_SCRIPT % {"body": json.dumps(str(body)), "headers": "\n".join(lines)})
    command = ["wrk", "-t1", f"-c{connections}", f"-d{seconds}s", "--timeout", "30s", "-s", str(script), url]
    return json.loads(subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()[-1])


def _answers(client, probe):
    try:
        return client.get(probe).is_success
    except httpx.TransportError:
        return False
