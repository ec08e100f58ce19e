"""Weights that are mapped from a private copy of their file."""

import os
import re
import sys
import tempfile
from io import BytesIO
from pathlib import Path

import numpy as np
import onnx
import pytest

import graphmill_engine as gm
from graphmill_engine.support.mapping import Copier, MappedPages, Span
from onnx_models import normal, parse

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Elsewhere weights are read into memory.")

LAYERS = """(float[n, 1024] x) => (float[n, 1024] z) {
    h = MatMul(x, a) y = MatMul(h, bb) z = MatMul(y, ccc)
}"""
WEIGHTS = {name: normal(1024, 1024) / (30 + len(name)) for name in ("a", "bb", "ccc")}
X = normal(2, 1024)


def resident_bytes(array):
    """Of the mapping that the array lies in, which must be that of a file without a name."""
    for entry in re.split(r"\n(?=[0-9a-f]+-)", Path("/proc/self/smaps").read_text()):
        start, end = (int(part, 16) for part in entry.split()[0].split("-"))
        if start <= array.ctypes.data < end:
            assert entry.splitlines()[0].endswith("(deleted)")
            return 1024 * int(re.search(r"Rss: +(\d+)", entry)[1])


@pytest.fixture(params=["file", "external", "bytes"])
def source(request, tmp_path):
    model = parse(LAYERS, **WEIGHTS)
    if request.param == "bytes":
        return model.SerializeToString()
    onnx.save(model, tmp_path / "model", save_as_external_data=request.param == "external", location="weights")
    return tmp_path / "model"


def test_a_packed_weight_leaves_memory_and_can_still_be_used(source):
    graph = gm.load(source)
    program, last = gm.compile(graph), graph.find("ccc").value
    y = X @ WEIGHTS["a"] @ WEIGHTS["bb"]
    np.testing.assert_allclose(program.run({"x": X})["z"], y @ WEIGHTS["ccc"], atol=1e-3)
    assert resident_bytes(last) == 0
    np.testing.assert_array_equal(last, WEIGHTS["ccc"])
    assert resident_bytes(last) >= last.nbytes and last.flags.aligned
    gradient = program.gradients({"x": X}, "z", ["y"])["y"]
    np.testing.assert_allclose(gradient[0], WEIGHTS["ccc"].sum(axis=1), atol=1e-3)


@pytest.mark.parametrize("length", [0, 13 << 20])
def test_the_file_may_be_overwritten_or_cut_short_once_it_is_loaded(source, tmp_path, length):
    graph = gm.load(source)
    for path in tmp_path.iterdir():
        path.write_bytes(bytes(length))
    found = gm.compile(graph).run({"x": X})["z"]
    np.testing.assert_allclose(found, X @ WEIGHTS["a"] @ WEIGHTS["bb"] @ WEIGHTS["ccc"], atol=1e-3)


def test_without_a_temporary_folder_the_weights_stay_in_memory(source, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    np.testing.assert_array_equal(gm.load(source).find("ccc").value, WEIGHTS["ccc"])


def test_the_copy_goes_with_the_graph(source):
    before = len(os.listdir("/proc/self/fd"))
    graph = gm.load(source)
    assert len(os.listdir("/proc/self/fd")) == before + 1
    del graph
    assert len(os.listdir("/proc/self/fd")) == before


def test_copies_fill_several_files():
    content = np.random.default_rng(0).bytes(13 << 20)
    copier, file = Copier(), BytesIO(content)
    copies = [copier.copy(Span(file, start, (12 << 20) + start)) for start in range(4)]
    copier.close()
    for start, copy in enumerate(copies):
        assert copy.tobytes() == content[start : (12 << 20) + 2 * start] and copy.ctypes.data % 64 == 0


@pytest.mark.parametrize("size", [100, 5 << 20])
def test_a_file_that_shrinks_while_it_is_read_is_refused(tmp_path, size):
    (tmp_path / "file").write_bytes(bytes(size - 1))
    copier = Copier()
    with (tmp_path / "file").open("rb") as file, pytest.raises(OSError, match="became shorter"):
        copier.copy(Span(file, 0, size))
    copier.close()


def test_a_callers_own_mapping_keeps_what_was_written_to_it(tmp_path):
    (tmp_path / "file").write_bytes(bytes(1 << 16))
    array = np.memmap(tmp_path / "file", mode="c")
    array[:] = 7
    MappedPages([array]).drop()
    assert (array == 7).all()
