"""Time requests while a model is rolled out and back, and a small model's beside a compile and beside long requests.

    python benchmarks/rollouts.py [--rounds 20] [--workers 1] [-k rollouts|compile|long]

It starts its own servers on loopback, with the kernel cache off, and prints a table. A failed request, a wrong answer
or a missed target ends it with status 1.
"""

import argparse
import http.client
import io
import json
import os
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
import onnx
from onnx_workloads import resnet
from serving_tools import connect, graphmill

EXAMPLES = Path(__file__).parent.parent / "examples"
SMALL = ("/v1/models/affine/evaluate", json.dumps({"inputs": {"x": [[1, 2, 3]]}}), {})
SMALL_TARGET_MS = 100
STALL_MS = 1000
PAUSE_SECONDS = 0.005


@contextmanager
def asking(server, request, check=lambda reply, content: True, connections=1):
    """Yields the milliseconds of each request that is made during the block. A failure counts as infinite."""
    done, times = threading.Event(), []

    def keep_asking():
        with closing(http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=120)) as connection:
            while not done.wait(PAUSE_SECONDS):
                started = time.perf_counter()
                connection.request("POST", *request)
                reply = connection.getresponse()
                content, took = reply.read(), 1e3 * (time.perf_counter() - started)
                times.append(took if reply.status == 200 and check(reply, content) else np.inf)

    with ThreadPoolExecutor(connections) as threads:
        askers = [threads.submit(keep_asking) for _ in range(connections)]
        try:
            yield times
        finally:
            done.set()
    for asker in askers:
        asker.result()


def report(name, times, most_p99=np.inf, longest=STALL_MS):
    """Print a row, and say whether it meets its targets."""
    good = [each for each in times if each < np.inf]
    median, p99, worst = np.percentile(good, [50, 99, 100])
    met = len(good) == len(times) and p99 <= most_p99 and worst <= longest
    figures = f"{len(times):,} | {len(times) - len(good)} | {median:.1f} | {p99:.1f} | {worst:.0f}"
    print(f"| {name}{'' if met else ' (missed)'} | {figures} |", flush=True)
    return met


def numbered(model, number):
    """The model with a further output that tells its versions apart."""
    copy = onnx.ModelProto.FromString(model)
    value = onnx.numpy_helper.from_array(np.array([number], np.int64))
    copy.graph.node.append(onnx.helper.make_node("Constant", [], ["number"], value=value))
    copy.graph.output.append(onnx.helper.make_tensor_value_info("number", onnx.TensorProto.INT64, [1]))
    return copy.SerializeToString()


def picture_request(model, **document):
    """The body and headers of a multipart request with one picture."""
    name, file = onnx.ModelProto.FromString(model).graph.input[0].name, io.BytesIO()
    np.save(file, np.random.default_rng(0).normal(size=(1, 3, 224, 224)).astype(np.float32))
    parts = {"request": json.dumps(document).encode(), f"inputs/{name}": file.getvalue()}
    heads = {key: f'--part\r\nContent-Disposition: form-data; name="{key}"\r\n\r\n'.encode() for key in parts}
    body = b"".join(heads[key] + content + b"\r\n" for key, content in parts.items()) + b"--part--\r\n"
    return body, {"content-type": "multipart/form-data; boundary=part"}


def rollouts(server, client, arguments):
    def is_its_versions(reply, content):
        return json.loads(content)["outputs"]["number"]["data"] == [int(reply.getheader("graphmill-model-version"))]

    def promote(number):
        client.put("/v1/models/resnet/default", json={"version": number}).raise_for_status()
        time.sleep(0.2)

    model = resnet(18)
    request = "/v1/models/resnet/evaluate", *picture_request(model)
    client.put("/v1/models/resnet", content=numbered(model, 1)).raise_for_status()
    with asking(server, request, connections=2):  # Other workers have yet to compile the first version.
        time.sleep(1 if arguments.workers == 1 else 6)
    with asking(server, request, is_its_versions, connections=2) as steady:
        time.sleep(3)
    with asking(server, request, is_its_versions, connections=2) as times:
        for number in range(2, 2 + arguments.rounds):
            # Every other version is staged first. Each is rolled back once, and then stays.
            query = {"activate": number % 2 == 0}
            client.put("/v1/models/resnet", content=numbered(model, number), params=query).raise_for_status()
            for default in number, number - 1, number:
                promote(default)
            if number > 3:  # Or all of them would stay in memory.
                client.delete("/v1/models/resnet", params={"version": number - 3}).raise_for_status()
    name = f"ResNet-18 during {arguments.rounds} rollouts and rollbacks"
    return [report("ResNet-18, steady", steady), report(name, times)]


