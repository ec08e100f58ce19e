"""Runs a model fuzzer: every mutant must load and run, or raise a GraphmillError, in bounded time and memory."""

import argparse
import itertools
import math
import random
import resource
import signal
import sys
import tempfile
import time
import traceback
from collections import Counter
from pathlib import Path

import numpy as np

import graphmill_engine as gm

# The seeds are the tests' own models.
sys.path.append(str(Path(__file__).parents[1] / "engine" / "tests" / "helpers"))

LIMITS = gm.Limits(nodes=2000, memory=32 << 20)
MOST_CPU_SECONDS = 10
MOST_BYTES = 4 << 30
MOST_INPUT_ELEMENTS = 10_000


class HangError(Exception):
    pass


def _stop(*_):
    raise HangError(f"More than {MOST_CPU_SECONDS} seconds of work.")


def _inputs_for(graph):
    inputs = {}
    for variable in graph.inputs:
        shape = [size or 3 for size in variable.shape]
        if math.prod(shape) > MOST_INPUT_ELEMENTS:
            return None
        batch = np.ones([2] * len(variable.dynamic_axes) + shape, variable.dtype)
        inputs[variable.uid] = list(batch) if len(variable.dynamic_axes) > 1 else batch
    return inputs


def exercise(content, folder, device):
    """How far a model gets."""
    try:
        graph = gm.load(content, limits=LIMITS)
    except gm.GraphmillError:
        return "refused"
    # What loads must also survive being saved: an error here is a finding.
    if graph.format != "onnx":
        graph.save(folder / "saved.json")
        gm.load(folder / "saved.json", limits=LIMITS)
    if (inputs := _inputs_for(graph)) is None:
        return "loaded"
    try:
        # A loop may be endless, but must stop at its deadline.
        gm.compile(graph, device, limits=LIMITS).evaluate(gm.Request(inputs, cancellation=gm.Cancellation(2)))
    except gm.GraphmillError:
        return "loaded"
    return "ran"


def main(description, make_mutant, exercise=exercise):
    """`make_mutant(random)` returns the bytes of a model, or of whatever another `exercise` takes."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--runs", type=int, help="stop after this many mutants")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="numpy", help="cpu also tries the compiler, on fewer mutants a second")
    parser.add_argument("--keep", type=Path, help="a folder for the first mutant of each finding")
    arguments = parser.parse_args()
    if sys.platform == "linux":
        resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))
    signal.signal(signal.SIGPROF, _stop)

    outcomes, findings = Counter(), set()
    deadline = time.monotonic() + arguments.seconds
    with tempfile.TemporaryDirectory() as folder:
        for run in itertools.islice(itertools.count(), arguments.runs):
            if time.monotonic() > deadline:
                break
            content = make_mutant(random.Random(f"{arguments.seed}/{run}"))
            signal.setitimer(signal.ITIMER_PROF, MOST_CPU_SECONDS)
            try:
                outcomes[exercise(content, Path(folder), arguments.device)] += 1
            except Exception as error:
                outcomes["failed"] += 1
                frames = traceback.extract_tb(error.__traceback__)
                frames = [frame for frame in frames if "graphmill" in frame.filename] or frames
                if (place := (type(error), frames[-1].filename, frames[-1].lineno)) not in findings:
                    findings.add(place)
                    print(f"Run {run}:", "".join(traceback.format_exception(error, limit=-5))[-2000:], flush=True)
                    if arguments.keep:
                        arguments.keep.mkdir(parents=True, exist_ok=True)
                        (arguments.keep / f"{arguments.seed}-{run}").write_bytes(content)
            finally:
                signal.setitimer(signal.ITIMER_PROF, 0)
    print(", ".join(f"{outcomes[name]} {name}" for name in ("refused", "loaded", "ran", "failed")))
    return int(bool(findings))


def mutate_bytes(content, random):
    """Flip, overwrite, cut, drop or repeat some bytes."""
    data = bytearray(content)
    for _ in range(random.choice((1, 1, 1, 2, 4))):
        at, size = random.randrange(len(data) + 1), random.choice((1, 2, 4, 8, 40))
        match random.randrange(12):
            case 0:
                del data[at:]
            case 1:
                del data[at : at + size]
            case 2:
                data[at:at] = data[at : at + size]
            case 3 | 4 | 5:
                data[at : at + 1] = random.randbytes(1)
            case _:
                width = random.choice((1, 4, 8))
                number = random.choice((0, 1, 2, 3, 7, -1, -2, 255, 2**16, 2**31 - 1, 2**31, 2**40, 2**63))
                data[at : at + width] = (number % 2 ** (8 * width)).to_bytes(width, "little")
    return bytes(data)
