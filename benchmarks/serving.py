"""Requests a second beside a bare ASGI function around the engine, and MLServer and mosec with ONNX Runtime.

    uv venv peers && uv pip install --python peers mlserver==1.7.1 mosec onnxruntime orjson
    python benchmarks/serving.py --peers peers/bin/python

It needs wrk. Every server gets the same ONNX file and the same JSON, and its answer is checked first. The servers take
turns, and each figure is the median of the rounds. graphmill runs with two workers and otherwise its defaults, metrics
and request log included. gRPC and binary HTTP are compared through Triton's two clients.
The exit status is 1 if a target is missed.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from pathlib import Path

import httpx
import numpy as np
import onnx
import tritonclient.grpc
import tritonclient.http
from onnx import helper, numpy_helper
from serving_tools import free_port, graphmill, running, wrk

PEERS = Path(__file__).absolute().parent / "serving_peers"
WORKERS = 2
IMAGE = [1, 3, 224, 224]
JSON = {"Content-Type": "application/json"}


@dataclass
class Entrant:
    name: str
    url: str
    body: Path
    headers: dict
    rounds: dict = field(default_factory=dict)

    def median(self, connections, figure):
        return statistics.median(each[figure] for each in self.rounds[connections])

    def answer(self):
        for _ in range(300):  # mosec listens before its worker is up.
            reply = httpx.post(self.url, content=self.body.read_bytes(), headers=self.headers, trust_env=False)
            if reply.is_success:
                return reply
            time.sleep(0.1)
        sys.exit(f"{self.name} answers {reply.status_code}: {reply.text}")


def save_model(path, nodes, x, y, weights=()):
    ends = [
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)] for name, shape in (("x", x), ("y", y))
    ]
    graph = helper.make_graph(nodes, path.stem, *ends, weights)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path)


def save_mlp(path, x, random):
    """Write the model, and return its answer for x."""
    nodes, weights, source = [], [], "x"
    for layer, (rows, columns) in enumerate(pairwise([784, 512, 512, 10])):
        matrix, bias = random.normal(0, rows**-0.5, (rows, columns)), random.normal(0, 0.1, columns)
        weights += [
            numpy_helper.from_array(np.float32(matrix), f"W{layer}"),
            numpy_helper.from_array(np.float32(bias), f"b{layer}"),
        ]
        nodes.append(helper.make_node("Gemm", [source, f"W{layer}", f"b{layer}"], [f"z{layer}" if layer < 2 else "y"]))
        x = x @ matrix + bias
        if layer < 2:
            source, x = f"h{layer}", np.maximum(x, 0)
            nodes.append(helper.make_node("Relu", [f"z{layer}"], [source]))
    save_model(path, nodes, ["batch", 784], ["batch", 10], weights)
    return x.ravel()


def mlserver(python, folder, batch):
    home, port = folder / f"mlserver-{batch}", free_port()
    home.mkdir()
    ports = {"http_port": port, "grpc_port": free_port(), "metrics_port": free_port()}
    settings = {"host": "127.0.0.1", **ports, "parallel_workers": 0, "gzip_enabled": False, "debug": False}
    model = {
        "name": "mlp",
        "implementation": "mlserver_onnx.OnnxModel",
        "parameters": {"uri": str(folder / "mlp.onnx")},
    }
    batching = {"max_batch_size": batch, "max_batch_time": 0.001} if batch > 1 else {}
    (home / "settings.json").write_text(json.dumps(settings))
    (home / "model-settings.json").write_text(json.dumps(model | batching))
    command = [python.with_name("mlserver"), "start", home]
    return running(command, port, "/v2/models/mlp/ready", home / "log", PYTHONPATH=PEERS, PYTHONDONTWRITEBYTECODE=1)


def mosec(python, model, **variables):
    port = free_port()
    flags = ["--address", "127.0.0.1", "--port", port, "--path", model.parent / str(port), "--log-level", "warning"]
    command = [python, PEERS / "mosec_onnx.py", *flags]
    return running(command, port, "/", model.parent / f"mosec-{port}.log", MODEL=model, **variables)


def bare_asgi(model):
    port = free_port()
    return running([sys.executable, PEERS / "bare_asgi.py", model, port], port, "/", model.parent / "bare.log")


def start_entrants(stack, python, folder):
    """The entrants for the MLP and for the image, with their answers checked."""
    random = np.random.default_rng(0)
    x, image = random.random((1, 784), np.float32), random.random(IMAGE, np.float32).tobytes()
    expected = save_mlp(folder / "mlp.onnx", x, random)
    save_model(folder / "identity.onnx", [helper.make_node("Identity", ["x"], ["y"])], IMAGE, IMAGE)

    def body(name, content):
        (folder / name).write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
        return folder / name

    tensor = {"name": "x", "datatype": "FP32"}
    sample = body("sample.json", {"inputs": [tensor | {"shape": [1, 784], "data": x.ravel().tolist()}]})
    described = tensor | {"shape": IMAGE, "parameters": {"binary_data_size": len(image)}}
    head = json.dumps({"inputs": [described], "parameters": {"binary_data_output": True}}).encode()

    def url(server):
        return stack.enter_context(server).url

    ours = url(graphmill(folder, folder / "mlp.onnx", folder / "identity.onnx", "--workers", WORKERS))
    alone = url(graphmill(folder, folder / "mlp.onnx"))
    mlp = [
        Entrant("graphmill", f"{ours}/v2/models/mlp/infer", sample, JSON),
        Entrant("  in one process", f"{alone}/v2/models/mlp/infer", sample, JSON),
        Entrant("bare ASGI", url(bare_asgi(folder / "mlp.onnx")), sample, JSON),
        Entrant(
            "graphmill /v1", f"{ours}/v1/models/mlp/evaluate", body("v1.json", {"inputs": {"x": x.tolist()}}), JSON
        ),
    ]
    for suffix, batch in (("", 1), (" batching", 32)):
        mlp.append(
            Entrant(f"MLServer{suffix}", f"{url(mlserver(python, folder, batch))}/v2/models/mlp/infer", sample, JSON)
        )
        mlp.append(
            Entrant(f"mosec{suffix}", f"{url(mosec(python, folder / 'mlp.onnx', BATCH=batch))}/inference", sample, JSON)
        )
    binary = {"Inference-Header-Content-Length": str(len(head))}
    identity = [
        Entrant("graphmill", f"{ours}/v2/models/identity/infer", body("image.v2", head + image), binary),
        Entrant(
            "mosec", f"{url(mosec(python, folder / 'identity.onnx', RAW=1))}/inference", body("image.raw", image), {}
        ),
    ]
    for entrant in mlp:
        outputs = entrant.answer().json()["outputs"]
        y = outputs["y"] if isinstance(outputs, dict) else outputs[0]
        np.testing.assert_allclose(y["data"], expected, atol=1e-4, err_msg=entrant.name)
    for entrant in identity:
        assert entrant.answer().content.endswith(image), entrant.name
    return mlp, identity


def measure(title, entrants, connections, rounds, seconds):
    for round_ in range(-1, rounds):
        for entrant in entrants:
            figures = wrk(entrant.url, entrant.body, entrant.headers, connections, seconds if round_ >= 0 else 1)
            if figures["errors"]:
                sys.exit(f"{entrant.name} failed {figures['errors']} requests.")
            if round_ >= 0:  # The first round only warms up.
                entrant.rounds.setdefault(connections, []).append(figures)
    print(f"\n{title}, {connections} connection{'s' * (connections > 1)}")
    print(f"  {'':18}{'requests/s':>11}{'p50 ms':>9}{'p99 ms':>9}")
    for entrant in entrants:
        rate, p50, p99 = (entrant.median(connections, figure) for figure in ("rate", "p50", "p99"))
        print(f"  {entrant.name:18}{rate:11,.0f}{p50:9.2f}{p99:9.2f}", flush=True)


def compare(entrants, connections, peer, target, lower_p99=False, ours=0):
    """Whether graphmill reaches `target` times the best of the entrants whose names start with `peer`."""
    ours = entrants[ours]
    best = max(
        (each for each in entrants if each.name.startswith(peer)), key=lambda each: each.median(connections, "rate")
    )
    ratio = ours.median(connections, "rate") / best.median(connections, "rate")
    met = ratio >= target and (not lower_p99 or ours.median(connections, "p99") < best.median(connections, "p99"))
    goal = f"{target} with a lower p99" if lower_p99 else target
    print(f"  {ours.name.strip()}: {ratio:.2f} times {best.name}; target {goal}: {'met' if met else 'MISSED'}")
    return met


def compare_transports(folder, rounds, seconds):
    """One picture at a time, from this process. Returns whether gRPC keeps up, for each model."""
    means = [helper.make_node("GlobalAveragePool", ["x"], ["y"])]
    save_model(folder / "means.onnx", means, IMAGE, [1, 3, 1, 1])
    picture, port, met = np.random.default_rng(0).random(IMAGE, np.float32), free_port(), []
    expected = {"means": picture.mean((2, 3), keepdims=True), "identity": picture}
    with graphmill(folder, *(folder / f"{model}.onnx" for model in expected), "--grpc-port", port) as server:
        peers = {
            "gRPC": (tritonclient.grpc, tritonclient.grpc.InferenceServerClient(f"127.0.0.1:{port}")),
            "binary HTTP": (tritonclient.http, tritonclient.http.InferenceServerClient(server.url.split("//")[1])),
        }

        def ask(transport, model):
            module, client = peers[transport]
            x = module.InferInput("x", IMAGE, "FP32").set_data_from_numpy(picture)
            return client.infer(model, [x]).as_numpy("y")

        for model, answer in expected.items():
            rates = {transport: [] for transport in peers}
            for round_ in range(-1, rounds):
                for transport, measured in rates.items():
                    np.testing.assert_allclose(ask(transport, model), answer, rtol=1e-4)
                    rate = rate_of(partial(ask, transport, model), seconds if round_ >= 0 else 0.5)
                    measured += [rate] * (round_ >= 0)
            print(f"\n1x3x224x224 float32 in, its {model} out, through Triton's clients")
            for transport, measured in rates.items():
                print(f"  {transport:18}{statistics.median(measured):11,.0f}")
            ratio = statistics.median(rates["gRPC"]) / statistics.median(rates["binary HTTP"])
            met.append(ratio >= 1)
            print(f"  gRPC: {ratio:.2f} times binary HTTP; target 1: {'met' if met[-1] else 'MISSED'}", flush=True)
        for _, client in peers.values():
            client.close()
    return met


def rate_of(call, seconds):
    started, calls = time.perf_counter(), 0
    while (passed := time.perf_counter() - started) < seconds:
        call()
        calls += 1
    return calls / passed


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--peers", type=Path, required=True, help="a Python that has mlserver, mosec and onnxruntime")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=int, default=2, help="for each server in each round")
    arguments = parser.parse_args()
    timing = arguments.rounds, arguments.seconds
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        mlp, identity = start_entrants(stack, arguments.peers.absolute(), Path(folder))
        measure("MLP 784-512-512-10, one sample as JSON", mlp, 1, *timing)
        met = [compare(mlp, 1, "MLServer", 2), compare(mlp, 1, "mosec", 1), compare(mlp, 1, "bare", 0.7, ours=1)]
        measure("The same", mlp, 32, *timing)
        met += [compare(mlp, 32, "MLServer", 3, lower_p99=True), compare(mlp, 32, "mosec", 1)]
        met.append(compare(mlp, 32, "bare", 0.7, ours=1))
        measure("Identity on 1x3x224x224 float32, binary", identity, 1, *timing)
        met.append(compare(identity, 1, "mosec", 2))
        stack.close()
        met += compare_transports(Path(folder), *timing)
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
