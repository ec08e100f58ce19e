"""Checks that a server stays right under long use and bad luck. The exit status is 1 if one fails.

soak      mixed requests with uploads and deletes: every answer right, memory flat, and freed with a model
kill      SIGKILL during uploads: no acknowledged model is lost, and no half-written one is served
full      the same when the disk fills; needs --small-disk, a folder on a file system of 16 to 256 MB
overload  ten times the capacity: only 200 and 429, and the probes still answer
schema    schemathesis finds no 500 and no reply outside the OpenAPI document
"""

import argparse
import asyncio
import io
import itertools
import json
import random
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import aiohttp
import httpx
import numpy as np
import psutil
from serving_tools import connect, graphmill

EXAMPLES = Path(__file__).absolute().parent.parent / "examples"
MEGABYTE = 1 << 20
# Most operations get a model that exists, or nearly all their requests would end at 404.
SCHEMATHESIS_SETTINGS = """
[[operations]]
exclude-operation-id-regex = "delete_model|unload_model|upload_model"
parameters = { "path.name" = "affine", "path.version" = "1" }
"""


def scaled(factor, padding=0):
    """The file of a model that gives y = factor * x."""
    nodes = [{"name": "y", "op": "ElementTimes", "inputs": ["x", "c"]}]
    graph = {"version": 1, "inputs": [{"name": "x", "shape": [1]}], "constants": [{"name": "c", "value": factor}]}
    return json.dumps(graph | {"nodes": nodes, "outputs": ["y"]}).encode().ljust(padding)


def recurrent(width):
    """The file of a model with `width` squared weights, all of which each step reads."""
    graph = json.loads((EXAMPLES / "running_sum.json").read_text())
    graph["inputs"][0]["shape"] = [1]
    graph["constants"] = [{"name": "zero", "shape": [width], "value": 0}]
    graph["parameters"] = [
        {"name": "H", "shape": [width, width], "init": {"type": "uniform", "range": 0.01, "seed": 1}}
    ]
    graph["nodes"][1]["inputs"] = ["x", "mixed"]
    graph["nodes"].append({"name": "mixed", "op": "Times", "inputs": ["before", "H"]})
    return json.dumps(graph).encode()


def factor_of(client, name, version=None):
    query = {"version": version} if version else {}
    reply = client.post(f"/v1/models/{name}/evaluate", json={"inputs": {"x": [[1]]}}, params=query)
    return reply.json()["outputs"]["y"]["data"][0] if reply.is_success else f"status {reply.status_code}"


def resident(server):
    """Megabytes, without the pages of libraries: the first compilation that misses the kernel cache reads in LLVM's."""
    memory = psutil.Process(server.process.pid).memory_info()
    return (memory.rss - getattr(memory, "shared", 0)) / MEGABYTE


class Soaker:
    """One client of the soak. It alone changes its model, so it always knows the right answer."""

    def __init__(self, session, number):
        self.session, self.name, self.random, self.factor = session, f"own{number}", random.Random(number), None

    async def call(self, method, path, status=200, **options):
        async with self.session.request(method, path, **options) as reply:
            content = await reply.read()
        assert reply.status == status, (path, reply.status, content)
        return content

    async def evaluate(self, path, status=200, **request):
        return json.loads(await self.call("POST", path, status, json=request))

    async def step(self):
        kinds = self.upload, self.delete, self.inline, self.own, self.sequences, self.binary, self.protocol, self.wrong
        await self.random.choices(kinds, (0.6, 0.2, 2, 20, 20, 15, 35, 7))[0](self.random.randrange(1, 10_000))

    async def upload(self, n):
        await self.call("PUT", f"/v1/models/{self.name}", 201, data=scaled(n))
        self.factor = n

    async def delete(self, n):
        await self.call("DELETE", f"/v1/models/{self.name}", 204 if self.factor else 404)
        self.factor = None

    async def inline(self, n):
        reply = await self.evaluate("/v1/evaluate", graph=json.loads(scaled(n % 100)), inputs={"x": [[3]]})
        assert reply["outputs"]["y"]["data"] == [3 * (n % 100)]

    async def own(self, n):
        status = 200 if self.factor else 404
        reply = await self.evaluate(f"/v1/models/{self.name}/evaluate", status, inputs={"x": [[n % 100]]})
        assert not self.factor or reply["outputs"]["y"]["data"] == [self.factor * (n % 100)]

    async def sequences(self, n):
        lengths = [1 + n % 7, 1 + n % 3]
        reductions = [{"name": "most", "of": "sum", "op": "Max", "axis": "sequence"}]
        inputs = {"x": [[[n, 1]] * length for length in lengths]}
        reply = await self.evaluate("/v1/models/running_sum/evaluate", inputs=inputs, reductions=reductions)
        assert reply["outputs"]["sum"]["lengths"] == lengths
        assert reply["reductions"]["most"]["data"] == [value for length in lengths for value in (n * length, length)]

    async def binary(self, n):
        file, form = io.BytesIO(), aiohttp.FormData(quote_fields=False)
        np.save(file, np.full((1 + n % 500, 3), n, np.float32))
        form.add_field("inputs/x", file.getvalue(), filename="x.npy")
        content = await self.call(
            "POST", "/v1/models/affine/evaluate", data=form, headers={"accept": "application/x-npz"}
        )
        assert np.load(io.BytesIO(content))["outputs/z"].tolist() == [[2 * n + 0.5, 2 * n - 0.5]] * (1 + n % 500)

    async def protocol(self, n):
        inputs = [{"name": "x", "shape": [1, 3], "datatype": "FP32", "data": [n, 1, 2]}]
        reply = await self.evaluate("/v2/models/affine/infer", inputs=inputs)
        assert reply["outputs"][0]["data"] == [n + 2.5, 2.5]

    async def wrong(self, n):
        reply = await self.evaluate("/v1/models/affine/evaluate", 422, inputs={"x": [[1] * (4 + n % 9)]})
        assert f"[1, {4 + n % 9}]" in reply["detail"]


