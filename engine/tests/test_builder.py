import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import graphmill_engine as gm
from json_documents import dense


def evaluate(variable, **inputs):
    (value,) = gm.compile(gm.Graph(variable), "numpy").run(inputs).values()
    return value


def test_it_builds_the_graph_that_json_does(tmp_path):
    x, weights = gm.input(3, name="x"), gm.parameter([[1, 2], [3, 4], [5, 6]], name="W")
    z = gm.op("Plus", gm.times(x, weights, name="xW"), gm.parameter([0.5, -0.5], name="b"), name="z")
    gm.Graph(z).save(tmp_path / "built")
    gm.load(dense()).save(tmp_path / "read")
    assert (tmp_path / "built").read_text() == (tmp_path / "read").read_text()


def test_operators_take_variables_numbers_and_arrays():
    x, values = gm.input(2, name="x", dtype="float64"), np.array([[1.0, 4.0]])
    matrix = np.array([[0.1, 0.2], [0.3, 0.4]])

    def formula(x):
        return (-(0.1 - x) * 3 + np.array([1, 2]) * x / (x - 2) + 1 / x) @ matrix + (2 + x)

    assert_allclose(evaluate(formula(x), x=values), formula(values), rtol=1e-14)


def test_types_are_known_as_a_graph_is_built():
    words = gm.input(50, dynamic_axes=("batch", "sequence"), sparse=True)
    embedded = words @ gm.parameter(shape=(50, 8), init=gm.uniform(0.1))
    assert (embedded.shape, embedded.dtype, embedded.dynamic_axes) == ((8,), np.float32, ("batch", "sequence"))
    total = gm.op("ReduceElements", embedded, reductionOpName="Sum", axis="sequence")
    assert (total.shape, total.dynamic_axes) == ((8,), ("batch",))
    assert gm.op("TopK", gm.input((None, 7)), numItems=2).owner.outputs[1].shape == (None, 2)


def test_an_op_that_looks_at_its_ancestors_gets_its_type():
    image = gm.input((1, 8, 8))
    smaller = gm.op("Convolution", gm.parameter(1, shape=(2, 1, 3, 3)), image, autoPadding=False)
    assert gm.op("Crop", -image, smaller).shape == (1, 6, 6)


def test_a_mistake_is_reported_where_it_is_made():
    with pytest.raises(gm.ModelError, match=r"'z'.*\[3\].*\[2, 3\].*reverse"):
        gm.times(gm.input(3), gm.parameter(0, shape=(2, 3)), name="z")
    with pytest.raises(gm.ModelError, match="Did you mean 'Tanh'"):
        gm.op("tanh", gm.input(3))


def test_kinds_and_owners():
    leaves = [gm.input(1), gm.parameter(1), gm.constant(1), gm.placeholder(1)]
    assert [(leaf.kind, leaf.owner) for leaf in leaves] == [
        (kind, None) for kind in ("input", "parameter", "constant", "placeholder")
    ]
    total = leaves[0] + leaves[1]
    assert (total.kind, total.owner.op, total.owner.operands) == ("output", "Plus", leaves[:2])


def test_a_function_stands_for_its_output():
    doubled = (gm.input(1, name="x") * 2).owner
    assert evaluate(doubled, x=[[3]]).tolist() == [[6]]
    assert evaluate(gm.op("Negate", doubled) + (1 + doubled) * doubled, x=[[3]]).tolist() == [[36]]


def test_any_variable_is_a_graph_of_what_feeds_it():
    graph = gm.load(dense())
    part = gm.Graph(graph.find("xW"))
    assert ([f.name for f in part.functions], [p.name for p in part.parameters]) == (["xW"], ["W"])
    assert evaluate(graph.find("b")).tolist() == [0.5, -0.5]
    assert evaluate(graph.find("x"), x=[[1, 2, 3]]).tolist() == [[1, 2, 3]]
    assert evaluate(graph.find("z") * 2, x=[[1, 0, 0]]).tolist() == [[3, 3]]


