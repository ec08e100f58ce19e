import shutil

import pytest


@pytest.fixture(params=["cpu", "cuda:0"])
def device(request):
    """Each compiled target, with the double standing in for a card."""
    if request.param == "cpu":
        yield request.param
        return
    pytest.importorskip("cupy", reason="The double is checked against CuPy, which needs no driver.")
    if not shutil.which("g++"):
        pytest.skip("The generated kernels are built for the host with g++.")
    import cupy_double

    with cupy_double.installed():
        yield request.param
