"""What the service lets go of is freed at once, without the collector, and comes back when it is needed."""

import asyncio
import gc
import json
import weakref

import httpx
import numpy as np
import pytest

import graphmill_engine as gm
from graphmill.models.registry import Registry
from graphmill.store import Store
from graphs import RUNNING_SUM, evaluate, graph, node, npy, onnx_model, problem, slow, steps, upload
from servers import eventually, start_server

WEIGHTS = 5_000_000
TWO_MODELS = 12_000_000
ONE = {"inputs": {"x": [[1]]}, "outputs": [], "reductions": [{"name": "top", "of": "y", "op": "Max"}]}


def heavy(value, size=WEIGHTS):
    """y = x + value, with `size` bytes of weights."""
    weights = {"name": "W", "shape": [size // 4], "value": value}
    return graph([{"name": "x", "shape": [1]}], node("y", "Plus", "x", "W"), parameters=[weights])


def top(client, model):
    return evaluate(client, model, **ONE)["reductions"]["top"]["data"][0]


class Watched:
    """Weak references to each model, its weights, and each input that the pool has been given."""

    def __init__(self):
        self.models, self.weights, self.requests = [], [], []

    def alive(self):
        return [model.name for reference in self.models if (model := reference())]

    def settles_at(self, names):
        eventually(lambda: self.alive() == names and all(array() is None for array in self.requests), 10)

    def weights_settle_at(self, count):
        eventually(lambda: sum(array() is not None for array in self.weights) == count, 10)


@pytest.fixture
def watched(monkeypatch):
    found, add, evaluate_async = Watched(), gm.Pool.add, gm.Pool.evaluate_async

    def watched_add(pool, graph, **options):
        model = add(pool, graph, **options)
        found.models.append(weakref.ref(model))
        found.weights += [weakref.ref(parameter.value) for parameter in graph.parameters]
        return model

    def watched_evaluate(pool, model, request, **options):
        found.requests += [weakref.ref(value) for value in request.inputs.values()]
        return evaluate_async(pool, model, request, **options)

    monkeypatch.setattr(gm.Pool, "add", watched_add)
    monkeypatch.setattr(gm.Pool, "evaluate_async", watched_evaluate)
    monkeypatch.setattr("graphmill.dataplane.allocator.release_memory", lambda: None)
    gc.disable()
    yield found
    gc.enable()


@pytest.fixture
def refreshes(monkeypatch):
    """Waits until the registry has followed the store once more, from start to end."""
    done, refresh = [], Registry.refresh

    async def counted(registry):
        await refresh(registry)
        done.append(True)

    monkeypatch.setattr(Registry, "refresh", counted)
    return lambda: eventually(lambda before=len(done): len(done) > before + 1)  # noqa: B008


def test_an_evicted_model_is_freed_and_comes_back(tmp_path, watched, refreshes):
    with start_server(tmp_path, device=["numpy"], device_memory=TWO_MODELS) as server:
        client = server.client
        upload(client, "a", heavy(1))
        assert top(client, "a") == 2
        for value in 2, 3, 4:
            upload(client, "b", heavy(value))
        watched.settles_at(["b/2", "b/3"])
        assert client.get("/v2/models/a/ready").is_success and client.get("/v2/health/ready").is_success
        assert [model["state"] for model in client.get("/v1/models").json()["models"]] == ["ready", "ready"]
        refreshes()
        assert len(watched.models) == 4
        assert top(client, "a") == top(client, "a") == 2
        watched.settles_at(["b/3", "a/1"])
        watched.weights_settle_at(2)
        assert client.get("/v2/models/a/stats").json()["model_stats"][0]["inference_count"] == 3
        for name in "ab":
            client.delete(f"/v1/models/{name}")
        watched.settles_at([])


def test_requests_that_come_together_share_one_load(tmp_path, watched):
    async def main():
        async with httpx.AsyncClient(base_url=server.url, trust_env=False, verify=False) as client:
            return await asyncio.gather(*(client.post("/v1/models/a/evaluate", json=ONE) for _ in range(8)))

    with start_server(tmp_path, device=["numpy"], device_memory=TWO_MODELS) as server:
        for value, name in enumerate("abc"):
            upload(server.client, name, heavy(value))
        watched.settles_at(["b/1", "c/1"])
        assert [reply.json()["reductions"]["top"]["data"] for reply in asyncio.run(main())] == [[1]] * 8
        assert len(watched.models) == 4


def test_a_stream_outlasts_an_eviction_but_not_an_unload(tmp_path, watched):
    def chunk(**parameters):
        x = {"name": "x", "datatype": "FP32", "shape": [1, 2], "data": [1, 2]}
        return client.post("/v2/models/sum/infer", json={"inputs": [x], "parameters": {"sequence_id": 1, **parameters}})

    with start_server(tmp_path, device=["numpy"], device_memory=TWO_MODELS) as server:
        client = server.client
        upload(client, "sum", RUNNING_SUM)
        chunk(sequence_start=True)
        for value in range(3):
            upload(client, "m", heavy(value))
        watched.settles_at(["m/2", "m/3"])
        assert chunk().json()["outputs"][0]["data"] == [2, 4]
        for action in "unload", "load":
            client.post(f"/v2/repository/models/sum/{action}").raise_for_status()
        assert "is not open" in chunk().text


def test_a_model_stays_while_any_device_holds_it(tmp_path, watched):
    with start_server(tmp_path, device=["numpy", "cpu"], device_memory=WEIGHTS * 3 // 2) as server:
        upload(server.client, "a", heavy(1))
        evaluate(server.client, "a", device="cpu", **ONE)
        upload(server.client, "b", heavy(2))
        watched.settles_at(["a/1", "b/1"])
        evaluate(server.client, "b", device="cpu", **ONE)
        watched.settles_at(["b/1"])


def test_a_start_loads_only_what_fits(tmp_path, watched, refreshes):
    store = Store(tmp_path / "store")
    for name, model in {"0-too-large": heavy(0, 2 * TWO_MODELS), **{f"m{n}": heavy(n) for n in range(8)}}.items():
        with store.upload() as incoming:
            incoming.write(json.dumps(model).encode())
            store.add(name, incoming)
    with start_server(tmp_path, device=["numpy"], device_memory=TWO_MODELS) as server:
        refreshes()
        assert server.client.get("/v2/health/ready").is_success and len(watched.models) == 4
        assert "device_memory" in problem(server.client.get("/v1/models/0-too-large"), 503)
        assert [top(server.client, f"m{n}") for n in range(8)] == list(range(1, 9))
        watched.settles_at(["m6/1", "m7/1"])


def test_no_failure_keeps_a_model_or_its_inputs(tmp_path, watched):
    gather = onnx_model("g(int64[N] x) => (float[N] y) <float[2] t = {1, 2}> {y = Gather(t, x)}")
    large = {"inputs/x": npy(np.full(1 << 16, 7))}  # It is decoded in a thread.
    with start_server(tmp_path, device_memory=8 << 20) as server:
        client = server.client
        client.put("/v1/models/gather", content=gather)
        upload(client, "slow", slow(256))
        for _ in range(3):
            assert client.post("/v1/models/gather/evaluate", json={"inputs": {"x": [1]}}).is_success
        problem(client.post("/v1/models/gather/evaluate", json={"inputs": {"x": [7]}}), 422)
        problem(client.post("/v1/models/gather/evaluate", files=large), 422)
        problem(client.post("/v1/models/gather/evaluate", json={"inputs": {"x": [0.5] * 100_000}}), 422)
        problem(client.post("/v1/models/gather/evaluate-data", content="7\n"), 422)
        problem(client.post("/v1/models/gather/evaluate-data?stream=true", content="a\n1\nNA\n"), 422)
        late = client.post("/v1/models/gather/evaluate-data?stream=true&batchSize=1", content="1\n7\n")
        assert '{"error"' in late.text
        problem(client.post("/v1/models/slow/evaluate", json={"inputs": steps(300_000), "timeout": 0.3}), 408)
        with pytest.raises(httpx.ReadTimeout):
            client.post("/v1/models/slow/evaluate", json={"inputs": steps(300_000)}, timeout=0.3)
        problem(client.put("/v1/models/too_large", json=heavy(1, 9 << 20)), 413)
        problem(client.post("/v1/evaluate", json={"graph": heavy(1, 9 << 20), **ONE}), 413)
        for name in "gather", "slow":
            for path in f"/v1/models/{name}", f"/v1/console/{name}", f"/v2/models/{name}/config":
                assert client.get(path).is_success
            client.delete(f"/v1/models/{name}")
        watched.settles_at([])


def test_inline_graphs_keep_to_the_devices_budget(tmp_path, watched):
    with start_server(tmp_path, device=["numpy"], device_memory=TWO_MODELS) as server:
        client = server.client
        for value in range(5):
            assert top(client, heavy(value)) == value + 1
            problem(client.post("/v1/evaluate", json={"graph": heavy(value), "inputs": {"x": [[1, 2]]}}), 422)
        watched.settles_at(["", ""])
        assert len(watched.models) == 5
        for value in range(2):
            upload(client, "m", heavy(value))
        watched.settles_at(["m/1", "m/2"])
        watched.weights_settle_at(2)


def test_the_bound_on_inline_graphs_counts_their_programs(tmp_path, watched, monkeypatch):
    monkeypatch.setattr("graphmill.models.inline_graphs._MOST_BYTES", TWO_MODELS)
    monkeypatch.setattr(gm.Program, "memory", WEIGHTS)
    with start_server(tmp_path, device=["numpy"]) as server:
        for value in range(4):
            top(server.client, heavy(value, size=4))
        watched.settles_at(["", ""])
