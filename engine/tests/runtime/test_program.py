"""The engine's public interface: inputs in all their forms, reductions, and errors."""

from types import SimpleNamespace

import numpy as np
import pytest
import scipy.sparse
import scipy.special

import graphmill_engine as gm

SEQUENCE = ("batch", "sequence")
NUMPY = {
    "Sum": np.sum,
    "LogSum": scipy.special.logsumexp,
    "Mean": np.mean,
    "Max": np.max,
    "Min": np.min,
    "Prod": np.prod,
    "All": np.all,
    "Any": np.any,
    "Argmax": np.argmax,
    "Argmin": np.argmin,
}


@pytest.fixture(params=["cpu", "numpy"])
def device(request):
    return request.param


def program_for(output, device="cpu"):
    return gm.compile(gm.Graph(output), device)


def doubled(shape, device="cpu", **declaration):
    return program_for(gm.op("ElementTimes", gm.input(shape, name="x", **declaration), 2, name="y"), device)


def over(op, array, axes):
    """numpy's reduction over several axes, taken as one."""
    moved = np.moveaxis(array, axes, range(-len(axes), 0))
    return NUMPY[op](moved.reshape(*moved.shape[: moved.ndim - len(axes)], -1), axis=-1)


def assert_same(found, expected):
    assert found.dtype.kind == np.asarray(expected).dtype.kind
    assert found.shape == np.shape(expected)
    np.testing.assert_allclose(found, expected, rtol=1e-5)


@pytest.mark.parametrize("op", NUMPY)
def test_reductions_of_sequences(device, op):
    random = np.random.default_rng(0)
    steps = [random.integers(-1, 3, (length, 2, 3)).astype(np.float32) for length in (3, 1, 4)]
    rows = np.concatenate(steps)
    by_step = [np.array([each[step] for each in steps if step < len(each)]) for step in range(4)]
    expected = {
        "all": over(op, rows, (0, 1, 2)),
        "sequence": [over(op, each, (0,)) for each in steps],
        ("sequence", -1): [over(op, each, (0, 2)) for each in steps],
        ("batch", "sequence"): over(op, rows, (0,)),
        "static": over(op, rows, (1, 2)),
        0: over(op, rows, (1,)),
    }
    if not op.startswith("Arg"):
        expected["batch"] = [over(op, each, (0,)) for each in by_step]
    reductions = [gm.Reduction(str(axis), "x", op, axis) for axis in expected]
    request = gm.Request({"x": steps}, [], reductions=reductions)
    found = doubled((2, 3), device, dynamic_axes=SEQUENCE).evaluate(request)
    assert found.outputs == {}
    for axis, value in expected.items():
        reduced = found.reductions[str(axis)]
        assert_same(np.concatenate(reduced) if axis in ("static", 0) else reduced, value)


def test_an_unused_sequence_axis_takes_and_gives_a_plain_batch(device):
    batch = np.arange(6, dtype=np.float32).reshape(3, 2)
    reductions = [gm.Reduction("top", "y", "Argmax", "batch", keep_dimensions=True)]
    program = doubled(2, device, dynamic_axes=SEQUENCE)
    found = program.evaluate(gm.Request({"x": batch}, reductions=reductions))
    assert_same(found.outputs["y"], batch * 2)
    assert found.reductions["top"].tolist() == [[2, 2]]
    assert [part.shape for part in program.run({"x": [batch, batch[:1]]})["y"]] == [(3, 2), (1, 2)]


def test_a_plain_batch_is_ambiguous_where_the_sequence_axis_is_used():
    program = program_for(gm.op("PastValue", gm.input(2, name="x", dynamic_axes=SEQUENCE), name="y"))
    with pytest.raises(gm.InputError, match=r"ambiguous.*\[1, n, 2\].*\[n, 1, 2\]"):
        program.run({"x": np.ones((3, 2))})
    assert program.run({"x": np.ones((1, 3, 2))})["y"][0].tolist() == [[0, 0], [1, 1], [1, 1]]


def test_sparse_and_dense_values_agree(device):
    table = np.arange(10, dtype=np.float32).reshape(5, 2)
    program = program_for(gm.times(gm.input(5, name="x", sparse=True), table, name="y"), device)
    sparse = gm.Sparse(np.array([4, 1, 1]), np.array([2.0, 1.0, 0.5]), np.array([0, 1, 1, 3]), 5)
    dense = np.asarray(sparse)
    for value in sparse, dense, scipy.sparse.csr_matrix(dense):
        assert_same(program.run({"x": value})["y"], dense @ table)
    with pytest.raises(gm.InputError, match="from 0 to 4, but got 5"):
        program.run({"x": gm.Sparse.one_hot([5], 5)})


