import subprocess
import sys
from pathlib import Path


def test_the_table_of_onnx_ops_is_fresh():
    script = Path(__file__).parents[2] / "scripts" / "write_onnx_op_table.py"
    assert subprocess.run([sys.executable, script, "--check"]).returncode == 0, f"Run {script.name}."
