"""Whatever is merged, each answer must be the one that the request gets alone."""

import numpy as np
import pytest
from onnx import TensorProto

import graphmill_engine as gm
from microsoft_models import integers
from onnx_models import parse
from pool_helpers import assert_same, dense, load, node, onnx_graph, random, recurrence, run_together, sequence, weights

X = {"name": "x", "shape": [3]}
LENGTHS = [[2, 5], [1], [3, 3, 4]]


def batches(*shape):
    return [gm.Request({"x": random(rows, rows, *shape)}) for rows in (2, 1, 3)]


def sequences(packed=False):
    parts = [[random(sum(lengths) + at, n, 3) for at, n in enumerate(lengths)] for lengths in LENGTHS]
    return [gm.Request({"x": gm.Sequences(np.concatenate(x), list(map(len, x))) if packed else x}) for x in parts]


def batch_sizes(graph, requests):
    """Check the answers, errors included, and return how many requests shared each one's run."""
    alone, sizes = gm.compile(graph, "numpy"), []
    for request, future in zip(requests, run_together(graph, requests), strict=True):
        try:
            expected = alone.evaluate(request)
        except gm.InputError as error:
            assert (type(future.exception()), str(future.exception())) == (type(error), str(error))
            sizes.append("error")
            continue
        for section in "outputs", "reductions", "gradients":
            assert_same(getattr(future.result().result, section), getattr(expected, section))
        assert_same(future.result().result.state.get("recurrent", {}), expected.state.get("recurrent", {}))
        sizes.append(future.result().batch_size)
    return sizes


def test_a_dense_layer_and_a_shared_output():
    requests = batches(3)
    for request in requests:
        request.outputs = ["z", "xW", "W"]
    assert batch_sizes(dense(), requests) == [3, 3, 3]


def test_convolution_and_pooling():
    nodes = [
        node("c", "Convolution", "W", "x"),
        node("p", "Pooling", "c", poolingType="max", poolingWindowShape=[2, 2], strides=[2, 2]),
        node("z", "Times", "p", "V"),
    ]
    graph = load([{"name": "x", "shape": [2, 6, 6]}], nodes, [weights("W", 4, 2, 3, 3), weights("V", 4, 3, 3, 5)])
    assert batch_sizes(graph, batches(2, 6, 6)) == [3, 3, 3]


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(
    ("last", "size"),
    [
        (node("z", "Tanh", "h"), 3),
        (node("z", "FutureValue", "h", offset=2), 3),
        (node("z", "Slice", "h", axis="sequence", beginIndex=-1, endIndex=0), 3),
        (node("z", "Slice", "h", axis="sequence", beginIndex=0, endIndex=2), 3),
        (node("z", "ReduceElements", "h", reductionOpName="LogSum", axis="sequence"), 3),
        (node("z", "ReduceElements", "h", reductionOpName="Sum", axis="all"), 1),
        (node("z", "UnpackSequence", "h"), 1),  # Its padding is as long as the batch's longest sequence.
    ],
)
def test_sequences_of_different_lengths(last, size, packed):
    nodes, parameters = recurrence()
    assert batch_sizes(load([sequence("x", 3)], [*nodes, last], parameters), sequences(packed)) == [size] * 3


def test_streams_share_a_run_and_keep_their_own_state():
    graph = load([sequence("x", 3)], *recurrence())

    def streams(*rows):
        states = [{"before": random(n, n, 4)} if n else {} for n in rows]
        return [gm.Request(x.inputs, state={"recurrent": state}) for x, state in zip(sequences(), states, strict=True)]

    assert batch_sizes(graph, streams(0, 0, 0)) == [3, 3, 3]
    assert batch_sizes(graph, streams(2, 0, 3)) == [2, 1, 2]
    assert batch_sizes(graph, streams(1, 2, 3)) == ["error", "error", 1]


