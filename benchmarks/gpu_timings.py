"""The timed parts of gpu.py: graphmill against PyTorch eager, in alternating blocks.

Each precision is compared twice: with PyTorch held to the same arithmetic and tuning its convolutions, and with
PyTorch as it comes, which uses TF32 for convolutions and recurrences, and tunes nothing.
"""

import io
import statistics
import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from gpu_networks import build, example

import graphmill_engine as gm

BLOCKS, BLOCK_SECONDS = 4, 0.15
BATCH_TARGETS = {1: 2, 64: 1}
"""For each batch size, how many times PyTorch's speed is wanted."""


class Switches(NamedTuple):
    tf32_products: bool
    tf32_in_cudnn: bool
    tunes: bool

    def apply(self) -> None:
        torch.backends.cuda.matmul.allow_tf32 = self.tf32_products
        torch.backends.cudnn.allow_tf32, torch.backends.cudnn.benchmark = self.tf32_in_cudnn, self.tunes


DEFAULTS = Switches(
    torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32, torch.backends.cudnn.benchmark
)


class Precision(NamedTuple):
    dtype: torch.dtype
    tf32: bool
    tolerance: float
    """From PyTorch's answer in true float32, as a fraction of its largest value."""


PRECISIONS = {
    "float32": Precision(torch.float32, False, 1e-4),
    "TF32": Precision(torch.float32, True, 1e-2),
    "float16": Precision(torch.float16, False, 2e-2),
}


def race(*contenders: Callable[[], object], before: Callable[[int], None] = lambda _: None) -> list[float]:
    """Each one's seconds for a call: the median within a block, and the best of the blocks.

    `before` is given a contender's number ahead of each of its blocks.
    """
    best = [float("inf")] * len(contenders)
    for _ in range(BLOCKS + 1):  # The first block compiles, tunes and records.
        for number, call in enumerate(contenders):
            before(number)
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


def is_right(label: str, found: Any, expected: torch.Tensor, tolerance: float = 1e-4) -> bool:
    found, wanted = found.get() if hasattr(found, "get") else found, expected.cpu().numpy()
    error = np.abs(found - wanted).max() / np.abs(wanted).max()
    if not error < tolerance:
        print(f"{label}: WRONG, by {error:.1e} of the largest output")
    return bool(error < tolerance)


def time_batch(
    label: str, run: Callable[[Any], Any], network: torch.nn.Module, x: torch.Tensor, precision: Precision
) -> list[Any]:
    """Prints a row for each place that the input may be in, and gives graphmill's answers."""
    host, resident = x.cpu().numpy(), on_device(x)
    rows = {
        "host": (partial(run, host), lambda: network(torch.from_numpy(host).to(x.device)).cpu()),
        "card": (partial(run, resident), lambda: finished(network(x))),
    }
    alike, target = Switches(precision.tf32, precision.tf32, tunes=True), BATCH_TARGETS[len(x)]
    for where, (ours, theirs) in rows.items():
        own, *others = race(ours, theirs, theirs, before=lambda number: (DEFAULTS if number == 2 else alike).apply())
        verdicts = [
            f"{other * 1e3:9.3f}{other / own:6.2f}x {'met   ' if other / own >= target else 'MISSED'}"
            for other in others
        ]
        print(f"{label:30}{where:6}{own * 1e3:10.3f}  {'  '.join(verdicts)}")
    return [ours() for ours, _ in rows.values()]


def exported(network: torch.nn.Module, x: torch.Tensor) -> gm.Graph:
    file = io.BytesIO()
    names = {"input_names": ["x"], "output_names": ["z"], "dynamic_axes": {"x": {0: "batch"}, "z": {0: "batch"}}}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(network, (x,), file, dynamo=False, **names)
    return gm.load(file.getvalue())


def time_network(device: str, name: str) -> bool:
    print(f"{'Milliseconds':30}{'input':6}{'graphmill':>10}  {'PyTorch alike':>16}{'PyTorch defaults':>25}")
    right, reference = True, build(name).to(device)
    for kind, precision in PRECISIONS.items():
        network = build(name).to(device, precision.dtype)
        graph = exported(network, example(name, 1, precision.dtype).to(device))
        program = gm.compile(graph, device, options=gm.Options(allow_tf32=precision.tf32))
        for size in BATCH_TARGETS:
            label, x = f"{name}, {kind}, batch {size}", example(name, size, precision.dtype).to(device)
            try:
                answers = time_batch(
                    label, lambda x, program=program: program.run({"x": x})["z"], network, x, precision
                )
            except gm.DeviceError as error:
                raise gm.DeviceError(f"{label}: the device failed. {error}") from None
            Switches(False, False, False).apply()
            expected = reference(x.float() if x.is_floating_point() else x)
            right &= all([is_right(label, answer, expected, precision.tolerance) for answer in answers])  # noqa: C419
    return right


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
            f"bandwidth of {2 * x.nbytes / copying / 1e9:.0f} GB/s (target 80%: {'met' if share >= 0.8 else 'MISSED'})"
        )
    return right


def run(device: str, part: str) -> bool:
    with gm.Pool([device]) as pool, torch.no_grad():
        print(f"\n{part} on {pool.status()[0].description}, against PyTorch {torch.__version__}")
        right = time_reductions(device) if part == "reductions" else time_network(device, part)
        for line in pool.status()[0].dropped_candidates:
            print(f"Dropped: {line}")
    return right
