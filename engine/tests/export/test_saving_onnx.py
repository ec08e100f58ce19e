import subprocess
import sys

import numpy as np
import onnx
import pytest

import graphmill_engine as gm
from exporting import SEQUENCE, run_in_onnx_runtime, weights
from graphmill_engine.export import elementwise


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def ports(path):
    """The inputs and the outputs, each with its shape."""
    graph = onnx.load(path).graph
    return [
        {port.name: [size.dim_param or size.dim_value for size in port.type.tensor_type.shape.dim] for port in side}
        for side in (graph.input, graph.output)
    ]


def training_graph(axes=("batch",)):
    x, labels = gm.input(3, name="x", dynamic_axes=axes), gm.input(2, name="labels", dynamic_axes=axes)
    z = gm.op("Dense", gm.op("Tanh", x, name="hidden"), gm.parameter(np.ones((3, 2)), name="W"), name="z")
    return gm.op("CrossEntropyWithSoftmax", z, labels, name="loss"), z


def test_values_are_named_by_their_keys(path, capsys):
    x = gm.input(2, name="x", dynamic_axes=SEQUENCE)
    later = gm.op("Slice", x, axis="sequence", beginIndex=1, endIndex=0, name="later")
    twins = [gm.op("Negate", x, name="twin"), gm.op("Negate", x, name="other")]
    gm.Graph([later, *twins, x]).save(path)
    assert "Checked with ONNX Runtime" in (printed := capsys.readouterr().out) and "two sizes" in printed
    assert ports(path)[0] == {"x": ["steps", 2], "x.lengths": ["batch"]}
    rows = np.arange(10, dtype=np.float32).reshape(5, 2)
    found = run_in_onnx_runtime(onnx.load(path), {"x": rows, "x.lengths": np.array([2, 3])})
    assert found["later"].tolist() == rows[[1, 3, 4]].tolist() and found["later.lengths"].tolist() == [1, 2]
    assert found["twin"].tolist() == found["other"].tolist() == (-found["x"]).tolist() == (-rows).tolist()
    assert found["twin.lengths"].tolist() == [2, 3]


def test_a_sequence_axis_that_nothing_acts_along_is_a_plain_batch(path):
    gm.Graph(training_graph(SEQUENCE)[1]).save(path)
    assert ports(path) == [{"x": ["rows", 3]}, {"z": ["rows", 2]}]
    assert [stored.name for stored in onnx.load(path).graph.initializer] == ["W"]


@pytest.mark.parametrize("has_prediction", [False, True])
def test_losses_and_labels_are_left_out_unless_named(path, capsys, has_prediction):
    loss, z = training_graph()
    graph = gm.Graph([loss, gm.op("Negate", loss, name="gain"), z][: 2 + has_prediction])
    graph.save(path)
    assert ports(path) == [{"x": ["batch", 3]}, {"z": ["batch", 2]}]
    assert "Left out the losses 'loss', 'gain', and the labels 'labels'." in capsys.readouterr().out
    graph.save(path, outputs=["loss", "hid*"])
    assert list(map(sorted, ports(path))) == [["labels", "x"], ["hidden", "loss"]]
    assert "Left out" not in capsys.readouterr().out


def test_a_loss_of_plain_inputs_stays(path):
    gm.Graph(gm.op("SquaredError", gm.input(2), gm.input(2), name="loss")).save(path)
    assert ports(path)[1] == {"loss": []}


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda x: gm.op("RandomDistribution", x, randomDistributionType="normal", name="culprit"), "random numbers"),
        (lambda x: gm.op("Assign", weights(2), [1, 2], name="culprit") + x, "cannot change its own weights"),
        (lambda x: gm.op("EditDistanceError", x, x, name="culprit"), "ONNX has no op"),
    ],
)
def test_what_onnx_cannot_express_is_refused_by_name(path, make, reason):
    x = gm.input(2, name="x")
    graph = gm.Graph([make(x) + 1, gm.op("Tanh", x, name="innocent")])
    with pytest.raises(gm.UnsupportedError, match=f"Node 'culprit': .*{reason}"):
        graph.save(path, outputs=graph.output_keys)
    assert not list(path.parent.iterdir())
    graph.save(path, outputs=["innocent"])


@pytest.mark.parametrize("has_runtime", [True, False])
def test_a_model_that_differs_is_not_written(path, capsys, monkeypatch, has_runtime):
    if not has_runtime:
        monkeypatch.setitem(sys.modules, "onnxruntime", None)
    x = gm.input(3, dynamic_axes=SEQUENCE)
    graph = gm.Graph(gm.op("Sin", gm.op("LSTM", x, weights(3, 8), weights(2, 8), weights(8)), name="y"))
    graph.save(path)
    assert ("Checked with graphmill's own ONNX loader" in capsys.readouterr().out) != has_runtime
    before = path.read_bytes()
    monkeypatch.setitem(elementwise._NAMES, "sin", "Tanh")
    with pytest.raises(gm.UnsupportedError, match="Nothing was written, since the ONNX model's 'y' differs"):
        graph.save(path)
    assert list(path.parent.iterdir()) == [path] and path.read_bytes() == before


def test_the_check_finds_inputs_that_the_graph_accepts(path, capsys):
    index, x = gm.input(1), gm.input(2, dynamic_axes=SEQUENCE)
    thirtieth = gm.op("Slice", x, axis="sequence", beginIndex=29, endIndex=30)
    gm.Graph([gm.op("Gather", weights(101, 2), index * 100), thirtieth]).save(path)
    assert "two sizes" in capsys.readouterr().out
    gm.Graph(gm.op("Reshape", gm.op("UnpackBatch", index), newShape=[5])).save(path)
    assert "one size" in capsys.readouterr().out
    with pytest.raises(gm.InputError, match=r"cannot be checked.*Expected an index"):
        gm.Graph(gm.op("Gather", weights(3, 2), gm.op("Abs", index) + 9)).save(path)


def test_bad_requests(path):
    graph = gm.Graph(training_graph()[1])
    with pytest.raises(gm.InputError, match="at least one output"):
        graph.save(path, outputs=[])
    with pytest.raises(FileNotFoundError):
        graph.save(path.parent / "absent" / "model.onnx")
    graph.save(path)
    with pytest.raises(gm.UnsupportedError, match="ONNX already"):
        gm.load(path).save(path)
    x = gm.input(1, name="x", dynamic_axes=SEQUENCE)
    with pytest.raises(gm.UnsupportedError, match=r"'x\.lengths' is needed for the lengths"):
        gm.Graph(gm.op("PastValue", x, name="x.lengths")).save(path)


@pytest.mark.slow
def test_onnx_runtime_is_imported_only_for_the_check(path):
    script = """if True:
        import sys
        import graphmill_engine as gm

        graph = gm.Graph(-gm.input(1))
        graph.save(sys.argv[1] + ".json")
        assert "onnxruntime" not in sys.modules and "onnx" not in sys.modules
        graph.save(sys.argv[1])
        assert "onnxruntime" in sys.modules
    """
    subprocess.run([sys.executable, "-c", script, path], check=True)
