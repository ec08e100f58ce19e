"""Time graphmill beside ONNX Runtime and CNTK 2.7 on the CPU, check that their outputs agree, and print the ratios.

    python benchmarks/networks.py [--minilm model.onnx] [--cntk PYTHON [--public public.zip]] [--threads 1 2] [-k TEXT]

Each peer and graphmill load the same file. PYTHON is an interpreter that can import cntk; the archive holds the public
ResNet-20 and ATIS tagger as `<case>/graph.model`.
"""

import argparse
import json
import os
import subprocess
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime
from measuring import alternate, peak_operations, relative_error, timer
from onnx_workloads import Workload, normal, sequence_lengths, workloads

import graphmill_engine as gm

TOLERANCE = 1e-4


def session_for(model: bytes | str, threads: int) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    return onnxruntime.InferenceSession(model, options)


def check(name: str, found: np.ndarray, expected: np.ndarray) -> None:
    if not (error := relative_error(found, expected)) <= TOLERANCE:
        raise SystemExit(f"{name}: the outputs differ by {error:.1e} of the largest.")


def beside_onnx_runtime(workload: Workload, counts: list[int], peak: float) -> str:
    model, inputs = workload.model(), workload.inputs()
    graph, cells = gm.load(model), []
    for threads in counts:
        program, session = gm.compile(graph, threads=threads), session_for(model, threads)
        check(workload.name, *program.run(inputs).values(), *session.run(None, inputs))
        ours, theirs = alternate(timer(lambda: program.run(inputs)), timer(lambda: session.run(None, inputs)))  # noqa: B023
        missed = " (missed)" * (ours / theirs > workload.target[threads > 1])
        share = f"{workload.operations / ours / (peak * threads):.0%}" if workload.operations else ""
        cells.append((f"{theirs * 1e3:.3g}", f"{ours / theirs:.2f}{missed}", share))
    theirs, ratios, shares = (" / ".join(filter(None, column)) for column in zip(*cells, strict=True))
    target = " / ".join(map(str, dict.fromkeys(map(float, workload.target))))
    return f"| {workload.name} | {theirs} | {ratios} | {target} | {shares} |"


class CntkPeer:
    def __init__(self, python: str, threads: int) -> None:
        limits = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(threads))
        command = [python, str(Path(__file__).with_name("cntk_peer.py")), str(threads)]
        self.process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=os.environ | limits
        )

    def __call__(self, command: str, **arguments):
        print(json.dumps([command, arguments], default=str), file=self.process.stdin, flush=True)
        for line in self.process.stdout:
            if line.startswith("answer "):
                return json.loads(line.removeprefix("answer "))
        raise SystemExit("CNTK has stopped.")


def cntk_workloads(public: Path | None) -> Iterator[tuple[str, str, np.ndarray, list[int] | None, float]]:
    """Name, network, data, sequence lengths, and how many times faster graphmill should be."""
    for batch in 1, 32, 64:
        yield f"MLP, batch {batch}", "MLP", normal(batch, 784)["x"], None, 3
    for network in "ResNet-18", "ResNet-50", "MobileNetV2":
        for batch in 1, 8:
            yield f"{network}, batch {batch}", network, normal(batch, 3, 224, 224)["x"], None, 3
    for network in "LSTM", "GRU":
        for batch, ragged in (1, False), (32, True), (32, False):
            lengths = sequence_lengths(batch, ragged).tolist()
            yield f"{network}, batch {batch}{' ragged' * ragged}", network, normal(sum(lengths), 256)["x"], lengths, 3
    for batch in (1, 32) if public else ():
        images = normal(batch, 3, 32, 32, scale=50)["x"]
        yield f"Public ResNet-20, batch {batch}", "public-resnet20-cifar10", images, [1] * batch, 2
        random = np.random.default_rng(4)
        lengths = [12, *random.integers(5, 21, batch - 1).tolist()]
        words = np.eye(943, dtype=np.float32)[random.integers(943, size=sum(lengths))]
        yield f"Public ATIS tagger, batch {batch}", "public-atis-slot-tagger", words, lengths, 2


def beside_cntk(name: str, path: Path, data: np.ndarray, lengths: list[int] | None, peers: dict, target: float) -> str:
    graph, cells = gm.load(path), []
    output = graph.outputs[-1]
    (argument,) = gm.Graph(output).inputs
    value = np.split(data, np.cumsum(lengths)[:-1]) if lengths else data
    if argument.sparse:
        value = [gm.Sparse.one_hot(steps.argmax(1), data.shape[1]) for steps in value]
    np.save(saved := path.with_name("data.npy"), data)
    for threads, peer in peers.items():
        program = gm.compile(graph, threads=threads)

        def run(program=program):
            return program.run({argument.uid: value}, [output.uid])[output.uid]

        result = path.with_name("result.npy")
        peer("load", path=path, output=output.uid, data=saved, lengths=lengths, result=result)
        check(name, np.concatenate(run()) if lengths else run(), np.load(result))
        # CNTK's idle OpenMP threads spin for longer than the usual pause, and would take a core from our turn.
        ours, theirs = alternate(
            timer(run), lambda calls, peer=peer: peer("time", calls=calls), rounds=3, pause_seconds=0.31
        )
        cells.append((f"{theirs * 1e3:.3g}", f"{theirs / ours:.1f}{' (missed)' * (theirs / ours < target)}"))
    theirs, ratios = (" / ".join(column) for column in zip(*cells, strict=True))
    return f"| {name} | {theirs} | {ratios} | {target} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--minilm", type=Path, help="all-MiniLM-L6-v2 as ONNX")
    parser.add_argument("--cntk", metavar="PYTHON")
    parser.add_argument("--public", type=Path)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--only-cntk", action="store_true")
    parser.add_argument("-k", default="", help="only workloads whose name holds this text")
    arguments = parser.parse_args()
    peak = peak_operations()
    print(
        f"One core's peak: {peak / 1e9:.0f} GFLOP/s. Cells are for {' / '.join(map(str, arguments.threads))} threads.\n"
    )
    if not arguments.only_cntk:
        print("| Workload | ONNX Runtime, ms | Our time over its | Target | Share of peak |\n" + "| --- " * 5 + "|")
        for workload in workloads(arguments.minilm):
            if arguments.k in workload.name:
                print(beside_onnx_runtime(workload, arguments.threads, peak), flush=True)
    if not arguments.cntk:
        return
    print("\n| Workload | CNTK, ms | Times faster | Target |\n" + "| --- " * 4 + "|")
    peers = {threads: CntkPeer(arguments.cntk, threads) for threads in arguments.threads}
    with tempfile.TemporaryDirectory() as folder:
        for name, network, data, lengths, target in cntk_workloads(arguments.public):
            if arguments.k not in name:
                continue
            if not (path := Path(folder, network)).exists():
                if network.startswith("public-"):
                    path.write_bytes(zipfile.Path(arguments.public, f"{network}/graph.model").read_bytes())
                else:
                    peers[arguments.threads[0]]("build", network=network, path=path)
            print(beside_cntk(name, path, data, lengths, peers, target), flush=True)
    for peer in peers.values():
        peer.process.communicate()


if __name__ == "__main__":
    main()
