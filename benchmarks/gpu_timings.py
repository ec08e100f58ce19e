"""The timed parts of gpu.py: graphmill against PyTorch eager, both in true float32, in alternating blocks."""

import io
import statistics
import time
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

import graphmill_engine as gm

BLOCKS, BLOCK_SECONDS = 5, 0.4


class Lstm(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = torch.nn.LSTM(128, 256, num_layers=2, batch_first=True)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.layers(x)[0]


def build(name: str) -> tuple[torch.nn.Module, tuple[int, ...]]:
    """A network with random weights, and the shape of one sample."""
    if name == "mlp":
        linear, relu = torch.nn.Linear, torch.nn.ReLU
        return torch.nn.Sequential(linear(784, 512), relu(), linear(512, 512), relu(), linear(512, 10)), (784,)
    if name == "lstm":
        return Lstm(), (50, 128)
    import torchvision

    return getattr(torchvision.models, name)(), (3, 224, 224)


def race(*contenders: Callable[[], object]) -> list[float]:
    """Each one's seconds for a call: the median within a block, and the best of the blocks."""
    best = [float("inf")] * len(contenders)
    for _ in range(BLOCKS + 1):  # The first block compiles, tunes and records.
        for number, call in enumerate(contenders):
            times, end = [], time.perf_counter() + BLOCK_SECONDS
            while not times or time.perf_counter() < end:
                start = time.perf_counter()
                call()
                times.append(time.perf_counter() - start)
            best[number] = min(best[number], statistics.median(times))
    return best


def on_device(tensor: torch.Tensor) -> Any:
    """The same memory, as graphmill takes it."""
    if not tensor.is_cuda:
        return tensor.numpy()
    import cupy

    torch.cuda.synchronize(tensor.device)
    return cupy.from_dlpack(tensor)


def finished(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_cuda:
        torch.cuda.synchronize(tensor.device)
    return tensor


def is_right(label: str, found: Any, expected: torch.Tensor) -> bool:
    found, wanted = found.get() if hasattr(found, "get") else found, expected.cpu().numpy()
    error = np.abs(found - wanted).max() / np.abs(wanted).max()
    if not error < 1e-4:
        print(f"{label}: WRONG, by {error:.1e} of the largest output")
    return bool(error < 1e-4)


def time_batch(label: str, program: gm.Program, network: torch.nn.Module, x: torch.Tensor) -> bool:
    host, resident = x.cpu().numpy(), on_device(x)
    rows = {
        "host to host": (
            lambda: program.run({"x": host})["z"],
            lambda: network(torch.from_numpy(host).to(x.device)).cpu(),
        ),
        "on the device": (lambda: program.run({"x": resident})["z"], lambda: finished(network(x))),
    }
    right, target = True, 2 if len(x) == 1 else 1
    for where, (ours, theirs) in rows.items():
        own, other = race(ours, theirs)
        right &= is_right(label, ours(), theirs())
        print(
            f"{label}, {where}: {own * 1e3:.3f} ms, PyTorch {other * 1e3:.3f} ms, {other / own:.2f} times its speed "
            f"(target {target}: {'met' if other / own >= target else 'MISSED'})",
            flush=True,
        )
    return right


def time_network(device: str, name: str) -> bool:
    network, shape = build(name)
    file = io.BytesIO()
    names = {"input_names": ["x"], "output_names": ["z"], "dynamic_axes": {"x": {0: "batch"}, "z": {0: "batch"}}}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(network.eval(), (torch.randn(1, *shape),), file, dynamo=False, **names)
    program, network = gm.compile(gm.load(file.getvalue()), device), network.to(device)
    batches = {f"{name}, batch {size}": torch.randn(size, *shape, device=device) for size in (1, 64)}
    return all([time_batch(label, program, network, x) for label, x in batches.items()])  # noqa: C419


def time_reductions(device: str) -> bool:
    side = 4096 if device == "cpu" else 16384
    x = torch.rand(side, side, device=device)
    copy, resident = torch.empty_like(x), on_device(x)
    work: dict[str, tuple[str, dict[str, Any], Callable[[], torch.Tensor]]] = {
        "sum of each row": ("ReduceElements", {"reductionOpName": "Sum", "axis": 1}, lambda: x.sum(1, keepdim=True)),
        "sum of each column": ("ReduceElements", {"reductionOpName": "Sum", "axis": 0}, lambda: x.sum(0, keepdim=True)),
        "maximum of all": ("ReduceElements", {"reductionOpName": "Max", "axis": "static"}, lambda: x.max()),
        "log-sum-exp of each row": (
            "ReduceElements",
            {"reductionOpName": "LogSum", "axis": 1},
            lambda: x.logsumexp(1, keepdim=True),
        ),
        "softmax of each row": ("Softmax", {"axis": 1}, lambda: x.softmax(1)),
    }
    right = True
    for label, (op, attributes, theirs) in work.items():
        graph = {
            "version": 1,
            "inputs": [{"name": "x", "shape": [side, side], "dynamicAxes": []}],
            "nodes": [{"name": "z", "op": op, "inputs": ["x"], "attributes": attributes}],
            "outputs": ["z"],
        }
        program = gm.compile(gm.load(graph), device)
        own, other, copying = race(
            lambda program=program: program.run({"x": resident}),
            lambda theirs=theirs: finished(theirs()),
            lambda: finished(copy.copy_(x)),
        )
        found = program.run({"x": resident})["z"]
        right &= is_right(label, found, theirs())
        share = (x.nbytes + found.nbytes) / own / (2 * x.nbytes / copying)
        print(
            f"{label}, {side} x {side}: {own * 1e3:.3f} ms, PyTorch {other * 1e3:.3f} ms, {share:.0%} of the copy "
            f"bandwidth of {2 * x.nbytes / copying / 1e9:.0f} GB/s (target 80%: {'met' if share >= 0.8 else 'MISSED'})",
            flush=True,
        )
    return right


def run(device: str, part: str) -> bool:
    torch.manual_seed(0)
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    with torch.no_grad():
        return time_reductions(device) if part == "reductions" else time_network(device, part)