def test_repeated_calls_still_check_and_convert_their_inputs():
    program, batch = doubled(3), np.arange(12, dtype=np.float32).reshape(4, 3)
    kept = [program.run({"x": batch + step})["y"] for step in range(3)]
    for step, found in enumerate(kept):
        assert_same(found, (batch + step) * 2)
    for value in batch[::-1], batch.astype(np.int32), batch.astype(">f4"), batch[:2], batch.tolist(), batch:
        assert_same(program.run({"x": value})["y"], np.float32(value) * 2)
    with pytest.raises(gm.InputError, match="Expected shape"):
        program.run({"x": batch.reshape(3, 4)})


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (np.ones((1, 2, 4)), r"Input 'x': Expected shape \[batch, 2, 3\], but got \[1, 2, 4\]"),
        (np.ones((1, 3, 2)), "That is the reverse"),
        (np.ones((2, 3)), "wrap it in a batch"),
        ([[[1, 2, 3], [4, 5]]], r"ragged: \[0\]\[0\] has 3 items, but \[0\]\[1\] has 2"),
        (np.full((1, 2, 3), 1e39), r"largest is 3.402823e\+38, but got 1e\+39"),
        ([[[1, 2, 3], [4, 5, 10**400]]], "float32 numbers, .* but got a number beyond 1e308"),
        ([[[1, 2, 3], [4, 5, "six"]]], "but got 'six'"),
        ([[[1, 2, 3], [4, 5, None]]], "but got None"),
        (np.ones((1, 2, 3), complex), "but got complex128"),
        (gm.Sequences(np.ones((1, 2, 3)), [1]), "no sequence axis"),
    ],
)
def test_bad_values(value, message):
    with pytest.raises(gm.InputError, match=message):
        doubled((2, 3)).run({"x": value})


def test_inputs_must_agree_with_each_other():
    x, y = (gm.input(1, name=name, dynamic_axes=SEQUENCE) for name in "xy")
    program = program_for(x + y)
    with pytest.raises(gm.InputError, match="whose sequence 0 has 2 steps; this one's has 1"):
        program.run({"x": [[[1], [2]], [[3]]], "y": [[[1]], [[2], [3]]]})
    with pytest.raises(gm.InputError, match="Expected a batch of 1"):
        program.run({"x": [[[1], [2]]], "y": [[[1]], [[2]]]})
    with pytest.raises(gm.InputError, match="do not add up"):
        program.run({"x": gm.Sequences(np.ones((2, 1)), [2**63 - 1, 2**63 - 1, 4]), "y": [[[1]]] * 3})


def test_only_the_inputs_that_matter_are_required():
    left = gm.op("Tanh", gm.input(1, name="features"), name="left")
    program = program_for(left + gm.input(1, name="labels"))
    assert program.run({"features": [[0]]}, ["left"])["left"].tolist() == [[0]]
    with pytest.raises(gm.InputError, match="Missing the input 'labels'"):
        program.run({"features": [[0]]})
    with pytest.raises(gm.InputError, match="Did you mean 'features'"):
        program.run({"featurs": [[0]]}, ["left"])


def test_twin_nodes_have_gradients_of_their_own(device):
    x = gm.input(1, name="x")
    first, second = (gm.op("Tanh", x, name=name) for name in ("first", "second"))
    program = program_for(gm.op("Plus", first * 2, second * 5, name="z"), device)
    found = program.gradients({"x": [[0]]}, "z", ["first", "second", "x"])
    assert {name: value.item() for name, value in found.items()} == {"first": 2, "second": 5, "x": 7}


def test_a_profile_names_the_users_nodes():
    (step,) = doubled(3).profile({"x": np.ones((2, 3))})
    assert step.nodes == ("y",)
    assert step.seconds > 0


@pytest.mark.parametrize("optimised", [True, False])
def test_optimised_accumulation_writes_the_first_contribution_rather_than_adding_it_to_zeros(device, optimised):
    x = gm.input(2, name="x")
    program = program_for(gm.op("Plus", x * [-0.0, 2], x * [-0.0, 3], name="z"), device)
    options = gm.Options(optimize_gradient_accumulation=optimised)
    (found,) = program.gradients({"x": [[1, 1]]}, "z", ["x"], options=options)["x"]
    assert found.tolist() == [0, 5]
    assert np.signbit(found[0]) == optimised  # Only adding it to +0 turns -0 into +0.


def test_a_graph_needs_an_output():
    with pytest.raises(gm.ModelError, match="at least one output"):
        gm.Graph([])


def test_a_gpu_array_is_refused_by_a_program_on_the_host(device):
    on_a_card = SimpleNamespace(__cuda_array_interface__={}, dtype=np.dtype(np.float32), shape=(1, 3))
    with pytest.raises(gm.InputError, match="is on a GPU"):
        doubled(3, device).run({"x": on_a_card})


def test_a_reduction_takes_a_list_of_axes():
    graph = gm.Graph(-gm.input(2, name="x"))
    request = gm.Request({"x": [[1, 2], [3, 4]]}, [], reductions=[gm.Reduction("total", "x", "Sum", ["batch", 0])])
    assert gm.compile(graph, device="numpy").evaluate(request).reductions["total"] == 10
