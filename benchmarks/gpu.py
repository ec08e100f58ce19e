"""Check and time the cuda back end on a card. Each of these commands ends within ten minutes:

    python benchmarks/gpu.py conformance     the ONNX standard's node tests, in --jobs processes side by side
    python benchmarks/gpu.py speed           every timing, each in a process of its own; needs torch and torchvision

A part of either runs alone, with no limit:

    python benchmarks/gpu.py conformance --shard 0/8
    python benchmarks/gpu.py resnet50 lstm

The exit status is 1 if an answer is wrong, or a part fails or is stopped. A missed speed target is only marked.
"""

import argparse
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
TIMINGS = {"reductions": 1, "lstm": 2, "minilm": 3, "resnet50": 5}
"""Each with its share of the time. What one leaves goes to those after it."""
SECONDS = 580


def in_a_process(options: argparse.Namespace, seconds: float, *arguments: str) -> bool:
    command = [sys.executable, __file__, *arguments, "--device", options.device]
    command += ["--double"] * options.double + (["--cases", str(options.cases)] if options.cases else [])
    try:
        status = subprocess.run(command, timeout=seconds, check=False).returncode
    except subprocess.TimeoutExpired:
        print(f"{' '.join(arguments)}: stopped after {seconds:.0f} seconds. Run it alone to let it finish.")
        return False
    if status < 0:
        print(f"{' '.join(arguments)}: killed by signal {-status}")
    return status == 0


def run_conformance(options: argparse.Namespace) -> bool:
    if options.shard:
        import gpu_conformance

        first, stride = map(int, options.shard.split("/"))
        check = gpu_conformance.run_on_the_double if options.double else gpu_conformance.run
        return check(options.device, options.cases, first, stride)
    shards = [f"{number}/{options.jobs}" for number in range(options.jobs)]
    with ThreadPoolExecutor(options.jobs) as threads:
        passed = threads.map(lambda shard: in_a_process(options, SECONDS, "conformance", "--shard", shard), shards)
        return all(list(passed))


def run_all_timings(options: argparse.Namespace) -> bool:
    end, shares_left, passed = time.monotonic() + SECONDS, sum(TIMINGS.values()), True
    for part, share in TIMINGS.items():
        passed &= in_a_process(options, (end - time.monotonic()) * share / shares_left, part)
        shares_left -= share
    return passed


def run_part(options: argparse.Namespace, part: str) -> bool:
    if part == "conformance":
        return run_conformance(options)
    if part == "speed":
        return run_all_timings(options)
    import gpu_timings

    return gpu_timings.run(options.device, part)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=["conformance", "speed", *TIMINGS])
    parser.add_argument("--device", default="cuda:0", help='"cpu" tries the script itself, without a card')
    parser.add_argument("--double", action="store_true", help="conformance with no card, on the tests' double of CuPy")
    parser.add_argument("--cases", type=Path, help="a folder of zips of cases recorded from CNTK, to add")
    parser.add_argument("--shard", metavar="I/N", help="every Nth conformance case, from the Ith")
    parser.add_argument("--jobs", type=int, default=min(8, os.cpu_count() or 1), help="conformance shards")
    options = parser.parse_args()
    if options.double and options.parts != ["conformance"]:
        parser.error("--double is for the part 'conformance' alone")
    if options.cases and not any(options.cases.glob("*.zip")):
        parser.error(f"{options.cases} holds no zips of cases. --cases may be left out.")
    if not all(map(find_spec, ["cachetools", "llvmlite", "onnx"])):
        parser.error('graphmill is not installed: pip install ".[cuda13]"')
    if options.parts != ["conformance"] and not all(map(find_spec, ["torch", "torchvision"])):
        parser.error("the timings compare with PyTorch: pip install torch torchvision")
    return options


def main() -> int:
    sys.stdout.reconfigure(line_buffering=True)  # A part that is stopped must not take its findings with it.
    sys.path.insert(0, str(ROOT / "engine"))
    options = parse_arguments()
    import graphmill_engine as gm

    try:
        return int(not all([run_part(options, part) for part in options.parts]))  # noqa: C419
    except gm.DeviceError as error:
        print(error)
        return 1


if __name__ == "__main__":
    sys.exit(main())
