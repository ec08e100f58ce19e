"""Check and time the cuda back end on a card.

    python benchmarks/gpu.py [--cases FOLDER] [--jobs 8]     every part, each in a process of its own
    python benchmarks/gpu.py conformance --shard 0/8         one part
    python benchmarks/gpu.py resnet18 lstm

The timings need PyTorch and torchvision. A part is stopped after ten minutes. The exit status is 1 if an answer is
wrong or a part fails; a missed speed target is only marked.
"""

import argparse
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

TIMINGS = ("mlp", "resnet18", "resnet50", "lstm", "reductions")
PART_SECONDS = 590


def in_a_process(options: argparse.Namespace, *arguments: str) -> bool:
    cases = ["--cases", str(options.cases)] if options.cases else []
    command = [sys.executable, __file__, *arguments, "--device", options.device, *cases]
    try:
        return subprocess.run(command, timeout=PART_SECONDS, check=False).returncode == 0
    except subprocess.TimeoutExpired:
        print(f"{' '.join(arguments)}: stopped after {PART_SECONDS} seconds", flush=True)
        return False


def run_part(options: argparse.Namespace, part: str) -> bool:
    if part == "conformance":
        import gpu_conformance

        first, stride = map(int, options.shard.split("/"))
        check = gpu_conformance.run_on_the_double if options.double else gpu_conformance.run
        return check(options.device, options.cases, first, stride)
    import gpu_timings

    return gpu_timings.run(options.device, part)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"conformance, {', '.join(TIMINGS)}")
    parser.add_argument("--device", default="cuda:0", help='"cpu" tries the script itself, without a card')
    parser.add_argument("--double", action="store_true", help="conformance with no card, on the tests' double of CuPy")
    parser.add_argument("--cases", type=Path, help="a folder of zips of cases recorded from CNTK")
    parser.add_argument("--shard", default="0/1", metavar="I/N", help="every Nth conformance case, from the Ith")
    parser.add_argument("--jobs", type=int, default=8, help="shards side by side, when every part is run")
    options = parser.parse_args()
    if unknown := set(options.parts) - {"conformance", *TIMINGS}:
        parser.error(f"unknown part {unknown.pop()!r}")
    if options.double and options.parts != ["conformance"]:
        parser.error("--double is for the part 'conformance' alone")
    if options.parts:
        passed = [run_part(options, part) for part in options.parts]
    else:
        shards = [f"{number}/{options.jobs}" for number in range(options.jobs)]
        with ThreadPoolExecutor(options.jobs) as threads:
            passed = list(threads.map(lambda shard: in_a_process(options, "conformance", "--shard", shard), shards))
        passed += [in_a_process(options, part) for part in TIMINGS]
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