def test_sparse_sequences_and_plain_batches():
    graph = load([sequence("x", 9, sparse=True)], [node("z", "Times", "x", "W")], [weights("W", 9, 2)])
    listed = [[gm.Sparse.one_hot(np.arange(n) * 2, 9) for n in lengths] for lengths in LENGTHS]
    assert batch_sizes(graph, [gm.Request({"x": x}) for x in listed]) == [3, 3, 3]
    assert batch_sizes(graph, batches(9)) == [3, 3, 3]


@pytest.mark.parametrize(("axis", "size"), [(-1, 3), ("static", 3), ("batch", 1), ("all", 1)])
@pytest.mark.parametrize("op", ["Mean", "Argmax"])
def test_a_request_reduces_its_own_rows(op, axis, size):
    requests = batches(3)
    for request in requests:
        request.reductions = [gm.Reduction("reduced", "z", op, axis)]
    assert batch_sizes(dense(), requests) == [size] * 3


def test_a_row_that_uses_the_batch_mean_runs_alone():
    nodes = [node("mean", "ReduceElements", "x", reductionOpName="Mean", axis="batch"), node("z", "Minus", "x", "mean")]
    assert batch_sizes(load([X], nodes), batches(3)) == [1, 1, 1]


@pytest.mark.parametrize(
    "more",
    [
        {"options": gm.Options(force_deterministic_algorithms=True)},
        {"gradients": gm.Gradients("z", ["W"])},
        {"options": gm.Options(training=True)},
    ],
)
def test_deterministic_gradient_and_random_requests_run_alone(more):
    nodes = [node("xW", "Times", "x", "W"), node("z", "Dropout", "xW", dropoutRate=0.5)]
    requests = [gm.Request(request.inputs, **more) for request in batches(3)]
    assert batch_sizes(load([X], nodes, [weights("W", 3, 4)]), requests) == [1, 1, 1]


def test_different_questions_do_not_share_a_run():
    requests = [*batches(3), gm.Request({"x": random(9, 2, 3)}, ["xW"]), gm.Request({"x": random(9, 2, 4)})]
    assert batch_sizes(dense(), requests) == [3, 3, 3, 1, "error"]


def test_an_error_in_the_run_stays_with_its_request():
    graph = load([{"name": "x", "shape": []}], [node("z", "Gather", "W", "x")], [weights("W", 5, 2)])
    requests = [gm.Request({"x": np.array([index], np.float32)}) for index in (1, 7, 3)]
    assert batch_sizes(graph, requests) == [1, "error", 1]


def test_flaws_that_would_cancel_each_other_are_still_errors():
    graph = load([X, {"name": "y", "shape": [3]}], [node("z", "Plus", "x", "y")])
    uneven = [gm.Request({"x": random(0, rows, 3), "y": random(1, 5 - rows, 3)}) for rows in (2, 3)]
    assert batch_sizes(graph, uneven) == ["error", "error"]

    graph = load([sequence("x", 3)], *recurrence())
    miscounted = [gm.Request({"x": gm.Sequences(random(0, 4, 3), [length])}) for length in (3, 5)]
    assert batch_sizes(graph, miscounted) == ["error", "error"]

    graph = load([{"name": "x", "shape": [9], "sparse": True}], [node("z", "Times", "x", "W")], [weights("W", 9, 2)])
    sparse = [gm.Sparse(np.array([1, 2]), np.ones(2, np.float32), np.array([0, end]), 9) for end in (1, 3)]
    assert batch_sizes(graph, [gm.Request({"x": x}) for x in sparse]) == ["error", "error"]


def test_arithmetic_on_packed_positions_cannot_reach_a_neighbour():
    nodes = [
        node("ones", "ReduceElements", "x", reductionOpName="Sum", axis="static"),
        node("zeros", "Minus", "ones", "ones"),
        node("starts", "PackedIndex", "x", "zeros"),
        node("beyond", "Plus", "starts", "far"),
        node("z", "GatherPacked", "x", "beyond"),
    ]
    graph = load([sequence("x", 3)], nodes, [{"name": "far", "value": 1.0}])
    assert batch_sizes(graph, sequences()) == [1, "error", 1]


