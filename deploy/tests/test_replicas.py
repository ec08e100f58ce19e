"""Two replicas on one store, behind nginx with the configuration that Compose uses."""

import re
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from servers import EXAMPLES, connect, eventually, spawn_server

SITE = Path(__file__).parent.parent / "nginx.conf"
CLIENTS = 8


@contextmanager
def proxy(folder, replicas):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    site = SITE.read_text().replace("listen 8080", f"listen 127.0.0.1:{port}")
    site = re.sub(r"server replica:8000(.*)", "".join(rf"server {each.address}\1" for each in replicas), site)
    paths = "".join(f"{kind}_temp_path {kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    whole = f"daemon off; master_process off; pid pid; events {{}} http {{ access_log off; {paths}\n{site} }}"
    (folder / "nginx.conf").write_text(whole)
    with subprocess.Popen(["nginx", "-p", folder, "-c", "nginx.conf", "-e", "nginx.log"]) as process:
        try:
            eventually((folder / "pid").exists)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.terminate()


def evaluations(replica):
    return sum(line.get("route") == "/v1/models/{name}/evaluate" for line in replica.log_lines())


def test_no_request_fails_when_a_replica_is_killed(tmp_path):
    enough = threading.Event()

    def ask(url, number):
        with connect(url) as client:
            while not enough.is_set():
                number += CLIENTS
                reply = client.post("/v1/models/shared/evaluate", json={"inputs": {"x": [[number, 2, 3]]}})
                assert reply.status_code == 200, reply.text
                assert reply.json()["outputs"]["z"]["data"] == [number + 3.5, 4.5]

    with (
        spawn_server(tmp_path) as victim,
        spawn_server(tmp_path) as survivor,
        proxy(tmp_path, [victim, survivor]) as url,
        connect(url) as client,
        ThreadPoolExecutor(CLIENTS) as threads,
    ):
        # With an Origin, as the console sends one.
        client.put(
            "/v1/models/shared", content=(EXAMPLES / "affine.json").read_bytes(), headers={"origin": url}
        ).raise_for_status()
        clients = [threads.submit(ask, url, number) for number in range(CLIENTS)]
        try:
            eventually(lambda: min(evaluations(victim), evaluations(survivor)) > 200, 90)
            victim.process.kill()
            victim.process.wait()
            before = evaluations(survivor)
            eventually(lambda: evaluations(survivor) > before + 500 or any(each.done() for each in clients), 90)
        finally:
            enough.set()
        for each in clients:
            each.result()
    assert victim.address in (tmp_path / "nginx.log").read_text(), "nginx never met the dead replica."
