"""What is wrong with a node, or with the values that reach it, is named."""

import numpy as np
import pytest

import graphmill_engine as gm
from cntk_helpers import Network, batch, steps
from graphmill_engine.support.errors import InputError, LimitError, ModelError

ROW, IMAGE, OTHER = batch([[1, 2, 3]]), batch(np.ones((1, 2, 4, 4))), "sequence:other"
DEEP = []
for _ in range(2000):
    DEEP = [DEEP]


@pytest.mark.parametrize(
    ("op", "operands", "attributes", "message"),
    [
        ("Tims", [ROW], {}, "Did you mean 'Times'"),
        ("Times", [ROW], {}, r"Expected the operands \(x, weights\), but got 1"),
        ("Times", [ROW, ROW], {"outputrank": 1}, "Did you mean 'outputRank'"),
        ("Times", [ROW, ROW], {"outputRank": 1.5}, "Expected an integer .* 'outputRank', but got 1.5"),
        ("Times", [ROW, ROW], {"outputRank": True}, "but got True"),
        ("Times", [ROW, ROW], {"outputRank": DEEP}, "deeply nested"),
        ("Times", [ROW, np.ones((2, 3))], {}, r"Cannot multiply \[3\] by \[2, 3\].*reverse order"),
        ("Plus", [ROW, [1, 2]], {}, r"shapes \[3\] and \[2\] do not broadcast"),
        ("Tanh", [ROW], {"customAttributes": {"deep": DEEP}}, "deeply nested"),
        ("ReduceElements", [ROW], {}, "'reductionOpName' is missing"),
        ("ReduceElements", [ROW], {"reductionOpName": "sum"}, "Did you mean 'Sum'"),
        ("ReduceElements", [ROW], {"reductionOpName": "Sum", "axis": 1}, "no axis 1"),
        ("ReduceElements", [ROW], {"reductionOpName": "Sum", "axis": "sequence"}, "no sequence axis"),
        ("ReduceElements", [ROW], {"reductionOpName": "Sum", "axis": 0, "axisVec": [0]}, "but got both"),
        ("Reshape", [ROW], {"newShape": [2, -1]}, r"Cannot reshape \[3\] to \[2, 1\]"),
        ("Reshape", [ROW], {"newShape": [-1, -1]}, "Cannot infer"),
        ("Slice", [ROW], {"axis": 0, "endIndex": 4}, "outside an axis of size 3"),
        ("Slice", [ROW], {"axis": 0, "sliceStrides": 0}, "cannot be 0"),
        ("Squeeze", [ROW], {"axis": 0}, "does not have size 1"),
        ("TransposeAxes", [IMAGE], {"axisVec": [0, 0, 1]}, "permutation of 3 axes"),
        ("TopK", [ROW], {"numItems": 4}, "top 4 of 3"),
        ("Convolution", [np.ones((1, 3, 2, 2)), IMAGE], {}, r"3 channels first, but got the shape \[2, 4, 4\]"),
        ("Convolution", [np.ones((1, 2, 5, 5)), IMAGE], {"autoPadding": False}, "window of 5 does not fit"),
        ("Convolution", [np.ones((1, 2, 2, 2)), IMAGE], {"strides": [1] * 4}, "each of 2 axes, but got 4"),
        ("Convolution", [np.ones((2, 1, 2, 2)), IMAGE], {"transpose": True, "outputShape": [1, 9, 9]}, "size 9"),
        ("BatchNormalization", [ROW, *[[1, 2]] * 4], {}, "Expected 3 values in its scale, but got 2"),
        ("PastValue", [ROW], {}, "to have a sequence axis, but it has only the batch axis"),
        ("PastValue", [steps([[1, 2]]), [1, 2, 3]], {}, r"initial state's shape \[3\] does not broadcast to \[2\]"),
        ("OptimizedRNNStack", [steps([[1]]), [1]], {"hiddenSize": 1}, "Expected 16 weights, but got 1"),
        ("Dropout", [ROW], {"dropoutRate": 1}, "below 1"),
        ("Assign", [ROW, 1], {}, "parameter or a constant"),
        ("Crop", [IMAGE, IMAGE], {}, "no common ancestor"),
    ],
)
def test_a_bad_node(op, operands, attributes, message):
    with pytest.raises(ModelError, match=f"Node '{op}.*{message}"):
        gm.Graph(Network()(op, *operands, **attributes))


@pytest.mark.parametrize(
    ("op", "operands", "attributes", "error", "message"),
    [
        ("Gather", [[1, 2], ROW], {}, InputError, "index from 0 to 1, but got 3"),
        ("Plus", [steps([1, 2], [3]), steps([1], [2, 3], axis=OTHER)], {}, InputError, "the same lengths"),
        ("ToSequence", [ROW, batch([4])], {}, InputError, "lengths from 0 to 3"),
        ("ToSequenceLike", [ROW, steps([0] * 4)], {}, InputError, "longer than the 3 steps"),
        ("ReconcileDynamicAxis", [steps([1, 2]), steps([1] * 3, axis=OTHER)], {}, InputError, "one step, or as many"),
        ("PackedIndex", [steps([1], [2]), batch([1, 0])], {}, InputError, "outside its sequence"),
        ("Slice", [steps([1, 2], [3])], {"axis": "sequence", "beginIndex": 1, "endIndex": 2}, InputError, "least 2"),
        ("Where", [steps([1, 1])], {"newDynamicAxes": ["batch"]}, InputError, "one step of each sequence"),
        ("Where", [steps([np.nan])], {}, InputError, "finite"),
        ("Where", [steps([1e15])], {}, LimitError, "Where's result"),
    ],
)
def test_bad_values(op, operands, attributes, error, message):
    network = Network()
    program = network.program(network(op, *operands, **attributes))
    with pytest.raises(error, match=message):
        program.run(network.feeds)
