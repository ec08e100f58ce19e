"""The GPU benchmark's command line, and what its conformance run makes of a card that misbehaves."""

import shutil
import subprocess
import sys
from itertools import islice

import pytest

import graphmill_engine as gm
from servers import EXAMPLES

BENCHMARKS = EXAMPLES.parent / "benchmarks"


def test_a_missing_folder_of_cases_is_explained(tmp_path):
    command = [sys.executable, BENCHMARKS / "gpu.py", "conformance", "--cases", tmp_path / "missing"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 2 and "--cases may be left out" in done.stderr


@pytest.mark.slow
def test_it_runs_from_any_folder_and_its_lines_arrive_while_it_runs(tmp_path):
    script = f"""
import os, runpy, sys
sys.path.insert(0, {str(BENCHMARKS)!r})
import gpu_conformance
run = gpu_conformance.run
gpu_conformance.run = lambda *arguments: (run(*arguments), os._exit(0))  # which flushes nothing
sys.argv = ["gpu.py", "conformance", "--device", "numpy", "--shard", "0/500"]
runpy.run_path({str(BENCHMARKS / "gpu.py")!r}, run_name="__main__")
"""
    output = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, stdout=subprocess.PIPE, check=True).stdout
    assert b"conformance 0/500 on numpy reference" in output


@pytest.fixture
def conformance(monkeypatch):
    """With one case, on the double."""
    pytest.importorskip("cupy")
    if not shutil.which("g++"):
        pytest.skip("The double needs g++.")
    import cupy_double

    monkeypatch.syspath_prepend(BENCHMARKS)
    import gpu_conformance

    cases = list(islice(gpu_conformance.onnx_cases(), 1))
    monkeypatch.setattr(gpu_conformance, "onnx_cases", lambda: cases)
    with cupy_double.installed() as machine:
        yield machine, cases[0][0], lambda: gpu_conformance.run("cuda:0", None, 0, 1)


@pytest.mark.slow
def test_a_failed_capture_fails_its_case(conformance, capsys):
    machine, name, run = conformance
    assert run()
    machine.captures = False
    assert not run()
    assert f"{name}: A CUDA graph failed" in capsys.readouterr().out


@pytest.mark.slow
def test_a_device_fault_names_its_case(conformance):
    machine, name, run = conformance
    machine.broken = True
    with pytest.raises(gm.DeviceError, match=f"{name}: the device failed"):
        run()
