import shutil

import pytest

pytest.importorskip("cupy", reason="The double is checked against CuPy, which needs no driver.")
if not shutil.which("g++"):
    pytest.skip("The generated kernels are built for the host with g++.", allow_module_level=True)

import cupy_double


@pytest.fixture
def machine():
    """The double, as "cuda:0"."""
    with cupy_double.installed() as installed:
        yield installed
