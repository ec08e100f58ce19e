"""What surrounds the kernels: the cost of a call, start-up, memory, growth with size, and gradients.

python benchmarks/overheads.py
"""

import json
import os
import subprocess
import sys
import tempfile
import tracemalloc
from pathlib import Path

import numpy as np
from measuring import alternate, timer
from networks import session_for
from onnx_workloads import Builder, mlp, normal, recurrent, resnet

import graphmill_engine as gm

# Each side runs in a new process. Its imports are not timed, but they count towards its memory.
START = """
import json, sys, time
import numpy as np
{imports}
inputs = {{"x": np.ones((1, 3, 224, 224), np.float32)}}
started = time.perf_counter()
{answer}
seconds = time.perf_counter() - started
peak = next(line for line in open("/proc/self/status") if line.startswith("VmHWM"))
print(json.dumps([seconds, int(peak.split()[1]) / 1024]))
"""
OURS = START.format(
    imports="import graphmill_engine as gm, graphmill_engine.formats.onnx.importer\n"
    "import graphmill_engine.targets.cpu.target",
    answer="gm.compile(gm.load(sys.argv[1])).run(inputs)",
)
THEIRS = START.format(
    imports="import onnxruntime", answer="onnxruntime.InferenceSession(sys.argv[1]).run(None, inputs)"
)


def report(name: str, figures: str, ratio: float, target: float) -> None:
    print(f"| {name} | {figures} | {ratio:.2f}{' (missed)' * bool(ratio > target)} | {target} |", flush=True)


def trivial_call() -> None:
    build, inputs = Builder(), normal(1, 4)
    model = build.finish(build("Relu", "x"), x=["batch", 4])
    program, session = gm.compile(gm.load(model)), session_for(model, 1)
    ours, theirs = alternate(timer(lambda: program.run(inputs)), timer(lambda: session.run(None, inputs)))
    report("`run` on a trivial graph", f"{ours * 1e6:.1f} µs against {theirs * 1e6:.1f}", ours / theirs, 1)


def called(name: str, model: bytes, inputs: dict[str, np.ndarray]) -> None:
    graph = gm.load(model)
    caller = {
        "version": 1,
        "inputs": [{"name": "x", "shape": list(inputs["x"].shape[1:])}],
        "nodes": [{"name": "y", "op": "Call", "inputs": ["x"], "attributes": {"model": "model"}}],
        "outputs": ["y"],
    }
    programs = [gm.compile(each, threads=1) for each in (gm.load(caller, models={"model": graph}), graph)]
    through, alone = alternate(*(timer(lambda program=program: program.run(inputs)) for program in programs))
    figures = f"{through * 1e3:.3g} ms against {alone * 1e3:.3g}"
    report(f"{name}: through `Call`, over the model alone", figures, through / alone, 1.05)


def start_up(folder: Path) -> None:
    (model := folder / "model.onnx").write_bytes(resnet(50))

    def start(script: str, cache: str) -> list[float]:
        environment = os.environ | {"GRAPHMILL_KERNEL_CACHE": str(folder / cache)}
        return json.loads(subprocess.check_output([sys.executable, "-c", script, model], env=environment))

    rounds = [[start(THEIRS, "none"), start(OURS, f"cache{n}"), start(OURS, f"cache{n}")] for n in range(5)]
    (theirs, their_peak), (cold, peak), (warm, _) = np.median(rounds, 0)
    for name, ours, target in ("empty", cold, 5), ("warm", warm, 2):
        figures = f"{ours:.2f} s against {theirs:.2f}"
        report(f"ResNet-50, file to first answer, {name} kernel cache", figures, ours / theirs, target)
    report("Its peak memory", f"{peak:.0f} MB against {their_peak:.0f}", peak / their_peak, 1.5)


def sequences(steps: int, batch: int) -> dict[str, np.ndarray]:
    return {**normal(steps, batch, 256), "lengths": np.full(batch, steps, np.int32)}


def growth() -> None:
    graph, small = gm.load(recurrent("LSTM")), sequences(20, 12)

    def peak(inputs: dict[str, np.ndarray]) -> int:
        program = gm.compile(graph, threads=1)
        program.prepare()
        tracemalloc.start()
        program.run(inputs)
        found = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return found

    program = gm.compile(graph, threads=1)
    for name, large in ("batch", sequences(20, 120)), ("length", sequences(200, 12)):
        short, long = alternate(*(timer(lambda inputs=inputs: program.run(inputs)) for inputs in (small, large)))
        report(f"LSTM time at ten times the {name}", f"{long * 1e3:.0f} ms against {short * 1e3:.1f}", long / short, 12)
        little, much = peak(small), peak(large)
        report("Its memory", f"{much / 1e6:.0f} MB against {little / 1e6:.1f}", much / little, 12)


def gradient(name: str, model: bytes, inputs: dict[str, np.ndarray]) -> None:
    graph = gm.load(model)
    program = gm.compile(graph, threads=1)
    request = gm.Request(inputs, gradients=gm.Gradients(graph.outputs[0].uid, [p.uid for p in graph.parameters]))
    both, value = alternate(timer(lambda: program.evaluate(request)), timer(lambda: program.run(inputs)))
    figures = f"{both * 1e3:.3g} ms against {value * 1e3:.3g}"
    report(f"{name}: value with every parameter's gradient, over value", figures, both / value, 4)


if __name__ == "__main__":
    print("| Measure | Figures | Ratio | Target |\n" + "| --- " * 4 + "|")
    trivial_call()
    called("MLP, batch 1", mlp(), normal(1, 784))
    called("ResNet-50, batch 1", resnet(50), normal(1, 3, 224, 224))
    with tempfile.TemporaryDirectory() as temporary:
        start_up(Path(temporary))
    growth()
    for size in 1, 64:
        gradient(f"MLP, batch {size}", mlp(), normal(size, 784))
    for size in 1, 32:
        gradient(f"LSTM, batch {size}", recurrent("LSTM"), sequences(50, size))
