"""A real S3 server for tests: SeaweedFS on loopback, behind a relay that can count and break its connections."""

import os
import shutil
import socket
import socketserver
import subprocess
import threading
from contextlib import ExitStack, contextmanager, suppress
from http.client import HTTPResponse
from pathlib import Path

from obstore.store import S3Store

from servers import eventually

BUCKET, ACCESS_KEY, SECRET_KEY = "models", "tests", "not-a-secret"
_PORTS = ("master.port", "volume.port", "filer.port", "s3.port")
_ASKED = ("master", "filer")


def variables(port):
    """For a client of the server on this port. With these, it has no reason to call any other address."""
    return {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": ACCESS_KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
        "AWS_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_METADATA_ENDPOINT": f"http://127.0.0.1:{port}",
        "NO_PROXY": "127.0.0.1",
    }


@contextmanager
def seaweedfs(folder):
    """Yields the port of its S3 interface, which has the bucket `BUCKET`, and its process id."""
    weed = os.environ.get("WEED") or shutil.which("weed")
    assert weed, "These tests need SeaweedFS: put `weed` on the path, or name it in WEED. `.ci/s3` installs it."
    with ExitStack() as stack:
        flags = [*_PORTS, *(f"{flag}.grpc" for flag in _PORTS)]
        ports = {flag: stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for flag in flags}
    command = [weed, "server", "-s3", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"]
    command += ["-s3.ip.bind=127.0.0.1", "-s3.port.iceberg=0", "-master.telemetry=false"]
    command += ["-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock", "-volume.minFreeSpace=100MiB"]
    command += ["-master.volumeSizeLimitMB=256", "-volume.max=32", *(f"-{flag}={port}" for flag, port in ports.items())]
    environment = {"HOME": str(folder), "TMPDIR": str(folder)}
    environment |= {"AWS_ACCESS_KEY_ID": ACCESS_KEY, "AWS_SECRET_ACCESS_KEY": SECRET_KEY}
    with (folder / "log").open("wb") as log:
        process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log, env=environment)

    def ask(line):
        addresses = [f"-{part}=127.0.0.1:{ports[f'{part}.port']}.{ports[f'{part}.port.grpc']}" for part in _ASKED]
        shell = [weed, "shell", *addresses]
        return subprocess.run(
            shell, input=line, cwd=folder, env=environment, capture_output=True, text=True, timeout=90
        )

    def has_bucket():
        assert process.poll() is None, (folder / "log").read_text()[-3000:]
        with suppress(ConnectionError):
            socket.create_connection(("127.0.0.1", ports["s3.port"])).close()
            ask(f"s3.bucket.create -name {BUCKET}\n")
            return BUCKET in ask("s3.bucket.list\n").stdout

    try:
        eventually(has_bucket, 120)
        # The first object has the server make its volumes, and the second waits for that, which takes 15 seconds.
        keys = {"access_key_id": ACCESS_KEY, "secret_access_key": SECRET_KEY, "region": "us-east-1"}
        endpoint, options = f"http://127.0.0.1:{ports['s3.port']}", {"allow_http": True, "timeout": "120s"}
        for key in "first", "second":
            S3Store(BUCKET, endpoint=endpoint, client_options=options, **keys).put(key, b".")
        yield ports["s3.port"], process.pid
    finally:
        process.kill()
        process.wait()
        for flag in _PORTS:  # It has no flag for the place of these.
            Path(f"/tmp/seaweedfs-{flag.partition('.')[0]}-grpc-{ports[flag + '.grpc']}.sock").unlink(missing_ok=True)


class Relay(socketserver.ThreadingTCPServer):
    """Passes connections on to a port. `before` and `after` are given each request's first line."""

    daemon_threads = True
    request_queue_size = 128

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), _Relayed)
        self.target, self.port = port, self.server_address[1]
        self.requests = []
        self.before = lambda line: True
        """Says whether the request gets through."""
        self.after = lambda line: True
        """Says whether its reply does."""
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Relayed(socketserver.StreamRequestHandler):
    def handle(self):
        """One request on each connection."""
        relay, head = self.server, []
        with suppress(OSError):
            while (line := self.rfile.readline()).strip():
                head.append(line)
            if not head:
                return
            sizes = [int(line.partition(b":")[2]) for line in head if line.lower().startswith(b"content-length:")]
            body, first = self.rfile.read(sum(sizes)), head[0].decode().strip()
            relay.requests.append(first)
            if len(body) == sum(sizes) and relay.before(first):
                with socket.create_connection(("127.0.0.1", relay.target)) as server:
                    server.sendall(b"".join(head) + b"Connection: close\r\n\r\n" + body)
                    with HTTPResponse(server, method=first.split()[0]) as answer:
                        answer.begin()
                        lines = [f"HTTP/1.1 {answer.status} {answer.reason}"]
                        lines += [f"{name}: {value}" for name, value in answer.getheaders() if value != "chunked"]
                        reply = "\r\n".join([*lines, "", ""]).encode() + answer.read()
                if relay.after(first):
                    self.wfile.write(reply)
