"""The conformance part of gpu.py: the ONNX standard's node tests, and cases recorded from CNTK.

Every case runs three times, since the second run is recorded as a CUDA graph and the third is replayed.
"""

import io
import json
import re
import sys
import warnings
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto, numpy_helper
from onnx.backend.test.loader import load_model_tests

import graphmill_engine as gm


class Case(NamedTuple):
    model: bytes
    request: gm.Request
    outputs: dict[str, Any]
    gradients: dict[str, Any]
    rtol: float
    atol: float
    relative_to_largest: float = 0.0


Cases = Iterator[tuple[str, Callable[[], Case]]]


def onnx_cases() -> Cases:
    def read(case: Any) -> Case:
        inputs, outputs = (
            {
                slot.name: numpy_helper.to_array(value) if isinstance(value, TensorProto) else value
                for slot, value in zip(slots, values, strict=False)
            }
            for slots, values in zip((case.model.graph.input, case.model.graph.output), case.data_sets[0], strict=True)
        )
        request = gm.Request(inputs, list(outputs))
        return Case(case.model.SerializeToString(), request, outputs, {}, case.rtol, max(case.atol, 1e-5))

    with warnings.catch_warnings(action="ignore"):
        cases = load_model_tests(kind="node")
    return ((case.name, partial(read, case)) for case in cases)


def cntk_cases(folder: Path) -> Cases:
    """Each zip holds, for each case, <id>/case.json, <id>/graph.model and <id>/arrays.npz."""

    def read(bundle: zipfile.ZipFile, name: str) -> Case:
        case = json.loads(bundle.read(f"{name}/case.json"))
        arrays = np.load(io.BytesIO(bundle.read(f"{name}/arrays.npz")))

        def value(entry: dict[str, Any]) -> Any:
            array = arrays[entry["key"]]
            return np.split(array, np.cumsum(entry["lengths"])[:-1]) if entry["kind"] == "sequences" else array

        def values(entries: list[dict[str, Any]]) -> dict[str, Any]:
            return {entry["uid"]: value(entry) for entry in entries}

        wanted, outputs = case["gradient"], values(case["outputs"])
        gradients = values(wanted["wrt"]) if wanted else {}
        asked = gm.Gradients(wanted["of"], list(gradients), weights=value(wanted["seed"])) if wanted else None
        request = gm.Request(values(case["inputs"]), list(outputs), gradients=asked)
        # A float32 convolution rounds relative to its largest value, not to each one.
        scaled = 2e-6 * ("Convolution" in case["ops"] and case["dtype"] == "float32")
        return Case(bundle.read(f"{name}/graph.model"), request, outputs, gradients, case["rtol"], case["atol"], scaled)

    for path in sorted(folder.glob("*.zip")):
        with zipfile.ZipFile(path) as bundle:
            for entry in sorted(name for name in bundle.namelist() if name.endswith("/case.json")):
                name = entry.removesuffix("/case.json")
                yield f"{path.stem}/{name}", partial(read, bundle, name)


def agrees(found: Any, wanted: Any, case: Case) -> bool:
    if isinstance(wanted, list):
        if list(map(len, found)) != list(map(len, wanted)):
            return False
        found, wanted = np.concatenate(found), np.concatenate(wanted)
    found, wanted = np.asarray(found), np.asarray(wanted)
    if found.shape != wanted.shape or wanted.dtype.kind in "iubOU":  # Integers, booleans and strings.
        return np.array_equal(found, wanted)
    found, wanted = found.astype(np.float64), wanted.astype(np.float64)
    atol = max(case.atol, case.relative_to_largest * np.abs(wanted[np.isfinite(wanted)]).max(initial=0))
    return np.allclose(found, wanted, case.rtol, atol, equal_nan=True)


def problem_with(case: Case, device: str, runs: int) -> str | None:
    try:
        program = gm.compile(gm.load(case.model), device)
        for run in range(runs):
            result = program.evaluate(case.request)
            for found, expected in (result.outputs, case.outputs), (result.gradients, case.gradients):
                if wrong := [key for key, wanted in expected.items() if not agrees(found[key], wanted, case)]:
                    return f"{wrong[0]!r} is wrong in run {run + 1}"
    except gm.DeviceError:
        raise
    except Exception as error:
        return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
    return None


def status_of(device: str) -> gm.DeviceStatus:
    with gm.Pool([device]) as pool:
        return pool.status()[0]


def faults_of(status: gm.DeviceStatus) -> list[str]:
    """A library that fails, or a CUDA graph that cannot be captured, leaves the answers right. It still counts."""
    return [line for line in status.dropped_candidates if re.match(r"[^:]* (failed|differed)", line)]


def run(device: str, folder: Path | None, first: int, stride: int) -> bool:
    status = status_of(device)
    if status.disabled_kernels:
        print(f"The self-test switched off: {', '.join(status.disabled_kernels)}")
    counts: Counter[str] = Counter()
    for name, read in islice(chain(onnx_cases(), cntk_cases(folder) if folder else ()), first, None, stride):
        case = read()
        try:
            problem = problem_with(case, device, runs=3)
        except gm.DeviceError as error:
            raise gm.DeviceError(f"{name}: the device failed. {error}") from None
        before, status = status, status_of(device)
        new_faults = [line for line in faults_of(status) if line not in faults_of(before)]
        if not (problem := problem or " ".join(new_faults)):
            counts["passed"] += 1
        elif not new_faults and problem_with(case, "numpy", runs=1):
            counts["not passed by the reference either"] += 1
        else:
            counts["failed"] += 1
            print(f"{name}: {problem}")
    summary = ", ".join(f"{count} {verdict}" for verdict, count in counts.items())
    print(f"conformance {first}/{stride} on {status.description}: {summary}")
    return bool(counts["passed"]) and not counts["failed"] and not status.disabled_kernels


def run_on_the_double(device: str, folder: Path | None, first: int, stride: int) -> bool:
    """Run the kernels on the host, and then compile every one of them with the real NVRTC."""
    sys.path.append(str(Path(__file__).parents[1] / "engine" / "tests" / "helpers"))
    import cupy_double

    with cupy_double.installed() as machine:
        passed = run(device, folder, first, stride)
    print(
        f"{machine.replays} runs were replayed, and {cupy_double.compile_for_a_card(machine.sources)} kernels compile"
    )
    return passed
