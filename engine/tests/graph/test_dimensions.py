"""The sizes that a graph's own checks fix or allow."""

from onnx_models import load, normal, parse


def test_sizes_that_the_graph_fixes():
    graph = load(parse("(float[n, c, h, w] picture) => (float[] y) { y = Conv(picture, k) }", k=normal(4, 3, 3, 3)))
    (picture,) = graph.inputs
    assert (picture.shape, graph.required_shape(picture)) == ((None,) * 4, (None, 3, None, None))
    assert graph.example_shapes(batch=2, size=8) == {picture: (2, 3, 8, 8)}
    assert graph.example_shapes() == {picture: (1, 3, 3, 3)}


def test_an_example_fits_a_check_on_several_sizes_and_a_large_one():
    patches = parse("(float[n, h, w] x) => (float[] y) { f = Flatten(x)  y = MatMul(f, m) }", m=normal(49, 2))
    assert list(load(patches).example_shapes(batch=5).values()) == [(5, 7, 7)]
    graph = load(parse("(float[n, k] x) => (float[] y) { y = MatMul(x, m) }", m=normal(150_528, 1)))
    assert graph.required_shape(graph.inputs[0]) == (None, 150_528)
