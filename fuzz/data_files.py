"""Fuzz every data reader: python fuzz/data_files.py [--seconds 600] [--seed 1] [FORMAT ...]"""

import argparse
import itertools
import logging
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "engine" / "tests" / "helpers"))

from data_fuzzing import compare_ctf_parsers, fuzz, fuzz_evaluation
from data_samples import SAMPLES

ROUNDS = 200


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("formats", nargs="*", metavar="FORMAT", help=", ".join(SAMPLES))
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    logging.disable()
    deadline, files, refused, compared, failures = time.monotonic() + arguments.seconds, 0, 0, 0, 0
    for seed in itertools.takewhile(lambda _: time.monotonic() < deadline, itertools.count(arguments.seed)):
        compared += compare_ctf_parsers(seed, 10 * ROUNDS)
        for name in arguments.formats or SAMPLES:
            with tempfile.TemporaryDirectory() as folder:
                try:
                    refused += fuzz(name, Path(folder), seed, ROUNDS)
                    fuzz_evaluation(name, Path(folder), seed, ROUNDS)
                    files += ROUNDS
                except Exception:
                    failures += 1
                    sys.excepthook(*sys.exc_info())
    print(f"{files:,} damaged files ({refused:,} refused), and as many evaluations")
    print(f"{compared:,} CTF texts parsed both ways; {failures} failures")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