def soak(folder, arguments):
    async def run(server):
        async with aiohttp.ClientSession(server.url) as session:
            soakers = [Soaker(session, number) for number in range(16)]

            async def repeat(soaker):
                for _ in range(-(-arguments.requests // (10 * len(soakers)))):
                    await soaker.step()

            sizes = []
            for _ in range(10):
                await asyncio.gather(*map(repeat, soakers))
                sizes.append(resident(server))
            return sizes

    with (
        graphmill(folder, *(EXAMPLES / name for name in ("affine.json", "running_sum.json"))) as server,
        connect(server) as client,
    ):
        sizes = asyncio.run(run(server))
        print(f"{arguments.requests:,} right answers. MB after each tenth:", *(f"{size:.0f}" for size in sizes))
        assert max(sizes[-3:]) < 1.05 * max(sizes[2:5]), "Memory grows."
        before = resident(server)
        client.put("/v1/models/large", content=recurrent(7000)).raise_for_status()
        client.post("/v1/models/large/evaluate", json={"inputs": {"x": [[[1], [2]]]}}).raise_for_status()
        loaded = resident(server)
        client.delete("/v1/models/large").raise_for_status()
        time.sleep(4)
        after = resident(server)
        print(f"MB before, with and after a model of 187 MB: {before:.0f}, {loaded:.0f}, {after:.0f}")
        assert loaded > before + 150 and after < before + 20, "A removed model's memory is not freed."


def check_store(client, acknowledged, sent):
    """Every acknowledged version gives its own answer, and every version that is listed gives one that was sent."""
    listed = {
        (model["name"], each["version"]): factor_of(client, model["name"], each["version"])
        for model in client.get("/v1/models").json()["models"]
        for each in model["versions"]
    }
    assert acknowledged.items() <= listed.items(), f"Lost: {acknowledged.items() - listed.items()}"
    assert set(listed.values()) <= sent, f"Half-written: {set(listed.values()) - sent}"


def kill(folder, arguments):
    acknowledged, sent, factors, chance = {}, set(), itertools.count(1), random.Random(0)

    def keep_uploading(server, name, progress):
        with connect(server) as client, suppress(httpx.TransportError):
            for factor in factors:
                sent.add(factor)
                reply = client.put(f"/v1/models/{name}", content=scaled(factor, chance.randrange(4 * MEGABYTE)))
                acknowledged[name, reply.raise_for_status().json()["version"]] = factor
                progress.set()

    for _ in range(arguments.kills):
        with graphmill(folder) as server, ThreadPoolExecutor(4) as threads:
            progress = threading.Event()
            uploaders = [threads.submit(keep_uploading, server, f"m{index % 2}", progress) for index in range(4)]
            progress.wait(60)
            time.sleep(chance.uniform(0, 0.3))
            server.process.kill()
        for uploader in uploaders:
            uploader.result()
    with graphmill(folder) as server, connect(server) as client:
        check_store(client, acknowledged, sent)
    assert acknowledged and not list((folder / "store" / "incoming").iterdir())
    print(f"{arguments.kills} kills during {len(sent)} uploads: all {len(acknowledged)} acknowledged ones are served.")


def full(folder, arguments):
    if not arguments.small_disk:
        sys.exit("This check needs --small-disk.")
    acknowledged, refused, factors = {}, 0, itertools.count(1)
    with tempfile.TemporaryDirectory(dir=arguments.small_disk) as store:
        with graphmill(folder, store=store) as server, connect(server) as client:
            # Ever smaller files, so that the space also runs out in the middle of a record.
            for size in (8 * MEGABYTE, MEGABYTE, 65536, 4096, 0):
                for factor in factors:
                    assert factor < 300, "The disk is not small."
                    reply = client.put(f"/v1/models/m{factor % 3}", content=scaled(factor, size))
                    if reply.status_code == 507:
                        refused += 1
                        break
                    acknowledged[f"m{factor % 3}", reply.raise_for_status().json()["version"]] = factor
            check_store(client, acknowledged, set(acknowledged.values()))
        with graphmill(folder, store=store) as server, connect(server) as client:
            check_store(client, acknowledged, set(acknowledged.values()))
            client.delete("/v1/models/m1").raise_for_status()
            client.put("/v1/models/m1", content=scaled(7, MEGABYTE)).raise_for_status()
            assert factor_of(client, "m1") == 7
    print(f"{len(acknowledged)} uploads were kept and {refused} got 507. A delete made room again.")


def overload(folder, arguments):
    body = json.dumps(
        {"inputs": {"x": [[[1]] * 1000]}, "outputs": [], "reductions": [{"name": "s", "of": "sum", "op": "Sum"}]}
    )

    async def run(server):
        async with aiohttp.ClientSession(server.url, connector=aiohttp.TCPConnector(limit=0)) as session:

            async def ask():
                async with session.post("/v1/models/slow/evaluate", data=body) as reply:
                    assert reply.status != 429 or "retry-after" in reply.headers
                    await reply.read()
                    return reply.status

            async def probe(path):
                began = time.monotonic()
                async with session.get(path) as reply:
                    assert reply.status == 200
                return time.monotonic() - began

            await ask()
            began = time.monotonic()
            await asyncio.gather(*(ask() for _ in range(32)))
            capacity = 32 / (time.monotonic() - began)
            # Requests keep coming on schedule, whether or not the earlier ones have been answered.
            asked, probes, began = [], [], time.monotonic()
            while (elapsed := time.monotonic() - began) < 15:
                asked += [asyncio.create_task(ask()) for _ in range(int(10 * capacity * elapsed) - len(asked))]
                if len(probes) < 10 * elapsed:
                    probes += [asyncio.create_task(probe(f"/v2/health/{kind}")) for kind in ("live", "ready")]
                await asyncio.sleep(0.005)
            return capacity, Counter(await asyncio.gather(*asked)), max(await asyncio.gather(*probes))

    (folder / "slow.json").write_bytes(recurrent(1024))
    with graphmill(folder, folder / "slow.json") as server:
        capacity, statuses, slowest = asyncio.run(run(server))
    print(
        f"Ten times {capacity:.0f} requests a second: {dict(statuses)}. The slowest probe took {slowest * 1e3:.0f} ms."
    )
    assert set(statuses) == {200, 429} and slowest < 1


def schema(folder, arguments):
    (folder / "schemathesis.toml").write_text(SCHEMATHESIS_SETTINGS)
    kinds = "status_code", "content_type", "response_headers", "response_schema"
    checks = ",".join(["not_a_server_error", *(f"{kind}_conformance" for kind in kinds)])
    with graphmill(folder, EXAMPLES / "affine.json", "--max-request-memory", "256MiB") as server:
        flags = ["--checks", checks, "--max-examples", str(arguments.examples), "--seed", "1"]
        subprocess.run([arguments.schemathesis, "run", f"{server.url}/openapi.json", *flags], cwd=folder, check=True)


def main():
    checks = {check.__name__: check for check in (soak, kill, full, overload, schema)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checks", nargs="+", choices=checks)
    parser.add_argument("--requests", type=int, default=100_000, help="in the soak; caches fill for the first 40,000")
    parser.add_argument("--kills", type=int, default=10)
    parser.add_argument("--small-disk", type=Path)
    parser.add_argument("--schemathesis", default="schemathesis", help="the program")
    parser.add_argument("--examples", type=int, default=50, help="for each operation")
    arguments = parser.parse_args()
    for name in arguments.checks:
        print(f"{name}:", end=" ", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            try:
                checks[name](Path(folder), arguments)
            finally:
                log = Path(folder, "graphmill.log")
                lines = log.read_text().splitlines() if log.exists() else []
                for line in [line for line in lines if '"level":"error"' in line][:5]:
                    print(json.loads(line).get("exception", line), file=sys.stderr)


if __name__ == "__main__":
    main()
