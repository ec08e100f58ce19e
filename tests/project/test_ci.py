"""A check that could not run must not pass for one that did."""

import shutil
import subprocess

import pytest

from servers import EXAMPLES


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["missing"], 1, "no conformance cases in 'missing'"),
        (["clone"], 1, "no folder"),
        ([""], 1, "no folder"),
        ([], 0, "none were run"),
    ],
)
def test_conformance_without_its_cases(tmp_path, arguments, status, message):
    shutil.copytree(EXAMPLES.parent / ".ci", tmp_path / "clone" / ".ci")
    run = subprocess.run(["bash", "clone/.ci/conformance", *arguments], cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == status and message in run.stderr
