"""The command line starts without what only some commands need."""

import subprocess
import sys


def test_slow_imports_wait_until_they_are_needed():
    slow = {"fastapi", "graphmill_engine.data", "httpx", "llvmlite", "onnx", "prometheus_client", "uvicorn"}
    code = f"import sys, graphmill.cli; print(*{slow} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""