def beside_a_compile(server, client, arguments):
    model = resnet(50)
    graph = onnx.ModelProto.FromString(model).graph
    source, scores = graph.input[0].name, graph.output[0].name
    norm = {"name": "norm", "gradient": source, "op": "L2"}
    body, headers = picture_request(model, outputs=[], gradients={"of": scores, "wrt": [source]}, reductions=[norm])

    def ask_gradient(_):
        client.post("/v1/models/resnet/evaluate", content=body, headers=headers).raise_for_status()

    with asking(server, SMALL) as alone:
        time.sleep(2)
    with asking(server, SMALL) as uploading:
        client.put("/v1/models/resnet", content=model).raise_for_status()
    with asking(server, SMALL) as compiling, ThreadPoolExecutor(2) as threads:
        list(threads.map(ask_gradient, range(2)))
    return [
        report("Small model, alone", alone, SMALL_TARGET_MS),
        report("Small model, beside an upload of ResNet-50", uploading, SMALL_TARGET_MS),
        report("Small model, beside two first requests for its gradients", compiling, SMALL_TARGET_MS),
    ]


def beside_long_requests(server, client, arguments):
    """The medium model takes milliseconds, so unlike the small one it cannot run on the event loop."""

    def recurrence(count):
        inputs = {"x": {"shape": [count, 1], "data": [1] * count, "lengths": [count]}}
        return json.dumps({"inputs": inputs, "timeout": 8})

    def ask_long(_):
        assert client.post("/v1/models/long/evaluate", content=long).status_code in (200, 408)

    nodes = [
        {"name": "before", "op": "PastValue", "inputs": ["h", "zero"]},
        {"name": "mixed", "op": "Times", "inputs": ["before", "H"]},
        {"name": "sum", "op": "Plus", "inputs": ["mixed", "x"]},
        {"name": "h", "op": "Tanh", "inputs": ["sum"]},
        {"name": "y", "op": "ReduceElements", "inputs": ["h"], "attributes": {"reductionOpName": "Sum", "axis": "all"}},
    ]
    graph = {
        "version": 1,
        "inputs": [{"name": "x", "shape": [1], "dynamicAxes": ["batch", "sequence"]}],
        "parameters": [{"name": "H", "shape": [2048, 2048], "init": {"type": "uniform", "range": 0.01, "seed": 1}}],
        "constants": [{"name": "zero", "shape": [2048], "value": 0}],
        "nodes": nodes,
        "outputs": ["y"],
    }
    long, medium = recurrence(30_000), ("/v1/models/medium/evaluate", recurrence(4), {})
    for name in "long", "medium":
        client.put(f"/v1/models/{name}", json=graph).raise_for_status()
    with asking(server, SMALL), asking(server, medium):
        time.sleep(1)
    with asking(server, SMALL) as small_times, asking(server, medium) as medium_times, ThreadPoolExecutor(2) as threads:
        list(threads.map(ask_long, range(2)))
    return [
        report("Small model, beside two long requests", small_times, SMALL_TARGET_MS),
        report("Medium model, beside two long requests", medium_times, SMALL_TARGET_MS),
    ]


def main():
    parts = {"rollouts": rollouts, "compile": beside_a_compile, "long": beside_long_requests}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("-k", choices=parts, help="Only this part.")
    arguments = parser.parse_args()
    os.environ["GRAPHMILL_KERNEL_CACHE"] = ""
    print("| Requests | Count | Failed | Median, ms | 99th percentile, ms | Longest, ms |\n" + "| --- " * 6 + "|")
    met = []
    for part in [parts[arguments.k]] if arguments.k else parts.values():
        with tempfile.TemporaryDirectory() as folder:
            flags = EXAMPLES / "affine.json", "--workers", arguments.workers
            with graphmill(Path(folder), *flags) as server, connect(server) as client:
                met += part(server, client, arguments)
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
