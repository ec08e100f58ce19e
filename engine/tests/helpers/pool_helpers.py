"""Devices that are slow, full or failing on demand, and small graphs to run on them."""

import threading
import time
from contextlib import contextmanager

import numpy as np
from onnx import helper, numpy_helper

import graphmill_engine as gm
from graphmill_engine.pool.devices import Device


def node(name, op, *inputs, **attributes):
    return {"name": name, "op": op, "inputs": list(inputs), "attributes": attributes}


def sequence(name, *shape, **more):
    return {"name": name, "shape": list(shape), "dynamicAxes": ["batch", "sequence"], **more}


def weights(name, *shape):
    return {"name": name, "shape": list(shape), "init": {"type": "uniform", "range": 0.5, "seed": sum(name.encode())}}


def load(inputs, nodes, parameters=(), outputs=None):
    outputs = outputs or [nodes[-1]["name"]]
    return gm.load({"version": 1, "inputs": inputs, "parameters": list(parameters), "nodes": nodes, "outputs": outputs})


def dense(width=4):
    nodes = [node("xW", "Times", "x", "W"), node("z", "Softmax", "xW")]
    return load([{"name": "x", "shape": [3]}], nodes, [weights("W", 3, width)])


def recurrence(delay="PastValue", offset=1):
    """Nodes for `h = tanh(x W + delayed(h) U)`, and their parameters."""
    nodes = [
        node("before", delay, "h", offset=offset),
        node("xW", "Times", "x", "W"),
        node("hU", "Times", "before", "U"),
        node("sum", "Plus", "xW", "hU"),
        node("h", "Tanh", "sum"),
    ]
    return nodes, [weights("W", 3, 4), weights("U", 4, 4)]


def onnx_graph(nodes, inputs, **constants):
    declared = [helper.make_tensor_value_info(name, kind, shape) for name, (kind, shape) in inputs.items()]
    stored = [numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()]
    made = [helper.make_node(op, operands.split(), outputs.split(), **more) for op, operands, outputs, more in nodes]
    graph = helper.make_graph(made, "test", declared, [helper.make_empty_tensor_value_info("z")], stored)
    return gm.load(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)]).SerializeToString())


def random(seed, *shape):
    return np.random.default_rng(seed).uniform(-1, 1, shape).astype(np.float32)


def assert_same(found, expected):
    """Compare two results' maps of arrays, or of lists of arrays."""
    assert list(found) == list(expected)
    for key, wanted in expected.items():
        assert isinstance(found[key], list) == isinstance(wanted, list)
        for part, like in zip(*(x if isinstance(x, list) else [x] for x in (found[key], wanted)), strict=True):
            np.testing.assert_allclose(part, like, rtol=1e-5, atol=1e-6, strict=True)


def wait_until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


class FakeDevice(Device):
    """Runs the reference once its gate is open, after raising whatever is in `errors`."""

    def __init__(self, name="fake", memory=1 << 30, workers=1, host=False, description="fake", spare_workers=0):
        super().__init__(name, description, memory, workers)
        self.host, self.spare_workers = host, spare_workers
        self.gate = threading.Event()
        self.gate.set()
        self.errors, self.loaded, self.threads, self.callers = [], [], [], []
        self.entered = self.interrupted = self.released = 0

    def load(self, graph, threads, limits):
        self.loaded.append(graph)
        return _FakeProgram(self, gm.compile(graph, "numpy", limits=limits))

    def release(self):
        self.released += 1


class _FakeProgram:
    def __init__(self, device, program):
        self.device, self.program, self.memory = device, program, program.memory

    def prepare(self, options=None):
        if self.device.errors:
            raise self.device.errors.pop(0)

    def evaluate(self, request, threads):
        device = self.device
        device.threads.append(threads)
        device.callers.append(threading.current_thread())
        device.entered += 1
        while not device.gate.wait(0.001):
            if request.cancellation.cancelled:
                device.interrupted += 1
                request.cancellation.check()
        self.prepare()
        return self.program.evaluate(request)


@contextmanager
def held(pool, device):
    """Keep the device's only worker busy, so that what is submitted in the block is all queued together."""
    entered = device.entered
    device.gate.clear()
    blocker = pool.submit(pool.add(dense(), name="blocker"), gm.Request({"x": random(0, 1, 3)}), device=device.name)
    wait_until(lambda: device.entered > entered)
    try:
        yield blocker
    finally:
        device.gate.set()


def run_together(graph, requests):
    """Futures, all done, for requests that were in the queue at the same time."""
    device = FakeDevice()
    with gm.Pool([device]) as pool, held(pool, device):
        model = pool.add(graph)
        return [pool.submit(model, request) for request in requests]
