"""`serves.py GRAPHMILL examples/affine.json`: check that an installed copy starts, answers right, and compiles."""

import socket
import subprocess
import sys
import time
from contextlib import suppress

import httpx
import numpy as np

import graphmill_engine as gm

program, model = sys.argv[1:]
with socket.create_server(("127.0.0.1", 0)) as listener:
    port = listener.getsockname()[1]
server = subprocess.Popen([program, "serve", model, "--port", str(port)])
try:
    client = httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False)
    for _ in range(300):
        with suppress(httpx.TransportError):
            if client.get("/v2/models/affine/ready").is_success:
                break
        time.sleep(0.2)
    graph, x = gm.load(model), np.array([[1, 2, 3], [4, 5, 6]])
    expected = x @ graph.find("W").value + graph.find("b").value
    request = {"inputs": {"x": x.tolist()}, "reductions": [{"name": "best", "of": "z", "op": "Argmax", "axis": -1}]}
    reply = client.post("/v1/models/affine/evaluate", json=request).raise_for_status().json()
    np.testing.assert_allclose(reply["outputs"]["z"]["data"], expected.ravel(), rtol=1e-5)
    assert reply["reductions"]["best"]["data"] == expected.argmax(1).tolist()
    assert {step.backend for step in gm.compile(graph).explain()} == {"cpu"}
    client.get("/").raise_for_status()
finally:
    server.terminate()
    server.wait(30)
print(f"{program} serves {model}.")
