import re
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize(
    ("fuzzer", "runs"), [("graph_json", 1000), ("cntk_v1", 200), ("onnx_model", 200), ("lattices", 300)]
)
def test_a_short_seeded_run_finds_nothing(fuzzer, runs, monkeypatch):
    monkeypatch.setenv("ONNX_FUZZ_SEEDS", "own")  # The standard's cases take several seconds to generate.
    script = Path(__file__).parents[2] / "fuzz" / f"{fuzzer}.py"
    finished = subprocess.run([sys.executable, script, "--runs", str(runs)], capture_output=True, text=True)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    refused, loaded, ran, _ = map(int, re.findall(r"\d+", finished.stdout.splitlines()[-1]))
    assert refused + loaded + ran == runs
    assert min(refused, ran) > runs / 20
