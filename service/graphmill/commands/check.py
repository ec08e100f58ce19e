"""`graphmill check`: whether a device gives the reference's answers, as a report to paste into a bug report."""

import platform
import re
from collections.abc import Callable, Iterable
from functools import cache, partial
from importlib.metadata import distributions
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from typer import Argument, Exit, Option

import graphmill_engine as gm
from graphmill.commands import arguments
from graphmill.commands.inputs import made_up, read_inputs
from graphmill.commands.shared import load_model, local_settings, printable
from graphmill.settings import Settings
from graphmill.wire.tensors import is_optional
from graphmill_engine.hosting import Finding, compare, kernel_checks

Checks = Iterable[tuple[str, Callable[[], Finding]]]

_PACKAGES = re.compile(r"graphmill|numpy|llvmlite|cupy.*|nvidia[-_](cublas|cudnn|cuda[-_]nvrtc).*", re.IGNORECASE)
_BATCH_SIZES, _STEPS = (1, 4), 32
_TOLERANCES = {"float32": 1e-3, "float16": 2e-2, "bfloat16": 5e-2, "int8": 5e-2, "uint8": 5e-2}
"""For a whole model, by the narrowest type that it computes in. TF32 has the bits of float16.

In a quantised model, a last bit can tip a value into the next level.
"""
_MODEL_HELP = "A CNTK, ONNX or graph JSON file. Without one, each family of kernels is checked."
_TOLERANCE_HELP = "For a model: the difference allowed, as a fraction of an output's largest value."


def check(
    model: Annotated[Path | None, Argument(metavar="[MODEL]", help=_MODEL_HELP)] = None,
    inputs: arguments.Inputs = None,
    lengths: arguments.Lengths = None,
    tolerance: Annotated[float | None, Option(metavar="FRACTION", min=0, help=_TOLERANCE_HELP)] = None,
    device: arguments.Device = None,
    threads: arguments.Threads = None,
    precision: arguments.Precision = None,
) -> None:
    """Compare a device with the numpy reference, and time it. The exit status is 1 if anything differs.

    A model's inputs are made up, unless they are given or have a default.
    """
    settings = local_settings(device=device, threads=threads, precision=precision)
    if model is None and (inputs or lengths or precision or tolerance is not None):
        raise gm.InputError("--input, --lengths, --precision and --tolerance are for a model, but none is named.")
    graph = model and load_model(model, settings)
    given = read_inputs(graph, inputs, lengths, settings) if graph else {}
    packages = {f"{each.name} {each.version}" for each in distributions() if _PACKAGES.fullmatch(each.name or "")}
    _say(f"Python {platform.python_version()} on {platform.platform()}")
    _say(", ".join(sorted(packages, key=str.lower)))
    with gm.Pool(settings.device[:1], threads=settings.threads) as pool:
        (status,) = pool.status()
        _say(f"{status.name}: {status.description}")
        if graph:
            failures = _report(_model_checks(graph, given, tolerance, status.name, settings))
        else:
            failures = _report(kernel_checks(status.name, settings.threads))
        (status,) = pool.status()
    for line in status.dropped_candidates:
        _say(f"Dropped: {line}")
    for family in status.disabled_kernels:
        _say(f"FAILED: the self-test switched off the {family} kernels.")
    failures += len(status.disabled_kernels)
    _say(f"{failures} failed." if failures else "All agree with the reference.")
    raise Exit(int(failures > 0))


def _say(line: str) -> None:
    print(printable(line), flush=True)


def _report(checks: Checks) -> int:
    """Print a row for each as it ends, and count those that fail."""
    print(f"\n{'Check':26}{'Difference':>11}{'Allowed':>10}{'ms':>10}")
    failures = 0
    for name, run in checks:
        print(f"{name:26}", end="", flush=True)  # Should the process die, this shows where.
        try:
            _, difference, tolerance, seconds = run()
        except Exception as error:
            failures += 1
            _say(f"FAILED: {type(error).__name__}: {' '.join(str(error).split())[:500]}")
            if isinstance(error, gm.DeviceError):
                break
        else:
            failures += difference > tolerance
            verdict = "DIFFERS" if difference > tolerance else "ok"
            _say(f"{difference:11.1e}{tolerance:10.0e}{seconds * 1e3:10.3f}  {verdict}")
    print()
    return failures


def _tolerance_for(graph: gm.Graph, options: gm.Options) -> float:
    types = {variable.dtype.name for variable in graph.variables} | {options.precision}
    return max(_TOLERANCES.get(name, 0) for name in (types | {"float16"} if options.allow_tf32 else types))


def _model_checks(
    graph: gm.Graph, given: dict[str, Any], tolerance: float | None, device: str, settings: Settings
) -> Checks:
    program, reference = (
        gm.compile(graph, name, settings.threads, options=settings.options, limits=settings.limits)
        for name in (device, "numpy")
    )
    if tolerance is None:
        tolerance = _tolerance_for(graph, settings.options)
    known = {graph.find(name): value for name, value in given.items()}
    wanted = [variable for variable in graph.inputs if variable in known or not is_optional(variable)]
    for size in _BATCH_SIZES[: 1 if known else None]:
        values = {x.uid: known[x] if x in known else made_up(x, reference, size, _STEPS) for x in wanted}
        name = "the given inputs" if known else f"batch {size}"
        yield name, partial(_compare_programs, name, tolerance, program, reference, values)


def _compare_programs(
    name: str, tolerance: float, program: gm.Program, reference: gm.Program, values: dict[str, Any]
) -> Finding:
    def arrays(program: gm.Program) -> list[Any]:
        outputs = program.evaluate(gm.Request(values)).outputs.values()
        return [np.asarray(part) for output in outputs for part in (output if isinstance(output, list) else [output])]

    expected = cache(partial(arrays, reference))
    return compare(name, tolerance, lambda _: arrays(program), lambda _: expected())
