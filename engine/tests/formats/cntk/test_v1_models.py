import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose

import graphmill_engine as gm
import v1_files
from v1_files import CHW, HWC, V1File, pack, shape, text

VERSIONS = range(1, 32)


def run(content, inputs, outputs=None):
    return gm.compile(gm.load(content), "numpy").run(inputs, outputs)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("version", [1, 2, 3, 4, 7, 8, 10, 12, 31])
def test_a_recurrence_over_a_lookup_table(version, dtype):
    file, table, recurrent = v1_files.recurrent_tagger(version, dtype)
    graph = gm.load(file.content("h"))
    assert (graph.format, graph.output_keys, graph.find("h").dtype) == ("cntk-v1", ("h",), dtype)
    assert [(v.name, v.sparse, v.dynamic_axes) for v in graph.inputs] == [("words", True, ("batch", "sequence"))]
    sentences = [[1, 4, 0], [2]]
    results = gm.compile(graph, "numpy").run({"words": [np.eye(5)[words] for words in sentences]})["h"]
    for words, result in zip(sentences, results, strict=True):
        state = np.full(3, 0.25 if version > 1 else 0.1)
        assert_allclose(result, [state := np.tanh(table[word] + state @ recurrent) for word in words], atol=1e-5)


def pooled(planes):
    return sliding_window_view(planes, (2, 2), (1, 2))[:, ::2, ::2].max((3, 4))


@pytest.mark.parametrize("layout", [CHW, HWC])
@pytest.mark.parametrize("version", [1, 4, 5, 9, 18, 20, 21, 23, 31])
def test_old_convolution_pooling_and_normalisers(version, layout):
    file, weights = v1_files.image_classifier(version, layout)
    image = np.random.default_rng(2).normal(size=48)
    normal = (image - weights["mean"]) * weights["spread"]
    if layout == CHW:
        patches = sliding_window_view(np.pad(normal.reshape(2, 4, 6), [(0, 0), (0, 1), (1, 1)]), (2, 3), (1, 2))
        features = pooled(np.einsum("chwyx,kcyx->khw", patches, weights["kernels"].reshape(3, 2, 2, 3)))
    else:
        # CNTK indexed this layout as channel + (row + column * height) * channels, and padded by half a kernel.
        planes = normal.reshape(6, 4, 2).transpose(2, 0, 1)
        patches = sliding_window_view(np.pad(planes, [(0, 0), (1, 1), (1, 0)]), (3, 2), (1, 2))
        features = pooled(np.einsum("cwhxy,cxyk->kwh", patches, weights["kernels"].reshape(2, 3, 2, 3))).transpose(
            1, 2, 0
        )
    result = run(file.content(), {"image": image.reshape((1, 2, 4, 6) if layout == CHW else (1, 4, 6, 2))})
    assert list(result) == ["scores"]
    assert_allclose(result["scores"], [features.ravel() @ weights["W"]], rtol=1e-4)


@pytest.mark.parametrize("version", VERSIONS)
def test_assorted_nodes_in_every_version(version):
    x, y = np.arange(6.0), np.array([1.0, 2.0])
    grid = x.reshape(3, 2)
    variance = 4 if version >= 13 else 1 / 4**2 + 0.5
    per_step = {
        "sliced": x[1:4],
        "stacked": [*x, *y],
        "repeated": [1, 2, 1, 2, 1, 2],
        "turned": grid.T,
        "largest": [[4, 5]],
        "image": x.reshape(3, 2, 1),
        "outer": [*x, *2 * x],
        "scaled": [2, 6],
        "summed": [15],
        "clipped": x.clip(1, 3),
        "dropped": x,
        "traced": y,
        "looked": [6, 2, 18, 8],
        "restored": [[1 / 2 + 2, 2 / 3 + 3]],
        "normalized": (grid - 3) / np.sqrt(variance + 0.5) * 2 + 1,
    }
    whole = {"trace": [[1], [4]], "l1": 9, "l2": 5, "entropy": -(y * (y - np.logaddexp(*y))).sum()}
    result = run(v1_files.assorted(version).content(), {"x": [x[None]], "y": [y[None]]})
    assert list(result) == sorted({**per_step, **whole})
    for name, expected in {**per_step, **whole}.items():
        actual = result[name][0][0] if name in per_step else result[name]
        assert actual.shape == np.shape(expected), name
        assert_allclose(actual, expected, rtol=1e-5, err_msg=name)


def test_a_kernel_that_slides_over_the_channels():
    file = V1File(14)
    stored = file.windows((1, 1, 3), 1, (1, 1, 1), (True,)) + b"\0"
    file.add("Convolution", "sums", file.parameter("W", np.ones((3, 1))), file.input("x", 1, 1, 4), stored=stored)
    assert run(file.content(), {"x": np.arange(4.0).reshape(1, 4, 1, 1)})["sums"].ravel().tolist() == [1, 3, 6, 5]


