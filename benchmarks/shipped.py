"""Time quantised, optimised and plain exports of public models beside ONNX Runtime and OpenVINO.

    python benchmarks/shipped.py FOLDER [--threads 1 2] [--starts] [-k TEXT]

FOLDER holds four exports, each made by `optimum-cli export onnx --model MODEL --task TASK FOLDER/NAME`:

    reranker  cross-encoder/ms-marco-MiniLM-L6-v2   text-classification
    resnet50  microsoft/resnet-50                   image-classification
    whisper   openai/whisper-tiny                   automatic-speech-recognition-with-past
    smollm    HuggingFaceTB/SmolLM2-135M-Instruct   text-generation-with-past

Their other forms are written there on the first run. OpenVINO joins if it is installed; `pip install --no-deps
openvino` leaves out its telemetry. With --starts, the table is of the time to a first answer, and of peak memory.
"""

import argparse
import importlib
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
from shipped_workloads import Shipped, made_up, shipped_workloads

OURS, ONNX_RUNTIME, OPENVINO = "graphmill_engine", "onnxruntime", "openvino"
TOLERANCE = 1e-4
"""Of the largest output, for float32 files."""
ROUNDING = {"float16": 3, "int8": 1.5, "int4": 1.5, "qdq": 1.5}
"""How many times as far from the float32 original as ONNX Runtime we may be. It computes float16 files in float32."""
BFLOAT16_TOLERANCE = 0.05

Answer = Callable[[dict[str, np.ndarray]], np.ndarray]


def opened(runtime: str, path: Path | str, form: str, threads: int) -> Answer:
    module, is_bfloat16 = importlib.import_module(runtime), form == "bfloat16"
    if runtime == OURS:
        options = module.Options(precision="bfloat16" if is_bfloat16 else "float32")
        program = module.compile(module.load(path), threads=threads, options=options)
        return lambda inputs: next(iter(program.run(inputs).values()))
    if runtime == ONNX_RUNTIME:
        options = module.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 3
        session = module.InferenceSession(path, options)
        return lambda inputs: session.run(None, inputs)[0]
    settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "bf16" if is_bfloat16 else "f32"}
    request = module.Core().compile_model(path, "CPU", settings | {"ENABLE_CPU_PINNING": False}).create_infer_request()
    return lambda inputs: request.infer(inputs, share_inputs=True, share_outputs=True)[0]


def check(workload: Shipped, folder: Path, ours: Answer, theirs: Answer) -> None:
    original, declared = opened(ONNX_RUNTIME, workload.original(folder), "float32", 1), workload.declared_inputs(folder)
    count = -(-32 // original(made_up(declared)).size)  # One logit says little about an error's size.
    samples = [made_up(declared, seed) for seed in range(count)]
    expected, found, peers = (np.stack([answer(inputs) for inputs in samples]) for answer in (original, ours, theirs))
    if workload.form in ROUNDING:
        error, allowed = np.linalg.norm(found - expected), ROUNDING[workload.form] * np.linalg.norm(peers - expected)
    else:
        tolerance = BFLOAT16_TOLERANCE if workload.form == "bfloat16" else TOLERANCE
        error, allowed = np.abs(found - expected).max(), tolerance * np.abs(expected).max()
    if not error <= allowed:
        raise SystemExit(f"{workload.name}, {workload.form}: the error is {error:.2g}, and {allowed:.2g} is allowed.")


def speed_row(workload: Shipped, folder: Path, counts: list[int]) -> list[str]:
    from measuring import alternate, timer

    from graphmill_engine.targets.cpu.processor import host_processor

    target = workload.target if host_processor().has("avx512bf16") else 1
    path, inputs, cells = workload.file(folder), made_up(workload.declared_inputs(folder)), []

    def timed(first: Answer, second: Answer) -> tuple[float, float]:
        return alternate(timer(lambda: first(inputs)), timer(lambda: second(inputs)), rounds=5)

    for threads in counts:
        ours, theirs = (opened(runtime, path, workload.form, threads) for runtime in (OURS, ONNX_RUNTIME))
        if threads == counts[0]:
            check(workload, folder, ours, theirs)
        seconds, peer_seconds = timed(ours, theirs)
        missed, over_openvino = " (missed)" * (seconds > target * peer_seconds), "-"
        if importlib.util.find_spec(OPENVINO):
            try:
                over_openvino = f"{np.divide(*timed(ours, opened(OPENVINO, path, workload.form, threads))):.2f}"
            except RuntimeError:
                over_openvino = "refused"
        cells.append((f"{peer_seconds * 1e3:.3g}", f"{seconds / peer_seconds:.2f}{missed}", over_openvino))
    return [" / ".join(column) for column in zip(*cells, strict=True)]


def first_answer(runtime: str, path: str, form: str, declared: list) -> None:
    """Runs in a new process. Its imports are not timed, but they count towards its memory."""
    importlib.import_module(runtime)
    inputs, started = made_up(declared), time.perf_counter()
    opened(runtime, path, form, 1)(inputs)
    seconds = time.perf_counter() - started
    peak = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM"))
    print(json.dumps([seconds, int(peak.split()[1]) / 1024]))


def start_row(workload: Shipped, folder: Path) -> list[str]:
    description = [str(workload.file(folder)), workload.form, workload.declared_inputs(folder)]
    with tempfile.TemporaryDirectory() as cache:

        def start(runtime: str) -> list[float]:
            command = [sys.executable, __file__, "--first-answer", json.dumps([runtime, *description])]
            return json.loads(subprocess.check_output(command, env=os.environ | {"GRAPHMILL_KERNEL_CACHE": cache}))

        (theirs, their_peak), (cold, peak), (warm, _) = map(start, (ONNX_RUNTIME, OURS, OURS))
    return [
        f"{theirs:.1f}",
        f"{cold:.1f}{' (missed)' * (cold > max(2 * theirs, 2))}",
        f"{warm:.1f}{' (missed)' * (warm > theirs)}",
        f"{their_peak:.0f}",
        f"{peak:.0f}{' (missed)' * (peak > 1.2 * their_peak + 80)}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--starts", action="store_true")
    parser.add_argument("-k", default="", help="only workloads whose name or form holds this text")
    arguments = parser.parse_args()
    titles = ["ONNX Runtime, ms", "Our time over its", "Over OpenVINO's"]
    if arguments.starts:
        titles = ["ONNX Runtime, s", "Ours, cold", "Ours, warm", "ONNX Runtime, MB", "Ours"]
    print("| " + " | ".join(["Workload", "Form", *titles]) + " |\n" + "| --- " * (2 + len(titles)) + "|")
    for workload in shipped_workloads():
        if arguments.k in f"{workload.name} {workload.form}":
            folder = arguments.folder
            cells = start_row(workload, folder) if arguments.starts else speed_row(workload, folder, arguments.threads)
            print("| " + " | ".join([workload.name, workload.form, *cells]) + " |", flush=True)


if __name__ == "__main__":
    first_answer(*json.loads(sys.argv[2])) if sys.argv[1:2] == ["--first-answer"] else main()
