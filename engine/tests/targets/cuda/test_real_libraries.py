"""What NVIDIA's own libraries can confirm without a card. Each test is skipped unless its wheels are installed."""

import ctypes
import importlib
import re
from pathlib import Path

import pytest

from graphmill_engine.core.node import BFLOAT16, FLOAT16, FLOAT32, INT8, INT32
from graphmill_engine.targets.cuda import blas, blas_lt, dnn, libraries
from graphmill_engine.targets.cuda.libraries import Epilogue


def loaded(load):
    try:
        return load()
    except (ImportError, RuntimeError, OSError) as error:
        pytest.skip(f"The library is not installed: {str(error)[:80]}")


@pytest.mark.parametrize(
    ("module", "name", "header"), [(blas, "cublas", "cublas_api.h"), (blas_lt, "cublasLt", "cublasLt.h")]
)
def test_our_signatures_are_those_of_the_header(module, name, header):
    path = Path(loaded(lambda: libraries.locate(name))).parents[1] / "include" / header
    text = re.sub(r"/\*.*?\*/|//[^\n]*", "", loaded(path.read_text), flags=re.DOTALL)

    def size_of(parameter):
        is_wide = re.search(r"[*\[]|int64_t|size_t|long long|(Handle|Desc|Layout|Preference|Stream)_t", parameter)
        return 8 if is_wide else 4

    for function, types in module.SIGNATURES.items():
        parameters = re.search(rf"CUBLASWINAPI\s+{function}\(([^)]*)\)", text)[1].split(",")
        assert list(map(ctypes.sizeof, types)) == list(map(size_of, parameters)), function


@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT16, BFLOAT16])
def test_cublaslt_accepts_our_descriptors(monkeypatch, dtype):
    """Only the handle and the search for an algorithm need a card."""
    library, searches = loaded(blas_lt.load_library), []
    monkeypatch.setattr(library, "cublasLtCreate", lambda pointer: 0)
    monkeypatch.setattr(library, "cublasLtDestroy", lambda handle: 0)
    monkeypatch.setattr(library, "cublasLtMatmulAlgoGetHeuristic", lambda *arguments: searches.append(arguments))
    product = blas.MatrixProduct(3, 20, 24, 16, blas.Matrices(False, 24, 480), blas.Matrices(True, 24, 0), dtype, True)
    with pytest.raises(libraries.NoKernelError):
        blas_lt.Setup(blas_lt._Opaque(library, "cublasLt"), product, Epilogue(dtype, dtype, True, True), 16)
    assert len(searches) == 1


@pytest.fixture
def validating(monkeypatch):
    """Our wrapper on the real front end, as far as the validation of a graph."""
    loaded(lambda: importlib.import_module("cudnn").backend_version())
    cudnn = loaded(dnn.load_frontend)
    pygraph = cudnn.pygraph
    monkeypatch.setattr(cudnn, "create_handle", lambda: 1)
    monkeypatch.setattr(cudnn, "destroy_handle", lambda handle: None)
    monkeypatch.setattr(cudnn, "pygraph", lambda **options: pygraph(sm_version=90, **options))

    def finish(self, graph, barred):
        assert all(hasattr(cudnn.numerical_note, note) for note in barred)
        graph.validate()
        return graph

    monkeypatch.setattr(dnn.Dnn, "_finish", finish)
    return dnn.Dnn(None)


@pytest.mark.parametrize(
    ("dtype", "epilogue"),
    [
        (FLOAT32, Epilogue(FLOAT32, FLOAT32, True, True)),
        (BFLOAT16, Epilogue(BFLOAT16, FLOAT32)),
        (FLOAT16, Epilogue(FLOAT32)),
        (INT8, Epilogue(INT32)),
    ],
)
def test_cudnn_validates_our_convolutions(validating, dtype, epilogue):
    image, weights = dnn.Layout(dtype, (2, 8, 9, 9), (648, 1, 72, 8)), dnn.Layout(dtype, (16, 4, 3, 3), (36, 1, 12, 4))
    result = dnn.Layout(epilogue.dtype, (2, 16, 4, 5), (320, 1, 80, 16))
    graph = validating.convolution(dnn.Convolution(image, weights, result, (2, 1), (1, 2), epilogue, False, True))
    assert "CONV_FPROP" in repr(graph)


@pytest.mark.parametrize("bias_rows", [0, 1, 9])
def test_cudnn_validates_our_attention(validating, bias_rows):
    assert "SDPA" in repr(validating.attention(dnn.Attention(FLOAT16, 0.25, bias_rows, 2, 4, 9, 11, 32, 16)))
    with pytest.raises(libraries.NoKernelError, match="multiple of 8"):
        validating.attention(dnn.Attention(FLOAT16, 0.25, bias_rows, 2, 4, 9, 11, 30, 16))