FLOATS = {"x": (TensorProto.FLOAT, ["n", 4])}


@pytest.mark.parametrize(
    ("nodes", "size"),
    [
        ([("MatMul", "x W", "y", {}), ("Softmax", "y", "z", {"axis": 1})], 3),
        ([("Reshape", "x pairs", "y", {}), ("Transpose", "y", "z", {"perm": [1, 0, 2]})], 3),
        ([("Shape", "x", "s", {}), ("ConstantOfShape", "s", "y", {}), ("Add", "x y", "z", {})], 3),
        ([("Softmax", "x", "z", {"axis": 0})], 1),
        ([("CumSum", "x zero", "z", {})], 1),
        ([("Transpose", "x", "y", {}), ("MatMul", "x y", "z", {})], 1),
        ([("Transpose", "x", "y", {}), ("Reshape", "y rows", "z", {})], 1),
        ([("Concat", "x x", "z", {"axis": 0})], 1),
        ([("Gather", "x zero", "y", {}), ("Add", "x y", "z", {})], 1),
        ([("Size", "x", "s", {}), ("Cast", "s", "y", {"to": TensorProto.FLOAT}), ("Mul", "x y", "z", {})], 1),
        ([("Shape", "x", "z", {})], 1),
        ([("Trilu", "x", "z", {})], 1),
    ],
)
def test_onnx_with_a_free_first_axis(nodes, size):
    graph = onnx_graph(nodes, FLOATS, W=random(0, 4, 3), pairs=[-1, 2, 2], rows=[-1, 4], zero=0)
    assert batch_sizes(graph, batches(4)) == [size] * 3


def test_onnx_whose_free_first_axis_is_time_runs_alone():
    inputs = {"x": (TensorProto.FLOAT, ["steps", 1, 3])}
    graph = onnx_graph([("RNN", "x W R", "z", {"hidden_size": 2})], inputs, W=random(0, 1, 2, 3), R=random(1, 1, 2, 2))
    assert batch_sizes(graph, batches(1, 3)) == [1, 1, 1]


def test_an_onnx_recurrence_with_the_batch_first():
    nodes = [
        ("Transpose", "x", "steps", {"perm": [1, 0, 2]}),
        ("LSTM", "steps W R", "y", {"hidden_size": 2, "direction": "bidirectional"}),
        ("Transpose", "y", "z", {"perm": [2, 0, 1, 3]}),
    ]
    graph = onnx_graph(nodes, {"x": (TensorProto.FLOAT, ["n", "t", 3])}, W=random(0, 2, 8, 3), R=random(1, 2, 8, 2))
    assert batch_sizes(graph, batches(4, 3)) == [3, 3, 3]


def test_stacked_onnx_recurrences_with_lengths():
    nodes = [
        ("Transpose", "x", "steps", {"perm": [1, 0, 2]}),
        ("RNN", "steps W R B lengths", "y", {"hidden_size": 3}),
        ("Squeeze", "y one", "between", {}),
        ("RNN", "between W R B lengths", "last", {"hidden_size": 3}),
        ("Transpose", "last", "z", {"perm": [2, 0, 1, 3]}),
    ]
    inputs = {"x": (TensorProto.FLOAT, ["n", "t", 3]), "lengths": (TensorProto.INT32, ["n"])}
    graph = onnx_graph(nodes, inputs, W=random(0, 1, 3, 3), R=random(1, 1, 3, 3), B=random(2, 1, 6), one=[1])
    requests = [gm.Request({"x": random(n, 2, 4, 3), "lengths": np.int32([n, 4 - n])}) for n in range(3)]
    assert batch_sizes(graph, requests) == [3, 3, 3]