def test_a_placeholder_closes_a_recurrence(tmp_path):
    x, later = gm.input(2, name="x", dynamic_axes=("batch", "sequence")), gm.placeholder(2)
    early_use = later * 10
    state = gm.op("PastValue", later, 1) @ gm.parameter([[0, 1], [2, 0]]) + x
    gm.bind(later, state)
    graph = gm.Graph(early_use + later)
    assert graph.inputs == (x,)
    graph.save(tmp_path / "graph.json")
    for candidate in (graph, gm.load(tmp_path / "graph.json")):
        (value,) = gm.compile(candidate, "numpy").run({"x": [np.array([[1, 0], [0, 1]])]}).values()
        assert value[0].tolist() == [[33, 11], [22, 44]]


def test_an_unbound_placeholder_is_an_input():
    assert evaluate(gm.placeholder(1, name="p", dynamic_axes=["batch"]) + 1, p=[[1]]).tolist() == [[2]]


def test_binding_is_checked():
    later, x = gm.placeholder(2), gm.input(2, dynamic_axes=("batch", "sequence"))
    with pytest.raises(gm.ModelError, match=r"Expected a value like.*\[2\].*\[3\]"):
        gm.bind(later, gm.input(3, dynamic_axes=("batch", "sequence")))
    gm.bind(later, x)
    for target in (later, x):
        with pytest.raises(gm.ModelError, match="unbound placeholder"):
            gm.bind(target, x + 1)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_parameters_are_drawn_from_their_seed(dtype):
    def draw(init):
        return gm.parameter(shape=(100, 100), init=init, dtype=dtype).value

    uniform, normal = draw(gm.uniform(0.5, seed=3)), draw(gm.normal(2, seed=3))
    assert (uniform.dtype, normal.dtype) == (dtype, dtype)
    assert -0.5 <= uniform.min() < -0.49 and 0.49 < uniform.max() <= 0.5
    assert_allclose([normal.mean(), normal.std()], [0, 2], atol=0.06)
    assert_array_equal(uniform, draw(gm.uniform(0.5, seed=3)))
    assert not np.array_equal(uniform, draw(gm.uniform(0.5, seed=4)))


@pytest.mark.parametrize("dtype", ["float16", "int32", "nonsense"])
def test_drawing_another_type_is_an_error_that_names_it(dtype):
    with pytest.raises(gm.ModelError, match=dtype):
        gm.parameter(shape=2, init=gm.normal(1), dtype=dtype)


def test_a_parameter_has_the_same_values_for_any_device_that_exists():
    drawn = [gm.parameter(shape=5, init=gm.normal(1), device=device).value for device in (None, "cpu", "numpy")]
    assert_array_equal(drawn[1:], drawn[:2])
    for device in "gpu", "cuda:9999":
        with pytest.raises(gm.DeviceError):
            gm.parameter(1, device=device)


def test_a_stored_value_cannot_change_under_a_program():
    given = np.ones(100, np.float32)
    for variable in gm.parameter(given), gm.constant(1, shape=2), gm.load(dense()).find("W"):
        with pytest.raises(ValueError, match="read-only"):
            variable.value[0] = 2
    assert given.flags.writeable


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: gm.Graph("x"), "Expected a variable.*graph.find"),
        (lambda x: gm.Graph([x, None]), "Expected a variable.*None"),
        (lambda x: gm.Graph(x, declared=[1]), "Expected a variable.*1"),
        (lambda x: gm.Graph(x, name=1), "Expected text for a name"),
        (lambda x: gm.Graph(x).find(x), "Expected a variable's name or uid"),
        (lambda x: gm.op(x, x), "Expected the name of an op"),
        (lambda x: gm.op("Tanh", x, name=1), "Expected text for a name"),
        (lambda x: gm.input(1, name="\ud800"), "Expected text for a name"),
        (lambda x: gm.bind("later", x), "Expected a variable"),
    ],
)
def test_an_argument_of_the_wrong_kind_is_named(mistake, message):
    with pytest.raises(gm.GraphmillError, match=message):
        mistake(gm.input(1, name="x"))
