"""CTF parsing against CNTK's reader, memory against the size of the file, and agreement with CNTK.

    python benchmarks/data_files.py --cntk PYTHON [--tagger MODEL atis.ctf] [--megabytes 100]

Exits with 1 if parsing is slower than CNTK's, if ten times the data takes more memory, or if CNTK disagrees.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import graphmill_engine as gm
from graphmill_engine.data.readers import read_blocks
from graphmill_engine.data.readers.source import Source

RANDOM = np.random.default_rng(0)
MEMORY_ALLOWANCE = 1.1
"""The allocator's peak wanders by a few megabytes."""


def pairs(dim, count):
    return " ".join(f"{index}:{RANDOM.normal():g}" for index in np.sort(RANDOM.choice(dim, count, replace=False)))


# The dimension, whether it is sparse, the steps in a sequence, and a maker of samples.
KINDS = {
    "dense floats": (100, False, 1, lambda: " ".join(f"{value:g}" for value in RANDOM.normal(size=100))),
    "dense pixels": (784, False, 1, lambda: " ".join(map(str, RANDOM.integers(-1000, 256, 784).clip(0)))),
    "sparse": (10_000, True, 1, lambda: pairs(10_000, 20)),
    "one-hot sequences": (10_000, True, 12, lambda: f"{RANDOM.integers(10_000)}:1 |# word"),
}


def make(path, kind, megabytes):
    _, _, steps, sample = KINDS[kind]
    samples = [sample() for _ in range(1200)]
    with path.open("w") as file:
        count = 0
        while file.tell() < megabytes * 1e6:
            file.write("".join(f"{(count + at) // steps} |x {text}\n" for at, text in enumerate(samples)))
            count += len(samples)


def parse(path, dim, sparse):
    """As on CNTK's side: from a fresh process, to batches of samples. The time includes compiling the scanner."""
    started = time.perf_counter()
    reader = {"type": "ctf", "file": path, "streams": {"x": {"dim": dim, "sparse": sparse}}}
    samples = sum(len(block.columns["x"].rows) for block in read_blocks(reader, Source()))
    return {"seconds": time.perf_counter() - started, "samples": samples}


def peak_memory(path, dim, sparse):
    """Megabytes for a whole evaluation. The figure of getrusage would include the parent's, from before exec."""
    weights = {"name": "W", "shape": [dim, 10], "init": {"type": "uniform", "range": 1, "seed": 1}}
    inputs, nodes = (
        [{"name": "x", "shape": [dim], "sparse": sparse}],
        [{"name": "z", "op": "Times", "inputs": ["x", "W"]}],
    )
    graph = gm.load({"version": 1, "inputs": inputs, "parameters": [weights], "nodes": nodes, "outputs": ["z"]})
    gm.data.evaluate(graph, path, reductions=[gm.Reduction("mean", "z", "Mean")])
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 1000


def call(command, *arguments):
    output = subprocess.run([*command, json.dumps(arguments, default=str)], check=True, stdout=subprocess.PIPE).stdout
    return json.loads(output.splitlines()[-1])


def speed(ours, cntk, folder, megabytes, repeats):
    for kind, (dim, sparse, _, _) in KINDS.items():
        make(path := folder / "speed.ctf", kind, megabytes)
        runs = [[call(side, "parse", path, dim, sparse) for side in (ours, cntk)] for _ in range(repeats)]
        mine, theirs = (min(run["seconds"] for run in side) for side in zip(*runs, strict=True))
        size = path.stat().st_size / 1e6
        print(f"{kind}: {size / mine:.0f} MB/s, CNTK {size / theirs:.0f} MB/s, {theirs / mine:.2f} times as fast")
        yield mine <= theirs and len({run["samples"] for pair in runs for run in pair}) == 1


def memory(ours, folder, megabytes):
    for kind in "dense floats", "sparse":
        peaks = []
        for size in megabytes, 10 * megabytes:
            make(path := folder / "memory.ctf", kind, size)
            peaks.append(call(ours, "peak_memory", path, *KINDS[kind][:2]))
        print(f"{kind}: peak memory {peaks[0]:.0f} MB for {megabytes} MB, {peaks[1]:.0f} MB for {10 * megabytes} MB")
        yield peaks[1] <= MEMORY_ALLOWANCE * peaks[0]


def agreement(cntk, folder, tagger):
    scales = np.float32([1e-20, 1, 1e20])
    sequences = [RANDOM.normal(size=(length, 3)).astype(np.float32) * scales for length in (4, 1, 7)]
    for name in "out.ctf", "out.scp":
        gm.data.write(name, [{"z": steps} for steps in sequences], root=folder)
        got = call(cntk, "read_back", folder / name, "z", 3)
        print(f"CNTK reads back {name}: {(same := got == [steps.tolist() for steps in sequences])}")
        yield same
    if tagger:
        command = [sys.executable, "-m", "graphmill", "eval", *tagger, "--reduce", "tags=Argmax@-1"]
        lines = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.splitlines()
        tags = [json.loads(line)["outputs"]["tags"] for line in lines]
        print(f"{sum(map(len, tags))} tags equal CNTK's: {(same := tags == call(cntk, 'tags', *tagger, 'S0'))}")
        yield same


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cntk", metavar="PYTHON", help="A Python with CNTK 2.7. Without it, only memory is measured.")
    parser.add_argument("--tagger", nargs=2, metavar=("MODEL", "CTF"), help="CNTK's ATIS slot tagger, and its data.")
    parser.add_argument("--only", choices=["speed", "memory", "agreement"])
    parser.add_argument("--megabytes", type=int, default=100)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--call", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.call:
        command, *arguments = json.loads(options.call)
        print(json.dumps({"parse": parse, "peak_memory": peak_memory}[command](*arguments)))
        return 0
    if options.only in ("speed", "agreement") and not options.cntk:
        parser.error(f"--only {options.only} needs --cntk")
    ours, cntk = [sys.executable, __file__, "--call"], [options.cntk, Path(__file__).with_name("data_files_cntk.py")]
    with tempfile.TemporaryDirectory() as folder:
        parts = {"memory": memory(ours, Path(folder), options.megabytes)}
        if options.cntk:
            parts["speed"] = speed(ours, cntk, Path(folder), options.megabytes, options.repeats)
            parts["agreement"] = agreement(cntk, Path(folder), options.tagger)
        held = [result for name, part in parts.items() if options.only in (None, name) for result in part]
    return int(not all(held))


if __name__ == "__main__":
    sys.exit(main())