def test_onnx_positions_that_the_request_shifts_run_alone():
    nodes = [
        ("Size", "by", "n", {}),
        ("Range", "zero n one", "own", {}),
        ("Add", "own by", "rows", {}),
        ("Gather", "x rows", "z", {}),
    ]
    graph = onnx_graph(nodes, {**FLOATS, "by": (TensorProto.INT64, ["n"])}, zero=0, one=1)
    requests = [gm.Request({"x": random(by, 1, 4), "by": np.array([by])}) for by in (1, 0)]
    assert batch_sizes(graph, requests) == ["error", 1]


def test_requests_of_different_precisions_do_not_share_a_run():
    requests = batches(3)
    requests[1].options = gm.Options(precision="bfloat16")
    assert batch_sizes(dense(), requests) == [2, 1, 2]


PRODUCT = "p = MatMulInteger(q, w, zero)  f = Cast<to = 1>(p)  z = Mul(f, scale)"
ATTENTION = "z = com.microsoft.QAttention<num_heads = 2>(q, w, bias, scale, step, , zero)"
STATIC = "scale = Identity(step)  zero = Identity(middle)  q = QuantizeLinear(x, scale, zero)"
DYNAMIC = "q, scale, zero = DynamicQuantizeLinear(x)"
RECURRENCE = """t = Transpose<perm = [1, 0, 2]>(x)
    all, last = com.microsoft.DynamicQuantizeLSTM<hidden_size = 4>(t, r, r, , , , , , steps, zeros, steps, zeros)
    z = Transpose<perm = [1, 0, 2]>(last)"""


@pytest.mark.parametrize(
    ("nodes", "size"),
    [
        pytest.param(f"{STATIC}  {PRODUCT}", 3, id="a static product"),
        pytest.param(f"{STATIC}  {ATTENTION}", 3, id="static attention"),
        pytest.param(f"{DYNAMIC}  {PRODUCT}", 1, id="a dynamic product"),
        pytest.param(f"{DYNAMIC}  {ATTENTION}", 1, id="dynamic attention"),
        pytest.param("z = com.microsoft.DynamicQuantizeMatMul(x, w, step)", 1, id="a fused product"),
        pytest.param(RECURRENCE, 1, id="a recurrence"),
    ],
)
def test_a_quantised_model_is_batched_only_if_its_scales_are_fixed(nodes, size):
    stored = {"w": integers(-60, 60, 4, 12, dtype="int8"), "r": integers(-60, 60, 1, 4, 16, dtype="int8")}
    stored |= {"step": np.float32(0.02), "steps": np.float32([0.02]), "bias": random(0, 12)}
    model = parse(
        f"(float[n, length, 4] x) => (float[] z) {{ {nodes} }}", middle=np.uint8(128), zeros=np.int8([0]), **stored
    )
    graph, parts = gm.load(model.SerializeToString()), [random(rows, rows, 5, 4) * rows for rows in (1, 2, 3)]
    assert batch_sizes(graph, [gm.Request({"x": x}) for x in parts]) == [size] * 3
    program = gm.compile(graph, "numpy")
    together, alone = program.run({"x": np.concatenate(parts)})["z"][:1], program.run({"x": parts[0]})["z"]
    assert np.allclose(together, alone, atol=1e-5) == (size == 3)


def test_a_fused_encoder_is_batched():
    tables = {"words": random(0, 9, 4), "places": random(1, 6, 4), "w": random(2, 4, 12), "gamma": random(3, 4)}
    text = """(int32[n, length] ids, int32[n, length] mask) => (float[] z) {
        x, counts = com.microsoft.EmbedLayerNormalization(ids, , words, places, , gamma, gamma, mask)
        mixed = com.microsoft.Attention<num_heads = 2>(x, w, , counts)
        z = com.microsoft.SkipLayerNormalization(mixed, x, gamma)
    }"""
    model = parse(text, **tables)
    inputs = [{"ids": integers(0, 9, rows, 5), "mask": np.tri(rows, 5, 1, "int32")} for rows in (2, 1, 3)]
    assert batch_sizes(gm.load(model.SerializeToString()), list(map(gm.Request, inputs))) == [3, 3, 3]
