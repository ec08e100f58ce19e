"""Comparing an exported model with its original, before it is written."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from graphmill_engine.core.elementwise import is_float
from graphmill_engine.core.node import FLOAT64, INT64, Array
from graphmill_engine.export.model import LENGTHS, Exported
from graphmill_engine.export.samples import samples
from graphmill_engine.formats.loading import load
from graphmill_engine.graph.graph import Graph, feeding
from graphmill_engine.runtime.program import compile
from graphmill_engine.runtime.request import Sequences
from graphmill_engine.support.errors import UnsupportedError

Arrays = dict[str, Array]

_TOLERANCES = {2: 5e-2, 4: 1e-3, 8: 1e-10}
"""By the bytes of the narrowest float. They are relative to each value, or to the median one if that is larger."""
_SMALLEST_SCALE = 0.01


def _onnx_runtime() -> Any:
    """The module, if it is installed."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    try:
        import onnxruntime
    except ImportError:
        return None
    onnxruntime.disable_telemetry_events()
    return onnxruntime


def _run_with(onnxruntime: Any, content: bytes, batches: Sequence[Arrays]) -> list[Sequence[Array]]:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # Its errors are raised as well.
    session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
    return [session.run(None, inputs) for inputs in batches]


def _run_here(content: bytes, batches: Sequence[Arrays]) -> list[Sequence[Array]]:
    program = compile(load(content), "numpy")
    return [list(program.run(inputs).values()) for inputs in batches]


def _flat(values: Mapping[str, Any], declared: Sequence[Any]) -> Arrays:
    """The values of a model's inputs or outputs."""
    arrays = {key + LENGTHS: np.array(x.lengths, INT64) for key, x in values.items() if isinstance(x, Sequences)}
    arrays |= {key: value.data if isinstance(value, Sequences) else value for key, value in values.items()}
    return {port.name: arrays[port.name] for port in declared}


def _difference(name: str, found: Array, expected: Array, tolerance: float) -> float:
    """The largest one. Raises if it is more than rounding."""
    start = f"Nothing was written, since the ONNX model's {name[:200]!r} differs from the original's"
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        types = (f"{array.dtype} {list(array.shape)}" for array in (found, expected))
        raise UnsupportedError(f"{start}: it is {next(types)} in place of {next(types)}.")
    tolerance *= is_float(expected.dtype)
    found, expected = (array.astype(FLOAT64).ravel() for array in (found, expected))
    finite = np.isfinite(expected)
    sizes = np.abs(expected[finite])
    usual = max(float(np.median(sizes[sizes > 0])) if sizes.any() else 0, _SMALLEST_SCALE)
    close = (found == expected) | (np.isnan(found) & np.isnan(expected))
    differences = np.abs(found[finite] - expected[finite])
    close[finite] = differences <= tolerance * np.maximum(sizes, usual)
    if not close.all():
        raise UnsupportedError(f"{start}: it has {found[~close][0]:.7g} in place of {expected[~close][0]:.7g}.")
    return float(differences.max(initial=0))


def check(graph: Graph, exported: Exported, content: bytes) -> str:
    """Says what was compared. Raises UnsupportedError if the two differ."""
    tried, ports = samples(graph, exported.inputs, exported.outputs), exported.model.graph
    expected = [_flat(sample.outputs, ports.output) for sample in tried]
    batches, onnxruntime = [_flat(sample.inputs, ports.input) for sample in tried], _onnx_runtime()
    runtime = f"ONNX Runtime {onnxruntime.__version__}" if onnxruntime else "graphmill's own ONNX loader"
    try:
        found = _run_with(onnxruntime, content, batches) if onnxruntime else _run_here(content, batches)
    except Exception as error:  # ONNX Runtime's errors have no base class of their own.
        raise UnsupportedError(f"Nothing was written, since {runtime} cannot run the ONNX model: {error}") from error
    floats = (x.dtype for x in feeding(exported.outputs.values()) if is_float(x.dtype))
    tolerance = _TOLERANCES[min((max(dtype.itemsize, 2) for dtype in floats), default=4)]
    largest = max(
        _difference(name, np.asarray(value), wanted[name], tolerance)
        for values, wanted in zip(found, expected, strict=True)
        for name, value in zip(wanted, values, strict=True)
    )
    sizes = "two sizes" if len(tried) > 1 else "one size, since no other was found that fits"
    return f"Checked with {runtime} on seeded inputs of {sizes}. The largest difference is {largest:.2g}."