def test_named_axes_and_the_names_that_the_v2_library_wrote():
    file = V1File(31)
    file.add("DynamicAxis", "source")
    x = file.input("__v2libuid__Input3__v2libname__x", 2, axis="source")
    file.add("Plus", "__v2libuid__Plus5__v2libname__z", x, file.input("bias", 2, axis="__noSequenceAxis"))
    graph = gm.load(file.content())
    assert [(v.uid, v.name, v.dynamic_axes) for v in (*graph.inputs, *graph.outputs)] == [
        ("Input3", "x", ("batch", "sequence:source")),
        ("bias", "bias", ("batch",)),
        ("Plus5_Output_0", "z", ("batch", "sequence:source")),
    ]


@pytest.mark.parametrize("seed_code", ["I", "Q"], ids=["windows", "linux"])
def test_version_16_wrote_seeds_of_two_widths(seed_code):
    file = V1File(16)
    file.add("Dropout", "dropped", file.input("x", 2), stored=pack(f"{seed_code}Q", 5, 9))
    attributes = gm.load(file.content()).find("dropped").owner.attributes
    assert (attributes["rngSeed"], attributes["rngOffset"]) == (5, 9)


def test_a_path_is_read_by_its_content(tmp_path):
    (tmp_path / "model.onnx").write_bytes(v1_files.assorted(14).content())
    assert gm.load(tmp_path / "model.onnx").format == "cntk-v1"


def test_the_oldest_shapes():
    file = V1File(1)
    file.add("InputValue", "image", stored=pack("5Q", 24, 1, 4, 3, 2))
    file.add("InputValue", "vector", stored=pack("5Q", 7, 1, 1, 1, 1))
    file.add("LearnableParameter", "W", stored=pack("?QQ", False, 2, 7) + file.matrix(np.ones((7, 2))))
    file.times("z", "W", "vector")
    graph = gm.load(file.content())
    assert [graph.find(name).shape for name in ("image", "vector", "W", "z")] == [(3, 4, 2), (7,), (7, 2), (2,)]
    assert graph.find("W").kind == "constant"


@pytest.mark.parametrize("version", [2, 31])
def test_one_error_lists_every_unsupported_type(version):
    file = v1_files.recurrent_tagger(version)[0]
    file.add("CRF", "a", "h", stored=b"\1\2\3")
    file.add("NoiseContrastiveEstimation", "b", "h", stored=text("carried") + pack("d", 0.5))
    file.add("CRF", "i", "h")
    file.add("GMMLogLikelihood", "zz", "h", stored=shape(1, 2))
    with pytest.raises(
        gm.UnsupportedError, match=r"supported: 'CRF', 'GMMLogLikelihood', 'NoiseContrastiveEstimation'\.$"
    ):
        gm.load(file.content())


def test_a_file_cut_anywhere_is_called_so():
    content = v1_files.recurrent_tagger(14)[0].content("h")
    for length in range(8, len(content), 7):
        with pytest.raises(gm.ModelError, match="cut short"):
            gm.load(content[:length])


@pytest.mark.parametrize(
    ("kind", "inputs", "stored", "message"),
    [
        ("Plus", ["x", "gone"], b"", "a node 'gone' that it does not hold"),
        ("Plus", ["x", "z"], b"", "'z' form a cycle with no delay"),
        ("LookupTable", ["x"], b"", r"'z' \(LookupTable\).*1 operands"),
        ("Plus", ["x", "y"], b"", r"'z' \(Plus\).*\[2\].*\[3\]"),
        ("Mean", ["x"], b"\0" + V1File(14).matrix([0, 0]), "'z'.*before this statistic"),
        ("LearnableParameter", [], pack("f", 1) + shape(3) + V1File(14).matrix([0, 0]), r"'z'.*\[3\].*2 elements"),
        ("LearnableParameter", [], pack("f", 1) + shape(3) + b"s", "'z'.*sparse matrix"),
        ("Plus", ["x", "x"], b"extra", "expected the marker 'ENodeList'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_fault_is_named(kind, inputs, stored, message):
    file = V1File(14)
    file.input("x", 2)
    file.input("y", 3)
    file.add(kind, "z", *inputs, stored=stored)
    with pytest.raises(gm.ModelError, match=message):
        gm.load(file.content())


def test_a_later_version_and_limits_are_refused():
    with pytest.raises(gm.UnsupportedError, match="version 32"):
        gm.load(V1File(32).content())
    with pytest.raises(gm.LimitError, match="number of nodes"):
        gm.load(v1_files.assorted(31).content(), limits=gm.Limits(nodes=5))
